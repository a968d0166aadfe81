"""The one way in which pyrun chooses among mappers, allocation sources and launchers.

    MAPPERS = Framework("mapper", "pyrun.mappers", "--mapper", {"seq": "some.module:Sequential"})
    mapper = MAPPERS.select(placement, forced=None)

A component is a class that takes no arguments and has a method `bid(request)`, which returns a
priority if it can serve, or else the reason why not, as a clause: "SLURM_JOB_ID is not set". The
first line of its docstring describes it. The highest priority wins, and the first among equals.

Other packages add components as entry points. Finding those takes tens of milliseconds, so they
are asked only if the user names one, or if no built-in component can serve.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import excerpt
from pyrun.protocol.record import Record


class Component(Protocol):
    def bid(self, request: Any, /) -> int | str: ...


C = TypeVar("C", bound=Component)


class Listing(Record):
    """A component, as `pyorted info` shows it."""

    name: str
    package: str  # "pyrun", or the distribution that adds it.
    summary: str


class Framework(Generic[C]):
    """The components of one kind. `built_in` gives each name's "module:Class"."""

    def __init__(self, kind: str, group: str, flag: str, built_in: Mapping[str, str]) -> None:
        self.kind = kind
        self.group = group
        self.flag = flag
        self._built_in = built_in
        self._loaded: dict[str, C] = {}

    def select(self, request: object, forced: str | None = None) -> C:
        """The component that serves a request best, or the one that the user named."""
        reasons: dict[str, str] = {}
        if forced is not None:
            best = self._best([forced], request, reasons)
            if best is None:
                raise UsageError(
                    f"The {self.kind} {forced} cannot serve: {reasons[forced]}.",
                    f"Leave out {self.flag}, or name another.",
                )
            return best
        best = self._best(self._built_in, request, reasons)
        if best is None:
            best = self._best(self._usable_plug_ins(reasons), request, reasons)
        if best is None:
            lines = "".join(f"\n  {name}: {reason}." for name, reason in reasons.items())
            raise UsageError(
                f"No {self.kind} can serve:{lines}", "`pyorted info` lists what is installed."
            )
        return best

    def best_built_in(self, request: object) -> C | None:
        """For a kind that a launch can do without, and that must then cost nothing."""
        return self._best(self._built_in, request, {})

    def get(self, name: str) -> C:
        """A component by name, whatever it would bid."""
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def name_of(self, component: C) -> str:
        return next(name for name, each in self._loaded.items() if each is component)

    def listing(self) -> list[Listing]:
        packages = dict.fromkeys(self._built_in, "pyrun")
        packages.update((name, point.dist.name) for name, point in self._plug_ins().items())
        return [Listing(name, package, self._summary(name)) for name, package in packages.items()]

    def _best(self, names: Iterable[str], request: object, reasons: dict[str, str]) -> C | None:
        best: tuple[int, C] | None = None
        for name in names:
            component = self.get(name)
            bid = component.bid(request)
            if isinstance(bid, str):
                reasons[name] = bid
            elif best is None or bid > best[0]:
                best = bid, component
        return None if best is None else best[1]

    def _usable_plug_ins(self, reasons: dict[str, str]) -> list[str]:
        """One broken package must not stand in the way of the others."""
        usable = []
        for name in self._plug_ins():
            try:
                self.get(name)
                usable.append(name)
            except UsageError as error:
                reasons[name] = error.message.rstrip(".")
        return usable

    def _load(self, name: str) -> C:
        component: C
        if name in self._built_in:
            module, _, attribute = self._built_in[name].partition(":")
            __import__(module)
            component = getattr(sys.modules[module], attribute)()
            return component
        plug_ins = self._plug_ins()
        if name not in plug_ins:
            raise UsageError(
                f"There is no {self.kind} called {excerpt(name)}.",
                f"Give {self.flag} one of {', '.join([*self._built_in, *plug_ins])}.",
            )
        try:
            component = plug_ins[name].load()()
        except Exception as error:
            raise UsageError(
                f"The {self.kind} {name} failed to load: {type(error).__name__}: {error}.",
                f"Fix or uninstall the package {plug_ins[name].dist.name}.",
            ) from error
        return component

    def _plug_ins(self) -> dict[str, Any]:
        from importlib.metadata import entry_points

        points = entry_points(group=self.group)
        return {point.name: point for point in points if point.name not in self._built_in}

    def _summary(self, name: str) -> str:
        try:
            return (self.get(name).__doc__ or "").strip().partition("\n")[0]
        except UsageError as error:
            return error.message
