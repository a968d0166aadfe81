"""Small programs for ranks to run, as argv lists."""

import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"

_PRELUDE = """\
import os, signal, sys, time
rank, size = int(os.environ["PYRUN_RANK"]), int(os.environ["PYRUN_SIZE"])
def say(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
def report(): say("rank", rank, "pid", os.getpid())
def wait():
    while True: time.sleep(1)
def wait_for(path):
    while not os.path.exists(path): time.sleep(0.02)
"""


def python(code, interpreter=sys.executable):
    """Python code, with os, signal, sys, time, `rank`, `size` and the helpers above at hand."""
    return [str(interpreter), "-c", _PRELUDE + dedent(code)]


def shell(text, *args):
    """A shell script: far cheaper to start than Python."""
    return ["sh", "-c", dedent(text), "sh", *args]


def script(path, text):
    """Write a shell script that can be run, and return its path."""
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


# The line that Command.until_ranks_report waits for, in the shell; in Python it is report().
REPORT = 'echo "rank $PYRUN_RANK pid $$"'
REPORT_AND_WAIT = shell(f"{REPORT}; exec sleep 600")
RANK_AND_NODE = shell('echo "$PYRUN_RANK $PYRUN_NODE"')


def send_modes_output(size):
    """All that examples/send_modes.c and its Python twin print, when they work."""
    modes = "Isend", "Ibsend", "Irsend", "Issend"
    arrivals = "".join(f"{mode}: 1000 integers arrived intact\n" for mode in modes)
    return f"A world of {size} ranks\n{arrivals}"
