"""Random numbers: seeing that an import has used them, and giving each rank its own."""

from __future__ import annotations

import ctypes
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_GENERATORS = {
    ("random", "Random"),
    ("numpy", "RandomState"),
    ("numpy", "Generator"),
    ("numpy", "BitGenerator"),
    ("numpy", "SeedSequence"),
    ("torch", "Generator"),
}


def _numpy_state(module: Any) -> object:
    state = module.get_state(legacy=False)
    return state["state"]["pos"], state["state"]["key"].tobytes(), state["has_gauss"]


def _torch_state(module: Any) -> object:
    state = module.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


# The modules with a global generator, and how to read it.
GLOBAL: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": _numpy_state,
    "torch": _torch_state,
}


class Seeds:
    def __init__(self) -> None:
        self.unseeded: list[Any] = []  # Instances of random.Random that libraries keep.
        self._states: dict[str, object] = {}
        self._ignored: dict[int, object] = {}
        self._is_generator: dict[int, tuple[type, bool]] = {}

    def watch(self, name: str) -> None:
        """One of GLOBAL has just been imported."""
        if (state := _state(name)) is not None:
            self._states[name] = state

    def used(self) -> str:
        """The module whose global generator has changed since the last call; or nothing."""
        before, self._states = self._states, {name: _state(name) for name in self._states}
        return next((name for name in before if before[name] != self._states[name]), "")

    def ignore(self, generator: object) -> None:
        self._ignored[id(generator)] = generator

    def has_generator(self, objects: Iterable[object]) -> bool:
        kinds = {id(type(each)): type(each) for each in objects if id(each) not in self._ignored}
        for key in kinds.keys() - self._is_generator.keys():
            self._is_generator[key] = kinds[key], _makes_generators(kinds[key])
        return any(self._is_generator[key][1] for key in kinds)

    def stop_watching(self) -> None:
        self._is_generator.clear()

    def renew(self) -> None:
        """In a rank. Python itself reseeds the generator of `random` at every fork."""
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(memoryview(os.urandom(16)).cast("I").tolist())
        if "torch" in self._states:
            sys.modules["torch"].default_generator.seed()
        for generator in self.unseeded:
            generator.seed()


def _state(name: str) -> object:
    try:
        return GLOBAL[name](sys.modules[name])
    except Exception:  # Its generator has been replaced, or it is another module of that name.
        return None


def _makes_generators(kind: type) -> bool:
    # Not getattr: that may run a metaclass's code.
    bases = type.__dict__["__mro__"].__get__(kind)
    names = {tuple(type.__repr__(base)[8:-2].split(".")) for base in bases}
    if ("random", "SystemRandom") in names:  # It has no state.
        return False
    return any((parts[0], parts[-1]) in _GENERATORS for parts in names)
