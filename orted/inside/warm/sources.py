"""Finding modules' files without importing anything, and following their steps in order."""

from __future__ import annotations

import os
import sys

from .outline import CALL, IMPORT, MAY_IMPORT, Outline

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .outline import Step

OWN, INSTALLED, STANDARD = "own", "installed", "standard"

_machinery = sys.modules["_frozen_importlib_external"]
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_OTHER_FINDERS = [each for each in sys.meta_path if each is not _machinery.PathFinder]


def origin_of(path: str | None) -> str:
    """Whose a module is, by its spec's origin."""
    if path and ("/site-packages/" in path or "/dist-packages/" in path):
        return INSTALLED
    if path in ("built-in", "frozen"):
        return STANDARD
    is_standard = path and (path.startswith(_STANDARD_LIBRARY) or "/lib-dynload/" in path)
    return STANDARD if is_standard else OWN


def lineage(module: str) -> list[str]:
    """The packages above a module, from the top, and then the module."""
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


class Source:
    def __init__(self, name: str, path: str, folders: list[str]) -> None:
        self.name = name
        self.path = path  # Of a namespace package, that of a file that it lacks.
        self.folders = folders  # Where its submodules are.
        self.origin = origin_of(path)


class Sources:
    """The modules along one search path. `outlines` keeps parsed files for further instances."""

    def __init__(self, folders: list[str], outlines: dict[Any, Outline]) -> None:
        self._folders = folders
        self._outlines = outlines
        self._finders: dict[str, Any] = {}
        self._found: dict[str, Source | None] = {}

    def find(self, module: str) -> Source | None:
        if module not in self._found:
            self._found[module] = self._search(module)
        return self._found[module]

    def origin(self, module: str) -> str:
        """That of its top-level package. One that is missing is as good as another's."""
        source = self.find(module.partition(".")[0])
        return source.origin if source else INSTALLED

    def read(self, source: Source) -> bytes:
        if not source.path.endswith(".py"):
            return b""
        try:
            with open(source.path, "rb") as file:
                return file.read()
        except OSError:
            return b""

    def outline(self, text: bytes | str, package: str, is_main: bool = False) -> Outline:
        key = text, package, is_main
        if key not in self._outlines:
            self._outlines[key] = Outline(*key)
        return self._outlines[key]

    def _search(self, module: str) -> Source | None:
        package = module.rpartition(".")[0]
        if package:
            parent = self.find(package)
            return self._in_folders(module, parent.folders) if parent else None
        if module in sys.builtin_module_names:
            return Source(module, "built-in", [])
        return self._in_folders(module, self._folders) or _by_other_finders(module)

    def _in_folders(self, module: str, folders: list[str]) -> Source | None:
        portions: list[str] = []
        for folder in folders:
            if folder not in self._finders:
                loaders = _machinery._get_supported_file_loaders()
                self._finders[folder] = _machinery.FileFinder(folder, *loaders)
            if spec := self._finders[folder].find_spec(module):
                if spec.loader:
                    return Source(module, spec.origin, spec.submodule_search_locations or [])
                portions += spec.submodule_search_locations
        return Source(module, f"{portions[0]}/__init__.py", portions) if portions else None


def _by_other_finders(module: str) -> Source | None:
    """Such as that of an editable install. The one of setuptools acts when it is asked."""
    for finder in _OTHER_FINDERS:
        if hasattr(finder, "find_spec") and module not in ("distutils", "pip"):
            spec = finder.find_spec(module, None)
            if spec and spec.origin:
                return Source(module, spec.origin, list(spec.submodule_search_locations or ()))
    return None


class Walk:
    """Yields steps in the order in which they would run, each with the module that has it.

    After an import, it goes through each module of it for which `enters` then holds, once. It
    follows calls, by name alone, to the functions of the user's own files.
    """

    def __init__(self, sources: Sources, enters: Callable[[str], bool]) -> None:
        self.texts: list[bytes] = []  # Of the files that it has entered.
        self._sources, self._enters = sources, enters
        self._entered: set[str] = set()
        self._own: list[tuple[str, Outline]] = []
        self._called: set[tuple[str, str]] = set()

    def module(self, name: str) -> Iterator[tuple[Step, str]]:
        source = None if name in self._entered else self._sources.find(name)
        self._entered.add(name)
        if source:
            self.texts.append(self._sources.read(source))
            package = name if source.folders else name.rpartition(".")[0]
            outline = self._sources.outline(self.texts[-1], package)
            yield from self.file(name, outline, source.origin == OWN)

    def file(self, name: str, outline: Outline, own: bool) -> Iterator[tuple[Step, str]]:
        if own:
            self._own.append((name, outline))
        yield from self._steps(outline.steps, name, own)

    def uncalled(self) -> Iterator[tuple[Step, str]]:
        """The steps of all the functions that no call has led to."""
        for name, outline in self._own:
            for function in list(outline.functions):
                yield from self._call(function, name)

    def _steps(self, steps: list[Step], owner: str, own: bool) -> Iterator[tuple[Step, str]]:
        for step in steps:
            kind, subject, name = step
            yield step, owner
            if kind == IMPORT or (kind == MAY_IMPORT and own):
                for module in lineage(f"{subject}.{name}" if name else subject):
                    if self._enters(module):
                        yield from self.module(module)
            elif kind == CALL and own:
                yield from self._call(subject, owner)

    def _call(self, function: str, caller: str) -> Iterator[tuple[Step, str]]:
        for name, outline in self._own:
            if function in outline.functions and (name, function) not in self._called:
                self._called.add((name, function))
                yield from self._steps(outline.steps_of(function), caller, True)
