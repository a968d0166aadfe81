"""Watching each module as it is imported, and stopping one that does what only a rank may do.

Such a module is *left* to the ranks, with all that were importing it. This process is then spoiled:
it can still find out what else may be shared, but another must import that.
"""

from __future__ import annotations

import _thread
import gc
import os
import sys

from . import hazards, libraries, seeds, variables
from .messages import tell
from .outline import ANY, SEED
from .outside import DONE_ONCE, WRITES, Outside, Tap
from .sources import OWN, STANDARD, lineage, origin_of
from .survey import COVERED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Cause = tuple[str, str]  # A module, and what it did.

SET_BY_PROGRAM = "which is set before it is imported"

_OURS = __name__.partition(".")[0]
_bootstrap: Any = sys.modules["_frozen_importlib"]
# These go through all variables, but take only those whose names start so.
_LISTERS = {"tqdm": "TQDM_", "fsspec": "FSSPEC_", "ctypes": "LD_"}
# These draw from the system's entropy for examples, for private names, or for generators that
# `Seeds.renew` gives a new seed.
_HARMLESS_ENTROPY = ("numpy", "scipy", "sklearn", "torch", "transformers", "sympy")
# This draws a number for the ids of links, which shows only if the program has seeded before.
_HARMLESS_DRAW = "rich.style"


class LeftToRanks(BaseException):
    """Unwinds the imports that are under way."""


class _Module:
    """One that is being imported, and how it found the process.

    Checking each of a large library's modules would add half to its import. An `inner` one is
    checked with its importer, and by itself only if that turns out to be left to the ranks.
    """

    def __init__(self, name: str, path: str | None, importer: _Module | None) -> None:
        self.name, self.origin = name, origin_of(path)
        self.package = name.partition(".")[0]
        self.compiled = bool(path and path.endswith(".so"))
        self.may_use_entropy = self.origin == STANDARD or self.package in _HARMLESS_ENTROPY
        self.inner = bool(importer and self._goes_with(importer)) and name not in seeds.GLOBAL
        self.temporaries: list[str] = []
        if importer and self.inner:
            self.temporaries = importer.temporaries
        else:
            self.descriptors = hazards.descriptors()
            self.threads = _thread._count()
            self.place = hazards.place()

    def _goes_with(self, importer: _Module) -> bool:
        if self.origin == STANDARD:
            return importer.may_use_entropy
        return self.origin != OWN and self.package == importer.package and self.package in COVERED


class _Spy:
    """Not a function, which would become a method if a class kept it."""

    def __init__(self, original: Any, after: Callable[..., None]) -> None:
        self.original, self.after = original, after

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        result = self.original(*args, **keywords)
        self.after(result)
        return result


class Watch:
    """`own` are further variables that differ among the ranks; `bound_apart`, whether CPUs do.

    `named` are the modules that the user has named; None if no others are to be imported.
    """

    def __init__(
        self, left: dict[str, Cause], named: list[str] | None, own: list[str], bound_apart: bool
    ) -> None:
        self.left = left
        self.spoiled = False
        self.exhausted = False  # It has started MPI or a GPU, and can tell nothing more.
        self.loads = 0
        self.unsettled: set[str] = set()  # Variables that a rank sets before the present import.
        self.used: set[str] = set()  # All that were read or set.
        self.writers: dict[str, str] = {}
        self.read_all_variables = False
        self.temporaries: list[str] = []
        self.seeds = seeds.Seeds()
        self.outside = Outside(self._acted)
        self.sought: set[str] = set()  # Modules, whether or not they were found.
        self._named = named and {name.partition(".")[0] for name in named}
        self._own, self._bound_apart = own, bound_apart
        self._shared_memory = libraries.shared_memory()
        self._stack: list[_Module] = []
        self._thread = _thread.get_ident()
        self._libraries = set(libraries.loaded())
        self._replaced: list[tuple[object, str, object]] = []

    def start(self) -> None:
        gc.freeze()  # From now on `gc.get_objects` lists only what is new.
        watched = self._watched_environ(type(os.environ))
        for environ in os.environ, os.environb:
            self._replace(environ, "__class__", watched)
        self._replace(_bootstrap, "_load_unlocked", self._watched_load(_bootstrap._load_unlocked))
        seek = Tap(_bootstrap._find_spec, lambda name, *_, **__: self.sought.add(name))
        self._replace(_bootstrap, "_find_spec", seek)
        self._replace(os, "urandom", _Spy(os.urandom, self._drew))
        for name in list(sys.modules):
            self._adopt(name)

    def stop(self) -> None:
        for owner, name, original in self._replaced:
            setattr(owner, name, original)
        for names in libraries.module_namespaces():
            for name in [name for name, value in names.items() if type(value) in (_Spy, Tap)]:
                names[name] = names[name].original
        self.seeds.stop_watching()
        gc.unfreeze()

    def recover(self) -> None:
        """After an import was cut short: the next is not to be blamed for what that one did."""
        self.seeds.used()
        gc.freeze()
        self._libraries.update(paths := libraries.loaded())
        self._shared_memory = libraries.shared_memory()
        self.exhausted = bool(hazards.started(paths))

    def cause(self, module: str) -> Cause | None:
        """Why the module, or a package above it, is left to the ranks, if it is."""
        return next(filter(None, map(self.left.get, lineage(module))), None) if self.left else None

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def _leave(self, deed: str) -> None:
        if self._stack:
            self._unwind((self._stack[-1].name, deed))

    def _unwind(self, cause: Cause) -> None:
        for module in self._stack:
            self.left.setdefault(module.name, cause)
        if self._stack:
            self.spoiled = True
            tell("spoiled", self.left)  # Compiled code may abort when it meets the exception.
        raise LeftToRanks

    # Around each module.

    def _watched_load(self, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def _load_unlocked(spec: Any) -> Any:
            if _thread.get_ident() != self._thread:
                return load(spec)
            self.outside.switch(False)
            try:
                return checked(spec)
            finally:
                self.outside.switch(bool(self._stack) and self._stack[-1].origin == OWN)

        def checked(spec: Any) -> Any:
            self._before(spec)
            try:
                self.outside.switch(self._stack[-1].origin == OWN)
                try:
                    module = load(spec)
                finally:
                    self.outside.switch(False)
                self._after(module)
                return module
            except Exception:
                self._check_state()  # Whoever imports it may go on without it.
                raise
            finally:
                self._stack.pop()
                if spec.name in self.left:  # So that we hear of the next module that needs it.
                    for name in [each for each in sys.modules if spec.name in lineage(each)]:
                        del sys.modules[name]

        # Warnings pass over the frames of this file when they look for the importer.
        for each in _load_unlocked, checked:
            each.__code__ = each.__code__.replace(co_filename=load.__code__.co_filename)
        return _load_unlocked

    def _before(self, spec: Any) -> None:
        importer = self._stack[-1] if self._stack else None
        module = _Module(spec.name, spec.origin, importer)
        if importer and not module.inner:
            self._check_randomness([])
        if importer and importer.compiled and self.unsettled:
            self._check_libraries()
        if spec.name == "mpi4py.MPI" and hazards.mpi4py_will_initialize():
            self.left.setdefault(spec.name, (spec.name, hazards.STARTS_MPI))
        if cause := self.cause(spec.name):
            self._unwind(cause)
        self.loads += 1
        self._stack.append(module)

    def _after(self, module: object) -> None:
        ended = self._stack[-1]
        if ended.name in self.left:  # It caught our exception.
            self._unwind(self.left[ended.name])
        # Reading the list of libraries takes too long to do it after each of thousands.
        outermost = len(self._stack) == 1 or ("." not in ended.name and ended.origin != STANDARD)
        if outermost or ended.origin == OWN or (self.unsettled and ended.compiled):
            self._check_libraries()
        self._check_state()
        if not ended.inner:
            self._check_randomness(list(libraries.namespace(module).values()))
        self._adopt(ended.name)

    def _check_state(self) -> None:
        module = self._stack[-1]
        if module.inner:
            return
        directory, umask = hazards.place()
        if directory != module.place[0]:
            self._leave("changes the directory")
        if umask != module.place[1]:
            self._leave("changes the umask")
        if any(map(os.path.lexists, module.temporaries)):
            self._leave(hazards.KEEPS_TEMPORARY)
        if _thread._count() > module.threads:
            self._leave("starts a thread")
        for number in hazards.descriptors() - module.descriptors:
            if deed := hazards.unshareable(number):
                self._leave(deed)

    def _check_randomness(self, values: list[object]) -> None:
        """What has happened since the last check is the doing of the module that is running."""
        made = [] if self._stack[-1].may_use_entropy else gc.get_objects()
        gc.freeze()
        harmless = self._stack[-1].name == _HARMLESS_DRAW and SEED not in self.unsettled
        if (name := self.seeds.used()) and not harmless:
            self._leave(f"seeds or draws from the generator of {name}")
        if not self._stack[-1].may_use_entropy and self.seeds.has_generator([*made, *values]):
            self._leave("keeps a random generator")

    def _check_libraries(self) -> None:
        paths = libraries.loaded()
        new = [path for path in paths if path not in self._libraries]
        self._libraries.update(new)
        if deed := hazards.started(paths):
            self._leave(deed)
        if libraries.shared_memory() - self._shared_memory:
            self._leave("keeps shared memory or a semaphore")
        if self._bound_apart and (name := hazards.placing_threads(new)):
            self._leave(f"loads OpenMP, which chooses CPUs at once because {name} is set")
        for name in sorted(self.unsettled - {SEED}) if new else ():
            if name == ANY:
                self._leave(f"loads a library that may read a variable {SET_BY_PROGRAM}")
            if not variables.is_read_late(name) and libraries.any_holds(new, os.fsencode(name)):
                self._leave(f"loads a library that knows {name}, {SET_BY_PROGRAM}")

    # Within a module.

    def _adopt(self, name: str) -> None:
        """The module has just been imported: watch the use that others make of it."""
        module: Any = sys.modules.get(name)
        if name in seeds.GLOBAL:
            self.seeds.watch(name)
        if name == "random" and hasattr(module, "_urandom"):
            if type(module._urandom) is not _Spy:
                self._replace(module, "_urandom", _Spy(module._urandom, self._drew))
            self._replace(module.Random, "seed", self._watched_seed(module.Random.seed))
        elif name == "numpy.random" and hasattr(module, "default_rng"):
            self._replace(module, "default_rng", _Spy(module.default_rng, self._seeded))
        elif name == "tempfile" and hasattr(module, "_mkstemp_inner"):
            for maker in "mkdtemp", "_mkstemp_inner":
                self._replace(module, maker, _Spy(getattr(module, maker), self._made_temporary))
            self._replace(module, "mktemp", _Spy(module.mktemp, self._drew))

    def _acted(self, deed: str) -> None:
        named = self._named is None or any(each.package in self._named for each in self._stack)
        # The import system writes byte code, and a message that is logged has a time.
        harmless = _caller("os") in ("importlib", "_frozen_importlib_external", "logging")
        if not (deed in DONE_ONCE and (named or (harmless and deed != WRITES))):
            self._leave(deed)

    def _drew(self, _: object) -> None:
        if self._stack and not self._stack[-1].may_use_entropy:
            self._leave("draws random bytes")

    def _seeded(self, _: object) -> None:
        if self._stack and not self._stack[-1].may_use_entropy:
            self._leave("seeds a random generator")

    def _watched_seed(self, original: Callable[..., None]) -> Callable[..., None]:
        def seed(generator: Any, a: object = None, *args: object, **keywords: object) -> None:
            original(generator, a, *args, **keywords)
            # tempfile looks out for forks itself.
            if _caller("random") == "tempfile":
                self.seeds.ignore(generator)
            elif self._stack:
                self._seeded(generator)
                if a is None:
                    self.seeds.unseeded.append(generator)

        return seed

    def _made_temporary(self, made: Any) -> None:
        if self._stack:
            path = os.path.abspath(made[1] if isinstance(made, tuple) else made)
            self.temporaries.append(path)
            self._stack[-1].temporaries.append(path)

    def _watched_environ(self, plain: Any) -> Any:
        watch = self

        class Environ(plain):  # type: ignore[misc]
            def __iter__(self) -> Iterator[Any]:
                watch._list_variables()
                return super().__iter__()  # type: ignore[no-any-return]

            def __getitem__(self, name: Any) -> Any:
                if not (watch.read_all_variables and _caller("os", "collections") in _LISTERS):
                    watch._use(name, "reads")
                return super().__getitem__(name)

            def __setitem__(self, name: Any, value: Any) -> None:
                watch._use(name, "sets")
                super().__setitem__(name, value)

            def __delitem__(self, name: Any) -> None:
                watch._use(name, "sets")
                super().__delitem__(name)

        return Environ

    def _use(self, given: object, verb: str) -> None:
        if not isinstance(given, (str, bytes)):
            return
        name = os.fsdecode(given)
        self.used.add(name)
        if verb == "sets" and self._stack:
            self.writers[name] = self._stack[-1].name
        if variables.is_the_launchers(name) or name in self._own:
            self._leave(f"{verb} {name}")
        if name in self.unsettled:
            self._leave(f"{verb} {name}, {SET_BY_PROGRAM}")
        if ANY in self.unsettled:
            self._leave(f"{verb} {name}, and may so miss a variable {SET_BY_PROGRAM}")

    def _list_variables(self) -> None:
        self.read_all_variables = True
        prefix = _LISTERS.get(_caller("os", "collections"))
        if prefix is None:
            self._leave("goes through all variables")
        for name in sorted({*self.unsettled, *self._own}):
            if name == ANY or name.startswith(prefix or ""):
                self._use(name, "reads")


def _caller(*passed_over: str) -> str:
    """The package of the nearest code on the stack that is neither ours nor of these."""
    frame: Any = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != _OURS and package not in passed_over:
            return package
        frame = frame.f_back
    return ""
