"""Functions as jobs: sends one to the ranks, and turns what they send back into values or an error.

The other end is orted/inside/callee.py, which is shipped with each call.
"""

import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from pyrun.client.heads import search_path
from pyrun.launching.results import JobError, Result
from pyrun.launching.submission import Submission
from pyrun.mappers.textfile import read_file
from pyrun.protocol import client
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.job import PRELOAD_AUTO, JobSpec, ShippedFile, portable
from pyrun.protocol.tree import RETURNED

T = TypeVar("T")

MAX_CALL = 512 << 20  # The function and its arguments, pickled.
_CALL_FILE = "pyrun-call.pickle"  # As in callee.py.
_CALLEE_FILE = "pyrun-callee.py"


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a rank raised: its traceback there, as text."""


class CallSubmission(Submission[list[T]]):
    def __init__(
        self, function: Callable[..., T], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        if not callable(function):
            raise UsageError(
                f"{function!r:.80} is not a function.", "For a program, use run() or submit()."
            )
        super().__init__([getattr(function, "__qualname__", type(function).__name__)], {})
        self.program = _callee_path()
        self._call = _pickled_call(function, args, dict(kwargs))
        self._imported = _imported_beside(function)
        self._returned: dict[int, list[bytes]] = {}

    def complete(self, spec: JobSpec) -> JobSpec:
        spec = self._take_over_files(spec)  # The ranks may write in the folder of the call.
        source = read_file(self.program, "program that makes calls", MAX_CALL)
        files = [
            ShippedFile(_CALLEE_FILE, 0o600, source, portable(self.program)),
            ShippedFile(_CALL_FILE, 0o600, self._call),
        ]
        self._call = b""
        name = spec.name or f"{self._args[0]}()"
        spec = spec.replace(ship=[*spec.ship, *files], name=name, want_returned=True)
        if spec.asks_to_preload:  # The modules are to be found as the function would find them.
            found = self._imported if PRELOAD_AUTO in spec.preload else []
            modules, path = [*spec.preload, *found, "cloudpickle"], list(map(portable, _own_path()))
            spec = spec.replace(preload=modules, preload_path=path)
        return super().complete(spec)

    def _take(self, printed: client.Printed) -> None:
        if printed.stream == RETURNED:
            self._returned.setdefault(printed.rank, []).append(printed.data)
        else:
            super()._take(printed)

    def _restart(self) -> None:
        self._returned.clear()

    def _value(self, result: Result[Any]) -> list[T]:
        if result.returncode:
            self._raise_cause(result)
            result.check_returncode()
        values = []
        for each in result.ranks:
            if not (outcome := self._outcome(each.rank)):
                message = f"Rank {each.rank} on {each.host} exited before the function returned."
                raise JobError(message, "", result)
            try:
                values.append(pickle.loads(outcome[1]))
            except Exception as error:
                message = f"The value of rank {each.rank} cannot be rebuilt here: {error!r}."
                remedy = "Make its class importable in the caller, or return plain data."
                raise JobError(message, remedy, result) from error
        return values

    def _outcome(self, rank: int) -> Any:
        try:
            return pickle.loads(b"".join(self._returned.pop(rank, ())))
        except (EOFError, pickle.UnpicklingError):  # It ended before it had sent all.
            return None

    def _raise_cause(self, result: Result[Any]) -> None:
        """Raise the exception of the first rank to fail, if that is how it failed."""
        failure = result.failures[0]
        ours = failure.ranks and failure.job == result.job
        outcome = self._outcome(failure.ranks[0]) if ours else None
        if not outcome or outcome[0]:
            return
        _, pickled, traceback = outcome
        where = f"rank {failure.ranks[0]} on {result.ranks[failure.ranks[0]].host}"
        try:
            error = pickle.loads(pickled)
        except Exception:  # It could not be pickled, or its class cannot be rebuilt.
            error = None
        if not isinstance(error, Exception):  # A SystemExit must not end the caller.
            last_line = traceback.rstrip().rpartition("\n")[2]
            error = JobError(f"The function failed in {where}: {last_line}", "", result)
        raise error from RemoteTraceback(f"in {where}\n\n{traceback.rstrip()}")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: dict[str, object] = {}  # Those of the caller's script that were met.

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            name = value.__qualname__
            if vars(sys.modules["__main__"]).get(name) is value:
                self.definitions[name] = value
        # cloudpickle drops the file's name from code, and tracebacks would not say where it is.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _imported_beside(function: object) -> list[str]:
    """The modules that the function's own module has imported, or has taken names from."""
    while isinstance(function, partial):
        function = function.func
    names = []
    for value in list(getattr(function, "__globals__", {}).values()):
        if issubclass(type(value), ModuleType):
            names.append(object.__getattribute__(value, "__dict__").get("__name__"))
        elif issubclass(type(value), type | FunctionType):
            names.append(getattr(value, "__module__", None))
    passed_over = sys.stdlib_module_names | {"__main__", "__mp_main__", "pyrun"}
    modules = dict.fromkeys(name for name in names if isinstance(name, str))
    return [name for name in modules if name.partition(".")[0] not in passed_over]


def _callee_path() -> str:
    from importlib.util import find_spec

    found = find_spec("pyrun.orted.inside.callee")
    assert found and found.origin
    return os.path.abspath(found.origin)


def _pickled_call(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    pickle.dump(_surroundings(), buffer)
    try:
        pickler = _Pickler(buffer)
        # The definitions are complete by the time that their turn comes.
        pickler.dump(((function, args, kwargs), pickler.definitions))
    except Exception as error:
        raise UsageError(
            f"The function or an argument cannot be sent to the ranks: {error}.",
            "Make open files, locks, communicators and the like inside the function.",
        ) from error
    if buffer.tell() > MAX_CALL:
        raise LimitError(
            f"The function and its arguments are larger than {MAX_CALL >> 20} MiB.",
            "Pass large data in files.",
        )
    return buffer.getvalue()


def _surroundings() -> tuple[Any, ...]:
    """What a rank must know before it can unpickle the call."""
    # A notebook's cells are in no file, and tracebacks would lack their lines.
    cached: dict[str, Any] = linecache.cache.copy()
    cells = {name: entry for name, entry in cached.items() if entry[1:2] == (None,)}
    return sys.version_info[:2], sys.prefix, search_path(), _own_path(), cells


def _own_path() -> list[str]:
    """The caller's search path, without what its installation put there."""
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return [entry for entry in search_path() if not entry.startswith(installed)]
