"""Fails any test during which pyrun printed a traceback of its own, wherever that went.

Runners hand in their commands' output and their logs. What daemons write to the test's own stderr
is taken from pytest's capture. A test that provokes a bug on purpose says so:

    @pytest.mark.expects_traceback("MemoryError")
"""

import os
import re
import stat
import sysconfig
from pathlib import Path

import pytest

from .programs import ROOT

MARKER = "expects_traceback(pattern): pyrun must print a traceback of its own that matches"

_START = "Traceback (most recent call last):"
_ANNOUNCEMENT = "A bug in pyrun"
_LARGEST_LOG = 16 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FRAME = re.compile(r'File "(.+)", line \d+')
_CHAINED = re.compile("During handling of the above|was the direct cause of")
# In the checkout, in an installation, or in a resident daemon's copy.
_OURS = re.compile(
    rf"(?:{re.escape(str(ROOT))}/(?=(?:api|launcher|mappers|orted|protocol)/)"
    r"|.*(?:-packages|/pyrun-code-[^/]+)/pyrun/)(.+)"
)
_RUNNERS = re.compile(r"orted/inside/(callee|last_words|main_module|rank_hook|startup/|warm/)")
_STANDARD = re.compile(rf"<frozen |{re.escape(sysconfig.get_path('stdlib'))}/(?!\w+-packages)")

_PASSED = pytest.StashKey()
_found = {}  # In this test: each traceback, and where it was.
_followed = {}  # Logs that outlast a test, and how much of each has been read.


def ours(text):
    """The tracebacks in a text that show a bug of pyrun's. Lines may have tags or margins."""
    found = []
    before, *blocks = _COLOUR.sub("", text).split(_START)
    for block in blocks:
        *_, previous, margin = ["", *before.rsplit("\n", 2)]
        frames, error, lines = _parse(block, len(margin.removesuffix("Exception Group ")))
        if _ANNOUNCEMENT in previous or _is_bug(frames, error, _CHAINED.search(block)):
            found.append("\n".join([_START, *lines]))
        before = block
    return found


def _parse(block, margin):
    """The frames as [file, source], the line that names the exception, and all lines up to it."""
    frames, lines = [], []
    for line in block.splitlines()[1:]:
        lines.append(line := line[margin:])
        if frame := _FRAME.search(line):
            frames.append([frame[1], ""])
        elif frames and line.startswith(" "):
            frames[-1][1] += line.strip()
        elif frames:
            return frames, line, lines
    return frames, "", lines


def _is_bug(frames, error, handled):
    files = [own[1] for file, _ in frames if (own := _OURS.match(file))]
    if any(file.startswith(("launcher/", "orted/")) and not _RUNNERS.match(file) for file in files):
        return True  # Commands and daemons never show a traceback on purpose.
    if handled or error.startswith(("pyrun.", "KeyboardInterrupt")):
        return False
    # A user's process: the exception is ours if our code was the last to run, and did not raise it.
    for file, source in reversed(frames):
        if not _STANDARD.match(file):
            return bool(_OURS.match(file)) and not source.startswith("raise")
    return False


def inspect(place, data):
    if _START.encode() in data:
        for traceback in ours(data.decode(errors="replace")):
            _found.setdefault(traceback, place)


def inspect_folder(folder):
    """Any file directly in it may be a log: that of `pyorted start`, or of a batch job."""
    for path in Path(folder).glob("*"):
        try:
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_size < _LARGEST_LOG:
                with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    inspect(path, file.read())
        except OSError:
            pass  # The test has taken it away, or made it unreadable.


def follow(log):
    """Charge what is added to this log to the test that is running."""
    _followed[Path(log)] = 0


def _read_followed():
    for path, offset in _followed.items():
        with path.open("rb") as file:
            file.seek(offset)
            inspect(path, file.read())
            _followed[path] = file.tell()


def unfollow(log):
    """It is removed, so that nothing in it is charged to a second test."""
    _read_followed()
    del _followed[Path(log)]
    Path(log).unlink()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call":
        item.stash[_PASSED] = report.passed
    elif call.when == "teardown":
        _read_followed()
        inspect("the test's stderr", report.capstderr.encode())
        if complaints := _complaints(item):
            report.longrepr = "\n\n".join([*complaints, report.longreprtext]).strip()
            report.outcome = "failed"
        _found.clear()
    return report


def _complaints(item):
    expected = [mark.args[0] for mark in item.iter_markers("expects_traceback")]
    complaints = [
        f"pyrun printed a traceback in {place}:\n{traceback}"
        for traceback, place in _found.items()
        if not any(re.search(pattern, traceback) for pattern in expected)
    ]
    for pattern in expected if item.stash.get(_PASSED, False) else ():
        if not any(re.search(pattern, traceback) for traceback in _found):
            complaints.append(f"pyrun printed no traceback that matches {pattern!r}.")
    return complaints
