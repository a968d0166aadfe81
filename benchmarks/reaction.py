"""How soon a person sees a prompt, a progress bar or the end of a failed job."""

import os
import subprocess
import time

from benchmarks.harness import AtMost, RunFailed

# Each program notes in this file the moment from which the clock runs.
NOTE = "date +%s.%N >began"


def _start(bench, count, script, *options):
    argv = [bench.pyrun, *options, "-np", str(count), "sh", "-c", script]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        argv, cwd=bench.scratch, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet
    )


def _since_the_note(bench):
    return time.time() - float((bench.scratch / "began").read_text())


def _until_shown(bench, script):
    with _start(bench, 1, f"{NOTE}; {script}") as job:
        shown = os.read(job.stdout.fileno(), 1)
        seconds = _since_the_note(bench)
        job.terminate()
    if not shown:
        raise RunFailed("nothing was shown")
    return seconds


def _until_ended(bench, script):
    with _start(bench, 4, script, "--grace", "2") as job:
        job.wait()
    return _since_the_note(bench)


def run(bench):
    shown = {
        "A prompt shows": "printf 'Name? '; sleep 10",
        "A progress bar shows": r"for i in $(seq 200); do printf '\r%d' $i; sleep 0.05; done",
    }
    for title, script in shown.items():
        bench.compare(title, {"pyrun": lambda s=script: _until_shown(bench, s)}, AtMost(1), runs=3)
    failing = f"trap '' TERM; [ $PYRUN_RANK = 0 ] || exec sleep 10; sleep 0.2; {NOTE}; exit 1"
    bench.compare(
        "With --grace 2, a failure ends a job whose other ranks ignore SIGTERM",
        {"pyrun": lambda: _until_ended(bench, failing)},
        AtMost(3),
        runs=3,
        warm_up=False,
    )
