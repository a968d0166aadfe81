"""What to import for a job's programs, and which variables they set before they would import it.

A target is a module, a name to take from it or "", and those variables, each with the module that
sets it. Jobs with equal targets can share a warm process.
"""

from __future__ import annotations

import os
import sys

from .outline import ACT, ANY, DEFINE, IMPORT, MAY_IMPORT, SEARCH, SET
from .sources import OWN, STANDARD, Sources, Walk, lineage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .outline import Outline, Step
    from .program import RankProgram

    Target = tuple[str, str, frozenset[tuple[str, str]]]

NAMED, AUTO, UNASKED = "named", "auto", "unasked"
# tests/acceptance/test_preload_differential.py runs a program with each of these, both ways.
COVERED = (
    *("numpy", "scipy", "pandas", "sklearn", "torch"),
    *("lightning", "pytorch_lightning", "transformers", "mpi4py"),
)
# PyTorch imports its compiler, half as large as the rest, at the first use of one of these.
_NEED_DYNAMO = (b"optim", b"torch.compile", b"DistributedDataParallel")
_MAIN = "__main__"
_MAX_OUTLINES = 4096


class Survey:
    """Made before any import. `named` are imported in any mode, and first."""

    def __init__(self, named: list[str], mode: str) -> None:
        self.named, self.mode = named, mode
        self._path = list(sys.path)
        self._outlines: dict[Any, Outline] = {}

    def sources(self, program: RankProgram) -> Sources:
        entries = (*program.import_path, *self._path)
        return Sources([os.path.join(program.directory, each) for each in entries], self._outlines)

    def of(self, programs: list[RankProgram]) -> tuple[list[Target], set[str]]:
        """The targets that suit all the programs, and the modules that all are seen to import."""
        if len(self._outlines) > _MAX_OUTLINES:
            self._outlines.clear()
        readings = [_Reading(each, self.sources(each)) for each in programs]
        targets = []
        for alike in zip(*(each.targets(self.named, self.mode) for each in readings)):  # noqa: B905
            if any(each[:2] != alike[0][:2] for each in alike):
                break
            variables = frozenset(pair for each in alike for pair in each[2])
            targets.append((alike[0][0], alike[0][1], variables))
        return targets, set.intersection(*(set(each.imported) for each in readings))


class _Reading:
    """One program, with the user's own modules that it imports."""

    def __init__(self, program: RankProgram, sources: Sources) -> None:
        self._sources = sources
        self._walk = Walk(sources, lambda module: sources.origin(module) == OWN)
        self._steps = [*self._main(program), ((ACT, "", ""), _MAIN), *self._walk.uncalled()]
        self.imported: dict[str, int] = {}  # The step that first imports each module.
        self._last_import = 0
        for index, ((kind, module, name), _) in enumerate(self._steps):
            if kind in (IMPORT, MAY_IMPORT):
                for each in lineage(f"{module}.{name}" if name else module):
                    self.imported.setdefault(each, index)
                if sources.origin(module) != STANDARD:
                    self._last_import = index

    def targets(self, named: list[str], mode: str) -> list[Target]:
        found = [(module, "", self._set_before(self._first_import(module))) for module in named]
        if mode != NAMED:
            found += self._leading(mode == UNASKED)
        if mode != NAMED and self._will_import_dynamo(found, mode == UNASKED):
            found.append(("torch._dynamo", "", self._set_before(len(self._steps))))
        return found

    def _main(self, program: RankProgram) -> Iterator[tuple[Step, str]]:
        package, text = "", program.text()
        if program.kind == "-m":
            source = self._sources.find(program.target)
            if source and source.folders:
                source = self._sources.find(f"{program.target}.__main__")
            if source:
                package, text = source.name.rpartition(".")[0], self._sources.read(source)
            if package:
                yield from self._walk.file(_MAIN, self._outline(f"import {package}", ""), True)
        self._walk.texts.append(text)
        yield from self._walk.file(_MAIN, self._outline(text, package), True)

    def _outline(self, text: bytes | str, package: str) -> Outline:
        return self._sources.outline(text, package, is_main=True)

    def _first_import(self, module: str) -> int:
        """If the program does not name it, it comes with its package, or with any other module."""
        steps = (self.imported[each] for each in reversed(lineage(module)) if each in self.imported)
        return next(steps, self._last_import)

    def _set_before(self, index: int) -> frozenset[tuple[str, str]]:
        return frozenset((step[1], owner) for step, owner in self._steps[:index] if step[0] == SET)

    def _leading(self, covered_only: bool) -> Iterator[Target]:
        """Unasked, none of the user's code is run. It is passed over while it only defines."""
        for index, ((kind, module, name), owner) in enumerate(self._steps):
            if owner == _MAIN and kind in (DEFINE, ACT):
                return
            if not covered_only:
                if kind == IMPORT and owner == _MAIN:
                    yield module, name, self._set_before(index)
            elif kind in (ACT, SEARCH) or self._is_unknown(kind, module):
                return
            elif kind == IMPORT and self._is_covered(module):
                if (module, name) in (("mpi4py", "MPI"), ("mpi4py.MPI", name)):
                    module, name = "mpi4py", ""
                yield module, name, self._set_before(index)

    def _will_import_dynamo(self, found: list[Target], covered_only: bool) -> bool:
        if not any(module.partition(".")[0] == "torch" for module, _, _ in found):
            return False
        if covered_only and any(self._is_unknown(*step[:2]) for step, _ in self._steps):
            return False  # We cannot know what that library sets before the compiler is imported.
        if not self._is_covered("torch") or any(step[:2] == (SET, ANY) for step, _ in self._steps):
            return False
        used = any(word in text for text in self._walk.texts for word in _NEED_DYNAMO)
        return used and bool(self._sources.find("torch._dynamo"))

    def _is_covered(self, module: str) -> bool:
        return module.partition(".")[0] in COVERED and self._sources.origin(module) != OWN

    def _is_unknown(self, kind: str, module: str) -> bool:
        if kind not in (IMPORT, MAY_IMPORT) or self._is_covered(module):
            return False
        return self._sources.origin(module) not in (OWN, STANDARD)
