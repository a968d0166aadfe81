"""Importing the user's modules, and noting what they look at on the way."""

from __future__ import annotations

import _weakref
import os
import sys

from . import hazards
from .messages import PreloadError
from .seeds import Seeds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .program import RankProgram

_OURS = os.path.dirname(__file__)


class Imports:
    """Made by importing `modules` as `program` would."""

    def __init__(self, modules: list[str], program: RankProgram) -> None:
        self.seeds = Seeds()
        self.readers: dict[str, str] = {}  # The module that first used each variable.
        self.read_all_variables = False
        self.read_arguments = False
        self._module = ""
        sys.argv = self._watched_list(program.argv)
        self.kept_argv = _weakref.ref(sys.argv)  # Alive if a module has kept that list.
        sys.path[:0] = program.import_path
        for name in filter(sys.modules.__contains__, Seeds.MODULES):
            self.seeds.watch(name)
        plain = type(os.environ)
        os.environ.__class__ = os.environb.__class__ = self._watched_environ(plain)
        sys.meta_path.insert(0, self)
        for self._module in modules:
            self._import()
            hazards.check(self._module)
        sys.meta_path.remove(self)
        os.environ.__class__ = os.environb.__class__ = plain  # type: ignore[assignment]
        self.seeds.stop_watching()
        sys.argv = []
        ours = [entry for entry in program.import_path if entry in sys.path]
        # How many entries the imports have put first on the path.
        self.ahead_of_program = min(map(sys.path.index, ours), default=0)
        for entry in ours:
            sys.path.remove(entry)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """As the first finder we hear of every import, and leave it to the others."""
        if name == "mpi4py.MPI" and hazards.mpi4py_will_initialize():
            raise hazards.mpi_refusal(self._module)
        if name not in Seeds.MODULES:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # It serves this module alone.

            def exec_module(module: object) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self.seeds.watch(name)

            loader.exec_module = exec_module
        return spec

    def _import(self) -> None:
        module = self._module
        try:
            __import__(module)
        except PreloadError:
            raise
        except BaseException as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if f"{module}.".startswith(f"{missing}."):
                raise PreloadError(
                    f"Cannot preload {module}: {sys.executable} has no module {missing}.",
                    "Check the name, or install it for that interpreter.",
                ) from None
            remedy = "Mend that, or leave it out of --preload."
            raise PreloadError(f"Cannot preload {module}: {_describe(error)}", remedy) from None

    def _watched_environ(self, plain: Any) -> Any:
        imports, listed = self, set()

        class Environ(plain):  # type: ignore[misc]
            def __iter__(self) -> Iterator[Any]:
                imports.read_all_variables = True
                listed.update(super().__iter__())
                return super().__iter__()  # type: ignore[no-any-return]

            def __getitem__(self, name: Any) -> Any:
                if name in listed:  # It is only being copied with the rest.
                    listed.remove(name)
                else:
                    imports._note(name)
                return super().__getitem__(name)

            def __setitem__(self, name: Any, value: Any) -> None:
                imports._note(name)
                super().__setitem__(name, value)

        return Environ

    def _note(self, name: object) -> None:
        if isinstance(name, (str, bytes)):
            self.readers.setdefault(os.fsdecode(name), self._module)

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


def _describe(error: BaseException) -> str:
    where, frames = "", error.__traceback__
    while frames:
        file = frames.tb_frame.f_code.co_filename
        if not file.startswith((_OURS, "<", os.__file__)):
            where = f" at {file}, line {frames.tb_lineno}"
        frames = frames.tb_next
    return f"importing it raised {type(error).__name__}{where}: {error}".rstrip(":. \n") + "."
