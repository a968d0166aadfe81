"""Giving each rank random numbers of its own, unless an import chose a seed for all."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Those with a global generator, and their function that puts an earlier state back.
_SETTERS = {"random": "setstate", "numpy.random": "set_state"}


class Seeds:
    MODULES = (*_SETTERS, "torch")

    def __init__(self) -> None:
        self._chosen: set[str] = set()
        self._originals: list[tuple[object, str, object]] = []
        self._torch_seed: int | None = None
        self._random_state: object = None

    def watch(self, name: str) -> None:
        """One of MODULES has just been imported."""
        module = sys.modules[name]
        if name == "torch":
            if hasattr(module, "default_generator"):
                self._torch_seed = module.default_generator.initial_seed()
        elif hasattr(module, "seed") and hasattr(module, _SETTERS[name]):
            self._spy(name, "seed")
            self._spy(name, _SETTERS[name])

    def stop_watching(self) -> None:
        for module, function, original in self._originals:
            setattr(module, function, original)
        if "random" in self._chosen:
            self._random_state = sys.modules["random"].getstate()

    def renew(self) -> None:
        """In a rank."""
        if self._random_state:  # Python reseeds this one at every fork.
            sys.modules["random"].setstate(self._random_state)
        if "numpy.random" in sys.modules and "numpy.random" not in self._chosen:
            sys.modules["numpy.random"].seed(memoryview(os.urandom(16)).cast("I").tolist())
        if self._torch_seed is not None:
            generator = sys.modules["torch"].default_generator
            if generator.initial_seed() == self._torch_seed:
                generator.seed()

    def _spy(self, name: str, function: str) -> None:
        module = sys.modules[name]
        original: Callable[..., Any] = getattr(module, function)

        def spy(*args: object, **keywords: object) -> Any:
            # A library that seeds for a table of its own puts the earlier state back.
            if function == "seed" and next(iter([*args, *keywords.values()]), None) is not None:
                self._chosen.add(name)
            else:
                self._chosen.discard(name)
            return original(*args, **keywords)

        self._originals.append((module, function, original))
        setattr(module, function, spy)
