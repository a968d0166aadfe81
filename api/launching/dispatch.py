"""All of launching from Python that needs no waiting, and so serves both its forms.

blocking.py waits by blocking, and aio.py in an event loop.
"""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from pyrun.client import heads as client
from pyrun.client.arguments import command_words, text
from pyrun.client.settings import read_settings
from pyrun.launching import keywords
from pyrun.launching.connection import Connection
from pyrun.launching.results import Result
from pyrun.launching.submission import ProgramSubmission, Submission
from pyrun.mappers.mapping import universe_hosts
from pyrun.protocol.client import Create
from pyrun.protocol.errors import UsageError
from pyrun.protocol.local import check_name

T = TypeVar("T")


class Work(Generic[T]):
    """A job as the caller described it: its command, its checked keywords and its submission."""

    def __init__(self, argv: list[str], given: dict[str, Any], submission: Submission[T]) -> None:
        self.argv, self.given, self.submission = argv, given, submission


def program(command: keywords.Command, named: Mapping[str, Any], kind: Any) -> Work[Result[Any]]:
    argv, given = command_words(command), keywords.checked(named, kind, "text")
    return Work(argv, given, ProgramSubmission(argv, given))


def function(
    called: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    named: Mapping[str, Any],
    kind: Any,
) -> Work[list[T]]:
    from pyrun.launching.calling import CallSubmission  # cloudpickle is slow to import.

    given = keywords.checked(named, kind)
    submission = CallSubmission(called, args, kwargs)
    return Work([submission.program], given, submission)


def start_alone(work: Work[Any]) -> Connection:
    """Submit to a universe of the job's own, which ends with it."""
    settings = read_settings(work.given, os.environ)
    spec = keywords.job_spec(work.argv, work.given, settings.remote_python, in_universe=False)
    hosts = universe_hosts(spec.placement)
    create = Create(_new_name(), hosts, settings, recovering=spec.max_restarts > 0)
    connection = Connection.to_new_head(create)
    try:
        connection.submit(work.submission, spec)
    finally:
        connection.close()
    return connection


class Dispatcher:
    """Submits jobs to one universe. If it is dropped, it hangs up after the last of them."""

    def __init__(
        self, name: str, connection: Connection, python: Sequence[str] | None = None
    ) -> None:
        self.name = name
        self.connection = connection
        self._python = python
        weakref.finalize(self, connection.close).atexit = False

    @classmethod
    def create(cls, name: str | None, named: Mapping[str, Any]) -> "Dispatcher":
        """For a new universe, which is up when `connection.ready` is."""
        given = keywords.checked(named, keywords.UniverseKeywords)
        name = _new_name() if name is None else text("universe's name", name)
        check_name(name)
        settings = read_settings(given, os.environ)
        hosts = universe_hosts(keywords.placement(given, os.environ, in_universe=False))
        connection = Connection.to_new_head(Create(name, hosts, settings, resident=True))
        return cls(name, connection, settings.remote_python)

    @classmethod
    def connect(cls, name: keywords.Path | None) -> "Dispatcher":
        """This may block, for a universe on another host."""
        name = os.environ.get("PYRUN_UNIVERSE") if name is None else os.fsdecode(name)
        if not name:
            raise UsageError(
                "No universe was named.", "Give its name or contact file, or set PYRUN_UNIVERSE."
            )
        return cls(name, Connection(client.connect(name)))

    def submit(self, work: Work[T]) -> Submission[T]:
        spec = keywords.job_spec(work.argv, work.given, self._python, in_universe=True)
        self.connection.submit(work.submission, spec)
        return work.submission


def _new_name() -> str:
    return f"{os.getpid()}.{os.urandom(4).hex()}"  # Tools find it under our pid.
