"""--slurm-job ID: a tool is run again, as a step of that job, on the node that has its head.

The head admits only clients on its own host, and many sites allow no ssh to compute nodes.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import termios
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from pyrun.launcher.display.messages import write_text
from pyrun.orted.system import procfs
from pyrun.protocol import local
from pyrun.protocol.errors import (
    AccessError,
    NotFoundError,
    PyrunError,
    UsageError,
    WaitTimeoutError,
)
from pyrun.protocol.hostlist import excerpt, expand

_ARRIVED = "PYRUN_TOOL_IN_SLURM_JOB"  # Tells the tool in the step that it is to go no further.
_ID = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")
_FIELDS = "%A|%i|%T|%U|%u|%B|%N|%r"
_PATIENCE = 30.0  # Seconds, for squeue.
_MOST_LISTED = 6
_LIST_THEM = "`squeue --me` lists your jobs."
_NOT_YET = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
# These find the cluster. The others describe the caller's own job, or the steps that they like.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_TASK_FAILED = re.compile(r"srun: error: .*: task 0: Exited with exit code \d+")


class SlurmJob(NamedTuple):
    number: str  # As in SLURM_JOB_ID: each task of an array has one of its own.
    name: str  # As squeue shows it: 12, 12_3 or 12+0.
    state: str
    uid: str
    user: str
    script_host: str  # Where its script runs, or its salloc.
    nodes: str
    reason: str


def hint() -> str:
    """For one who finds no universe, on what may be a login node."""
    advice = "For a job in Slurm, add --slurm-job ID: `squeue --me` lists them."
    return advice if shutil.which("squeue") else ""


def reach(word: str) -> list[str]:
    """The job's universes, if they are on this host. Or else run the tool there, and exit."""
    if number := os.environ.pop(_ARRIVED, ""):
        if names := _universes_of(number):
            return names
        raise NotFoundError(
            f"No pyrun is running in Slurm job {word} on its first node, {os.uname().nodename}.",
            "Its script may not have reached pyrun yet, or be past it. "
            "Under salloc, run this on the host where salloc runs.",
        )
    job = _find(word)
    if names := _universes_of(job.number):
        return names
    sys.exit(_run_in(job))


def _universes_of(number: str) -> list[str]:
    """The user's other jobs may share the node. It takes no answer, for a head may hang."""

    def job_of(name: str) -> str | None:
        if not (connection := local.connect("head", name)):
            return None
        with closing(connection):
            return procfs.environ(local.peer_pid(connection)).get("SLURM_JOB_ID")

    return [name for name in local.names("head") if job_of(name) == number]


def _find(word: str) -> SlurmJob:
    if not _ID.fullmatch(word):
        raise UsageError(
            f"--slurm-job cannot be {excerpt(word)}.",
            f"Give an id such as 1234, or 1234_7 for a task of an array. {_LIST_THEM}",
        )
    if not (jobs := _ask_squeue(word)):
        raise NotFoundError(f"Slurm knows no job {word}. It may have ended.", _LIST_THEM)
    if jobs[0].uid != str(os.getuid()):
        raise AccessError(
            f"Slurm job {word} belongs to {jobs[0].user}, and only they can look into it.",
            _LIST_THEM,
        )
    running = [job for job in jobs if job.state == "RUNNING"]
    if not running:
        raise _not_running(word, jobs)
    # The script of a heterogeneous job runs in its first part.
    running.sort(key=lambda job: [int(each) for each in re.findall("[0-9]+", job.name)])
    if len(running) > 1 and "_" in running[0].name:
        names = ", ".join(job.name for job in running[:_MOST_LISTED])
        raise UsageError(
            f"Slurm job {word} is an array, with {len(running)} tasks running: "
            f"{names}{', ...' * (len(running) > _MOST_LISTED)}.",
            f"Choose one, as in --slurm-job {running[0].name}.",
        )
    return running[0]


def _not_running(word: str, jobs: list[SlurmJob]) -> PyrunError:
    for job in jobs:
        if job.state in _NOT_YET:
            why = f" ({job.reason})" * (job.reason != "None")
            return NotFoundError(
                f"Slurm job {word} has not started: it is {job.state.lower()}{why}.",
                f"`squeue --start -j {word}` says when it may.",
            )
        if job.state in ("SUSPENDED", "STOPPED"):
            return NotFoundError(
                f"Slurm job {word} is {job.state.lower()}, and so is its pyrun.",
                "Try again when it has been resumed.",
            )
    return NotFoundError(
        f"Slurm job {word} has ended ({jobs[0].state}).",
        "See its output. With --summary or --report, pyrun keeps figures of a job that ends.",
    )


def _ask_squeue(word: str) -> list[SlurmJob]:
    argv = ["squeue", "--noheader", "--states=all", f"--jobs={word}", f"--format={_FIELDS}"]
    try:
        done = subprocess.run(
            argv, env=_environ(), capture_output=True, errors="replace", timeout=_PATIENCE
        )
    except OSError as error:
        raise _cannot_run("squeue", error) from None
    except subprocess.TimeoutExpired:
        raise WaitTimeoutError(
            f"There was no answer from squeue in {_PATIENCE:g} s.", "See `scontrol ping`."
        ) from None
    if done.returncode and "Invalid job id" not in done.stderr:
        raise PyrunError(f"squeue failed: {done.stderr.strip()}", "See `scontrol ping`.")
    count = len(SlurmJob._fields)
    rows = (line.split("|", count - 1) for line in done.stdout.splitlines())
    return [SlurmJob(*row) for row in rows if len(row) == count]


def _environ() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
    }


def _cannot_run(program: str, error: OSError) -> PyrunError:
    return PyrunError(
        f"--slurm-job needs Slurm's {program}: {error.strerror}.",
        "Run this on a login node, with Slurm's commands in PATH.",
    )


def _run_in(job: SlurmJob) -> int:
    nodes = expand(job.nodes)
    node = job.script_host if job.script_host in nodes else nodes[0]
    terminal = _has_terminal()
    argv = [
        *("srun", f"--jobid={job.number}", "--job-name=pyorted", f"--nodelist={node}"),
        *("--nodes=1", "--ntasks=1", "--overlap", "--mem=0", "--gres=none"),  # Take nothing away.
        *("--mpi=none", "--export=ALL", "--chdir=/", "--quiet", "--quit-on-interrupt"),
        "--pty" if terminal else "--input=none",  # Or srun would eat the input of a shell's loop.
        *(sys.executable, os.path.abspath(sys.argv[0]), *sys.argv[1:]),
    ]
    env = _environ() | {_ARRIVED: job.number}
    complaints, tool_failed = [], False
    with _terminal_restored(terminal), _step(argv, env) as srun:
        for line in srun.stderr or ():
            if _TASK_FAILED.match(line):
                tool_failed = True  # It has said why.
            elif line.startswith(("srun: ", "slurmstepd: ")):
                complaints.append(line.partition(": ")[2].removeprefix("error: ").strip())
            else:
                write_text(line)
    step_failed = srun.returncode and complaints and not tool_failed
    if step_failed or srun.returncode in (128 + signal.SIGTERM, 128 + signal.SIGKILL):
        _find(job.name)  # If the job has ended meanwhile, that is the thing to say.
    if step_failed:
        raise PyrunError(
            f"Cannot run pyorted on {node}, in Slurm job {job.name}: {'; '.join(complaints)}",
            f"If ssh to {node} is allowed, run this there.",
        )
    return srun.returncode if srun.returncode >= 0 else 128 - srun.returncode


def _has_terminal() -> bool:
    """In the background, taking the terminal over would stop us."""
    try:
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def _terminal_restored(terminal: bool) -> Iterator[None]:
    """srun makes it raw, and leaves it so if it is killed."""
    before = termios.tcgetattr(0) if terminal else None
    try:
        yield
    finally:
        if before:
            with suppress(termios.error):  # It has been hung up.
                termios.tcsetattr(0, termios.TCSANOW, before)


@contextmanager
def _step(argv: list[str], env: dict[str, str]) -> Iterator["subprocess.Popen[str]"]:
    """It ends if we are told to."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        srun = subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, errors="replace")
    except OSError as error:
        raise _cannot_run("srun", error) from None
    with srun:
        try:
            yield srun
        except BaseException:
            srun.terminate()
            raise
