"""Start parallel jobs from Python, and coordinate the ranks inside them."""

# Every process of pyrun imports this module, so each name is loaded only when it is first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrun import aio as aio
    from pyrun.launching.blocking import Universe as Universe
    from pyrun.launching.blocking import call as call
    from pyrun.launching.blocking import connect as connect
    from pyrun.launching.blocking import run as run
    from pyrun.launching.calling import RemoteTraceback as RemoteTraceback
    from pyrun.launching.executor import Executor as Executor
    from pyrun.launching.results import JobError as JobError
    from pyrun.launching.results import RankResult as RankResult
    from pyrun.launching.results import Result as Result
    from pyrun.launching.submission import Job as Job
    from pyrun.launching.sweeping import CaseResult as CaseResult
    from pyrun.launching.sweeping import sweep as sweep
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
    from pyrun.rank.compound import Compound as Compound
    from pyrun.rank.compound import Entry as Entry
    from pyrun.rank.compound import Query as Query
    from pyrun.rank.joining import init as init
    from pyrun.rank.me import Child as Child
    from pyrun.rank.me import Message as Message
    from pyrun.rank.me import Peer as Peer
    from pyrun.rank.me import Rank as Rank
    from pyrun.rank.registry import Dump as Dump
    from pyrun.rank.registry import Registry as Registry
    from pyrun.rank.subscription import Event as Event
    from pyrun.rank.subscription import Firing as Firing
    from pyrun.rank.subscription import Subscription as Subscription

_EXPORTS = {
    "launching.calling": ("RemoteTraceback",),
    "rank.compound": ("Compound", "Entry", "Query"),
    "launching.executor": ("Executor",),
    "rank.joining": ("init",),
    "launching.blocking": ("Universe", "call", "connect", "run"),
    "protocol.errors": (
        *("AccessError", "AlreadyExistsError", "DisconnectedError", "LimitError", "MappingError"),
        *("NotFoundError", "PyrunError", "UsageError", "WaitTimeoutError"),
    ),
    "protocol.registry": ("Counter",),
    "protocol.report": ("Failure",),
    "rank.me": ("Child", "Message", "Peer", "Rank"),
    "rank.registry": ("Dump", "Registry"),
    "launching.results": ("JobError", "RankResult", "Result"),
    "launching.submission": ("Job",),
    "launching.sweeping": ("CaseResult", "sweep"),
    "rank.subscription": ("Event", "Firing", "Subscription"),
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
