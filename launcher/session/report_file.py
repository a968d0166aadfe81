"""--report FILE: the job's outcome as JSON, however it ends."""

import json
import os
import stat
import time
from collections.abc import Callable
from typing import Any

from pyrun.launcher.display.messages import show_error, write_all
from pyrun.launcher.display.summary import usage_documents
from pyrun.launcher.session.job import JobSession
from pyrun.protocol.errors import REFUSED, DisconnectedError, PyrunError
from pyrun.protocol.outcome import Attempt, as_report
from pyrun.protocol.report import Failure, FailureKind, JobResult

_OWN_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}  # Opened anew, a redirected one would be cut.


def run_and_report(path: str, open_session: Callable[[], JobSession]) -> int:
    """The file is emptied first: a wrong path costs no run, and an old report misleads nobody."""
    try:
        # By its full name, for the job may remake our own directory.
        full = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        stream = _OWN_STREAMS.get(path) or _open_if_special(full)
        if stream is None:
            _store(full, b"")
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
    report: dict[str, Any] = as_report(attempts) | {
        "status": 128 - status if status < 0 else status
    }
    for document, (result, _) in zip([*report["earlier_attempts"], report], attempts, strict=True):
        document["usage"] = usage_documents(result)
    data = json.dumps(report, indent=2).encode() + b"\n"
    try:
        if stream is None:
            os.makedirs(os.path.dirname(full), exist_ok=True)  # The job may have removed it.
            _store(full, data)
        else:
            write_all(stream, data)
    except OSError as error:
        show_error(_cannot_write(path, error))
        return status or REFUSED
    return status


def _open_if_special(path: str) -> int | None:
    """The reader of a device or a pipe must see one writer only."""
    if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
        return os.open(path, os.O_WRONLY)
    return None


def _store(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


def _result_of(error: PyrunError) -> JobResult:
    """In place of the head's: the daemons did not start, or the head is gone."""
    kind: FailureKind = "node" if isinstance(error, DisconnectedError) else "refused"
    failure = Failure(kind, REFUSED, time.time(), detail=error.message, remedy=error.remedy)
    return JobResult(0, REFUSED, failures=[failure], ended=failure.time)


def _cannot_write(path: str, error: OSError) -> PyrunError:
    return PyrunError(
        f"Cannot write the report to {path}: {error.strerror}.", "Give --report another file."
    )
