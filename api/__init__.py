"""Start parallel jobs from Python, and coordinate the ranks inside them."""

# Every process of pyrun imports this module, so each name is loaded only when it is first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrun import aio as aio
    from pyrun.calling import RemoteTraceback as RemoteTraceback
    from pyrun.compound import Compound as Compound
    from pyrun.compound import Entry as Entry
    from pyrun.compound import Query as Query
    from pyrun.executor import Executor as Executor
    from pyrun.joining import init as init
    from pyrun.launching import Universe as Universe
    from pyrun.launching import call as call
    from pyrun.launching import connect as connect
    from pyrun.launching import run as run
    from pyrun.protocol.errors import AccessError as AccessError
    from pyrun.protocol.errors import AlreadyExistsError as AlreadyExistsError
    from pyrun.protocol.errors import DisconnectedError as DisconnectedError
    from pyrun.protocol.errors import LimitError as LimitError
    from pyrun.protocol.errors import MappingError as MappingError
    from pyrun.protocol.errors import NotFoundError as NotFoundError
    from pyrun.protocol.errors import PyrunError as PyrunError
    from pyrun.protocol.errors import UsageError as UsageError
    from pyrun.protocol.errors import WaitTimeoutError as WaitTimeoutError
    from pyrun.protocol.registry import Counter as Counter
    from pyrun.protocol.report import Failure as Failure
    from pyrun.rank import Child as Child
    from pyrun.rank import Message as Message
    from pyrun.rank import Peer as Peer
    from pyrun.rank import Rank as Rank
    from pyrun.registry import Dump as Dump
    from pyrun.registry import Registry as Registry
    from pyrun.results import JobError as JobError
    from pyrun.results import RankResult as RankResult
    from pyrun.results import Result as Result
    from pyrun.submission import Job as Job
    from pyrun.subscription import Event as Event
    from pyrun.subscription import Firing as Firing
    from pyrun.subscription import Subscription as Subscription

_EXPORTS = {
    "calling": ("RemoteTraceback",),
    "compound": ("Compound", "Entry", "Query"),
    "executor": ("Executor",),
    "joining": ("init",),
    "launching": ("Universe", "call", "connect", "run"),
    "protocol.errors": (
        *("AccessError", "AlreadyExistsError", "DisconnectedError", "LimitError", "MappingError"),
        *("NotFoundError", "PyrunError", "UsageError", "WaitTimeoutError"),
    ),
    "protocol.registry": ("Counter",),
    "protocol.report": ("Failure",),
    "rank": ("Child", "Message", "Peer", "Rank"),
    "registry": ("Dump", "Registry"),
    "results": ("JobError", "RankResult", "Result"),
    "submission": ("Job",),
    "subscription": ("Event", "Firing", "Subscription"),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name == "aio":
            return __import__("pyrun.aio", fromlist=["init"])
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'pyrun' has no attribute {name!r}")
        module = __import__(f"pyrun.{_MODULE_OF[name]}", fromlist=[name])
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "aio"]
