"""A forked rank's exit: the interpreter's own, except that it leaves the preloaded modules be.

Taking them apart would copy nearly every page that the ranks share, and cost ten times as much as
all else that a short rank does. So what they hold is never freed. It is still finalized, as the
collector would have done it: files are closed, and `__del__` methods run.

Both steps are taken by objects that the interpreter drops as it shuts down, after atexit.
"""

from __future__ import annotations

import _io
import _weakref
import ctypes
import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PACKAGE = __name__.partition(".")[0]
_FUNCTION = type(lambda: None)
_LAYERS: list[tuple[Any, int]] = [
    (_io._TextIOBase, 1),
    ((_io.BufferedWriter, _io.BufferedRandom), 3),
    (_io._RawIOBase, 4),
    (_io._IOBase, 2),  # Such as gzip's.
]


class QuickExit:
    """Made right after the imports. It is never freed."""

    def __init__(self) -> None:
        self._spared: list[tuple[str, object]] = []
        self._preloaded: list[Any] = []
        self._finalize = ctypes.pythonapi["PyObject_CallFinalizer"]
        self._finalize.argtypes, self._finalize.restype = [ctypes.py_object], None
        self._sparing = False
        package = sys.modules[_PACKAGE]
        # Modules are dropped in order, and boot.py has put this entry before those to be spared.
        sys.modules[f"{_PACKAGE}.tripwire"] = _ShutdownHook(self._spare_modules)
        # A module that outlives the last collection is emptied, the earliest last.
        package.tripwire = _ShutdownHook(self._finalize_the_rest)  # type: ignore[attr-defined]
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object((self, package)))
        self._freeze()

    def _freeze(self) -> None:
        """Hide what the imports made from the collector, which writes wherever it looks."""
        main = sys.modules["__main__"]
        ended = sys, sys.modules["builtins"], main, sys.modules[_PACKAGE]
        self._spared = [
            (name, module)
            for name, module in list(sys.modules.items())
            if type(module) is not _ShutdownHook and all(module is not each for each in ended)
        ]
        standard = {id(each) for each in _standard_streams()}
        for each in _finalizable(gc.get_objects()):
            if id(each) not in standard and type(each).__weakrefoffset__:
                self._preloaded.append(_weakref.ref(each))
        gc.freeze()
        for function in "PyObject_GC_UnTrack", "PyObject_GC_Track":  # This thaws it.
            ctypes.pythonapi[function](ctypes.py_object(vars(main)))

    def _spare_modules(self) -> None:
        self._sparing = True
        for name, module in self._spared:
            if sys.modules.get(name) is module:
                sys.modules[name] = None  # type: ignore[assignment]

    def _finalize_the_rest(self) -> None:
        if not self._sparing:  # Somebody held the tripwire, and all modules have been emptied.
            return
        left = _finalizable([*gc.get_objects(), *(each() for each in self._preloaded)])
        for each in sorted(left, key=_depth):
            self._finalize(ctypes.py_object(each))


class _ShutdownHook(type(sys)):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__(f"{_PACKAGE}.tripwire")
        self._action: Callable[[], None] | None = action

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._action and finalizing():  # If the program held us, we have been emptied.
            self._action()


def _finalizable(objects: list[object]) -> list[object]:
    types = list(map(type, objects))
    keys = list(map(id, types))  # A metaclass may have its own idea of a hash.
    kinds = dict(zip(keys, types))  # noqa: B905
    wanted = {
        key for key, kind in kinds.items() if kind is not _ShutdownHook and _has_finalizer(kind)
    }
    return [each for each, key in zip(objects, keys) if key in wanted]  # noqa: B905


def _has_finalizer(kind: type) -> bool:
    # Not getattr: that may run a metaclass's code, whose module has been emptied by now.
    methods = (vars(base).get("__del__") for base in kind.__mro__)
    return issubclass(kind, _io._IOBase) or any(type(each) is _FUNCTION for each in methods)


def _depth(value: object) -> int:
    """Whatever may write to a file goes before it."""
    return next((depth for kinds, depth in _LAYERS if issubclass(type(value), kinds)), 0)


def _standard_streams() -> list[object]:
    streams: list[object] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    for layer in "buffer", "raw":
        for stream in list(streams):
            try:
                streams.append(getattr(stream, layer))
            except (AttributeError, ValueError):
                pass
    return streams
