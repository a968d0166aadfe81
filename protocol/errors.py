"""The errors that pyrun raises on purpose. Any other exception is a bug of ours.

Raise one where the facts are known, with the cause as its message and the way out as its remedy.
It keeps its class on its way through the daemons, and is printed once, by the command.
"""

# Exit statuses of our own, as in timeout(1) and the shell.
TIMED_OUT = 124
REFUSED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class PyrunError(Exception):
    """pyrun refused a request, or could not carry it out."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


class UsageError(PyrunError, ValueError):
    """A flag, argument, variable or file says something that pyrun cannot accept."""


class MappingError(PyrunError):
    """The ranks cannot be placed or bound as asked."""


class LimitError(PyrunError):
    """A request passes one of the stated limits."""


class NotFoundError(PyrunError, LookupError):
    """There is no such universe, job, name, key or segment."""


class AlreadyExistsError(PyrunError):
    """The name or key is taken."""


class AccessError(PyrunError):
    """The thing belongs to someone else, or is read-only."""


class WaitTimeoutError(PyrunError, TimeoutError):
    """A wait ran past its timeout."""


class DisconnectedError(PyrunError, ConnectionError):
    """A daemon or a peer that the call depends on is gone, or cannot be reached."""


class ProtocolError(PyrunError):
    """The other end of a link sent something that the protocol does not allow."""
