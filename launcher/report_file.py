"""--report FILE: the job's outcome as JSON, however it ends."""

import json
import os
import time
from collections.abc import Callable

from pyrun.launcher.messages import show_error, write_all
from pyrun.launcher.session import Session
from pyrun.protocol.errors import REFUSED, DisconnectedError, PyrunError
from pyrun.protocol.outcome import Attempt, as_report
from pyrun.protocol.report import Failure, FailureKind, JobResult

_OWN_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}  # Opened anew, a redirected one would be cut.


def run_and_report(path: str, open_session: Callable[[], Session]) -> int:
    """The file is emptied first: a wrong path costs no run, and an old report misleads nobody."""
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        descriptor = _OWN_STREAMS.get(path) or os.open(path, flags, 0o666)
    except OSError as error:
        raise _cannot_write(path, error) from None

    attempts: list[Attempt] = []
    try:
        session = open_session()
        attempts = session.attempts
        status = session.run()
    except PyrunError as error:
        show_error(error)
        attempts.append((_result_of(error), {}))
        status = REFUSED

    # The client has the last word on the status: it may have lost the job's output.
    report = as_report(attempts) | {"status": 128 - status if status < 0 else status}
    try:
        write_all(descriptor, json.dumps(report, indent=2).encode() + b"\n")
    except OSError as error:
        show_error(_cannot_write(path, error))
        return status or REFUSED
    return status


def _result_of(error: PyrunError) -> JobResult:
    """In place of the head's: the daemons did not start, or the head is gone."""
    kind: FailureKind = "node" if isinstance(error, DisconnectedError) else "refused"
    failure = Failure(kind, REFUSED, time.time(), detail=error.message, remedy=error.remedy)
    return JobResult(0, REFUSED, failures=[failure], ended=failure.time)


def _cannot_write(path: str, error: OSError) -> PyrunError:
    return PyrunError(
        f"Cannot write the report to {path}: {error.strerror}.", "Give --report another file."
    )
