"""Importing all that may be shared of the user's modules."""

from __future__ import annotations

import _weakref
import os
import sys

from .messages import PreloadError
from .outline import IMPORT, SEARCH, SET
from .sources import Walk, lineage
from .watching import LeftToRanks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .program import RankProgram
    from .sources import Sources
    from .survey import Target
    from .watching import Watch

_OURS = os.path.dirname(__file__)


class Imports:
    """Made by importing `targets` as `program` would. The failure of one in `required` is an error.

    If that spoils the watch, `shared` are the targets for the next process to import.
    """

    def __init__(
        self,
        targets: list[Target],
        required: list[str],
        program: RankProgram,
        sources: Sources,
        watch: Watch,
    ) -> None:
        self.watch = watch
        self.shared: list[Target] = []
        self.read_arguments = False
        self._required, self._directory = required, program.directory
        self._walk = Walk(sources, lambda module: bool(watch.cause(module)))
        self._set_by_left: set[str] = set()
        self._search_changed = False  # By a module that is left to the ranks.
        self._tried: set[tuple[str, str]] = set()
        sys.argv = self._watched_list(program.argv)
        self.kept_argv = _weakref.ref(sys.argv)  # Alive if a module has kept that list.
        sys.path[:0] = program.import_path
        main = vars(sys.modules["__main__"])
        boot, main["__file__"] = main["__file__"], program.script or main["__file__"]
        watch.start()
        for module, name, variables in targets:
            # What a shared module sets has been set here too.
            unsettled = {variable for variable, setter in variables if not _has_run(setter)}
            self._share(module, name, unsettled)
        watch.stop()
        main["__file__"] = boot
        sys.argv = []
        ours = [entry for entry in program.import_path if entry in sys.path]
        # How many entries the imports have put first on the path.
        self.ahead_of_program = min(map(sys.path.index, ours), default=0)
        for entry in ours:
            sys.path.remove(entry)
        self.files_left = [found.path for found in map(sources.find, watch.left) if found]

    def _share(self, module: str, name: str, unsettled: set[str]) -> None:
        steps = [(each, "") for each in lineage(module)]
        for step in [*steps, (module, name)] if name else steps:
            if step not in self._tried and not self._search_changed:
                self._tried.add(step)
                self._try(*step, unsettled, module if module in self._required else "")

    def _try(self, module: str, name: str, unsettled: set[str], required: str) -> None:
        watch = self.watch
        self._set_by_left.update(key for key, by in watch.writers.items() if watch.cause(by))
        watch.unsettled = unsettled | self._set_by_left
        target = module, name, frozenset((each, "__main__") for each in watch.unsettled)
        known, loads = len(watch.left), watch.loads
        try:
            if not (watch.cause(module) or watch.exhausted):
                __import__(module, fromlist=[name] if name else [])
        except LeftToRanks:
            self._recover()
        except BaseException as error:
            self._recover()
            if len(watch.left) == known:
                if required and not (watch.spoiled and watch.loads > loads):
                    raise _refusal(required, error) from None
                watch.spoiled |= watch.loads > loads
                return  # The program will meet the same error, in its own place.
        left = list(watch.left)[known:]
        if watch.cause(module):
            left.insert(0, module)
        if not left:
            self.shared.append(target)
        for each in left:
            self._share_needs_of(each, unsettled)

    def _recover(self) -> None:
        os.chdir(self._directory)
        self.watch.recover()

    def _share_needs_of(self, module: str, unsettled: set[str]) -> None:
        for (kind, subject, name), _ in self._walk.module(module):
            if kind == IMPORT:
                self._share(subject, name, unsettled)
            elif kind == SET:
                self._set_by_left.add(subject)
            elif kind == SEARCH:
                self._search_changed = True

    def _watched_list(self, argv: list[str]) -> Any:
        def watched(method: Callable[..., object]) -> Callable[..., object]:
            def call(*args: object) -> object:
                self.read_arguments |= args[1:] != (0,)  # Many look at the program's name.
                return method(*args)

            return call

        names = "__getitem__", "__iter__", "__len__", "__contains__"
        methods = {name: watched(getattr(list, name)) for name in names}
        methods["__reduce_ex__"] = lambda items, _: (list, (items[:],))
        return type("list", (list,), methods)(argv)


def _has_run(module: str) -> bool:
    return module != "__main__" and module in sys.modules


def _refusal(module: str, error: BaseException) -> PreloadError:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if f"{module}.".startswith(f"{missing}."):
        return PreloadError(
            f"Cannot preload {module}: {sys.executable} has no module {missing}.",
            "Check the name, or install it for that interpreter.",
        )
    remedy = "Fix that, or leave it out of --preload."
    return PreloadError(f"Cannot preload {module}: {_describe(error)}", remedy)


def _describe(error: BaseException) -> str:
    where, frames = "", error.__traceback__
    while frames:
        file = frames.tb_frame.f_code.co_filename
        if not file.startswith((_OURS, "<", os.__file__)):
            where = f" at {file}, line {frames.tb_lineno}"
        frames = frames.tb_next
    return f"importing it raised {type(error).__name__}{where}: {error}".rstrip(":. \n") + "."
