"""--preload: finding or making the warm process that suits a job, and having it fork a shepherd.

A daemon keeps the few that were used last. What is fixed as an interpreter starts (its command,
directory, limits and thread count) picks one. That one checks the rest itself, since only it knows
what its imports looked at (inside/warm/freshness.py). One that meets a module that only ranks may
import is spoiled by it, and hands over a plan of the rest, which the next one imports.
"""

import asyncio
import itertools
import os
import socket
from typing import Any

from pyrun.orted.inside import orders
from pyrun.orted.inside.signals import ENDING, FOR_RANKS
from pyrun.orted.node.buffering import unbuffered
from pyrun.orted.node.launch import Starter, StartError
from pyrun.orted.node.shepherds import ShepherdHandle, ShepherdPool
from pyrun.orted.node.warm_process import WarmHandle
from pyrun.orted.system.hooking import unhooked
from pyrun.orted.system.programs import explain_unstartable
from pyrun.orted.system.python_command import preloadable
from pyrun.protocol.errors import PyrunError, UsageError
from pyrun.protocol.job import PRELOAD_AUTO, raw
from pyrun.protocol.tree import Launch

MAX_KEPT = 4
_BOOT = os.fsencode(os.path.dirname(os.path.abspath(orders.__file__)) + "/warm/boot.py")
_THREADS = "OMP_NUM_THREADS"
# Without these, an import that calls MPI_Init gets a world of its own, and lives to tell of it.
_WITHHELD = (b"PMI_SIZE", b"PMI_SPAWNED", b"PMIX_NAMESPACE", b"OMPI_COMM_WORLD_SIZE")
_LAST_LINES = 8
_MAX_PLANS = 8  # Each leaves more to the ranks than the last. After these, nothing is shared.
_MAX_DECLINED = 1024
_HINT = (
    "Each rank spent seconds on the same imports. With --preload auto a node imports once; "
    "--preload none drops this hint."
)


class _Slot:
    """The place of one warm process. Jobs take turns to talk to it."""

    def __init__(self) -> None:
        self.process: WarmHandle | None = None
        self.turn = asyncio.Lock()
        self.users = 0

    def drop(self) -> None:
        if self.process:
            self.process.dismiss()
            self.process = None


_slots: dict[ShepherdPool, dict[str, _Slot]] = {}  # The one that was used last is at the end.
_declined: dict[tuple[ShepherdPool, int], None] = {}  # Jobs whose later attempts need not try.
_hinted: set[ShepherdPool] = set()


def hint(shepherds: ShepherdPool, starter: Starter) -> list[str]:
    """What to say of ranks whose imports are slow: once in a daemon's life, if it would help."""
    if starter.spec.preload or shepherds in _hinted:
        return []
    try:
        for app, program in starter.programs.items():
            preloadable(unhooked(starter.apps[app], program, {}))
    except UsageError:
        return []
    _hinted.add(shepherds)
    return [_HINT]


class _NothingToShare(Exception):
    pass


class Preloading:
    """One job's way to a shepherd that forks, which needs `settings` in place of the plain ones."""

    def __init__(
        self, shepherds: ShepherdPool, launch: Launch, starter: Starter, settings: dict[str, Any]
    ) -> None:
        self._shepherds, self._launch, self._starter = shepherds, launch, starter
        self._spec = spec = starter.spec
        self._terminals = spec.terminal, spec.error_terminal
        self.settings = dict(settings)
        self._mode = "auto" if PRELOAD_AUTO in spec.preload else "named"
        self._mode = self._mode if spec.preload else "unasked"
        self.left = b""  # A line for the user, on what each rank must import itself.
        self._handled: list[int] = []
        self._slot: _Slot | None = None  # While we wait for it, or talk to it.

    def needs_a_handler(self, number: int) -> bool:
        """Whether this signal would end a rank whose program has not had time to prepare for it."""
        return number in FOR_RANKS and number not in ENDING and number not in self._handled

    @property
    def awaited_pid(self) -> int | None:
        """That of the warm process, while it keeps this job's ranks from starting."""
        process = self._slot and self._slot.process
        return process.pid if process and process.alive else None

    async def shepherd(self) -> ShepherdHandle | None:
        """None if nobody asked for preloading, and it cannot be done or would be of no use."""
        if not self._launch.attempt:  # A daemon may outlive its head, and see the number again.
            _declined.pop((self._shepherds, self._launch.job), None)
        if not self._spec.preload and (self._shepherds, self._launch.job) in _declined:
            return None
        try:
            self._describe_programs()
            self._choose_model()
            return await self._shepherd_from_slot()
        except (_NothingToShare, StartError, PyrunError, OSError):
            if self._spec.preload:
                raise
        _declined[self._shepherds, self._launch.job] = None
        if len(_declined) > _MAX_DECLINED:
            del _declined[next(iter(_declined))]
        return None

    def _describe_programs(self) -> None:
        starter, path = self._starter, list(map(raw, self._spec.preload_path))
        apps, programs, interpreters = {}, {}, set()
        self._environments: dict[int, dict[bytes, bytes]] = {}
        for app, (_, cwd, hooked) in self.settings["apps"].items():
            variables = {_text(name): _text(value) for name, value in hooked.items()}
            words = unhooked(starter.apps[app], starter.programs[app], variables)
            command = preloadable(words := unbuffered(words, variables))
            interpreters.add(tuple(command.interpreter))
            argv, args = [*map(raw, words)], [*map(raw, command.args)]
            environment = {raw(name): raw(value) for name, value in variables.items()}
            apps[app] = argv, cwd, environment
            programs[app] = argv, command.kind, raw(command.target or ""), args, cwd, path
            self._environments[app] = {
                name: value for name, value in environment.items() if name not in _WITHHELD
            }
        if len(interpreters) > 1:
            raise UsageError(
                "--preload forks all ranks from one interpreter, but the apps name different "
                "ones, or give them different options.",
                "Start each app's program in the same way, or drop --preload.",
            )
        self.settings |= {"apps": apps, "programs": programs}
        self._argv = [*map(raw, interpreters.pop()), _BOOT]

    def _choose_model(self) -> None:
        """Libraries size their thread pools as they load: let them see the widest rank."""
        starter = self._starter
        self._masks = list(dict.fromkeys(rank.seat.cpus for rank in starter.ranks))
        model = max(starter.ranks, key=lambda rank: len(rank.seat.cpus or range(1 << 20)))
        self._app, self._cpus = model.seat.app, model.seat.cpus
        self._environment = self._environments[self._app].copy()
        if threads := starter.own_variables(model).get(_THREADS):
            self._environment[raw(_THREADS)] = raw(threads)
        self._cwd = self.settings["apps"][self._app][1]
        self._directory = starter.programs[self._app].directory  # It may have been made again.

        own: set[bytes] = set()
        for rank in starter.ranks:
            added = {raw(name): raw(value) for name, value in starter.own_variables(rank).items()}
            unlike = (self._environments[rank.seat.app] | added).items() ^ self._environment.items()
            own.update(name for name, _ in unlike)
        self._own = sorted(map(os.fsdecode, own))  # Variables that some rank has otherwise.

    async def _shepherd_from_slot(self) -> ShepherdHandle:
        slots = _slots.setdefault(self._shepherds, {})
        key = self._key()
        slot = self._slot = slots[key] = slots.pop(key, _Slot())
        slot.users += 1
        try:
            async with slot.turn:
                return await self._shepherd_from(slot)
        finally:
            slot.users -= 1
            self._slot = None
            idle = [key for key, each in slots.items() if not each.users]
            for key in [key for key in idle if not slots[key].process]:
                idle.remove(key)
                del slots[key]
            for key in idle[: max(len(slots) - MAX_KEPT, 0)]:
                slots.pop(key).drop()

    def _key(self) -> str:
        threads = self._environment.get(raw(_THREADS))
        cpus = len(self._cpus or ())
        state = [self.settings[name] for name in ("umask", "limits", "niceness")]
        start = self._spec.preload, self._argv, self._cwd, self._directory
        # With auto, what is imported depends on the program.
        programs = [each[1:3] for each in self.settings["programs"].values()]
        ranks = self._own, len(self._masks) > 1, *map(bool, self._terminals)
        by_name = self._mode == "named" or self._spec.want_returned
        return repr((start, threads, cpus, state, ranks, by_name or programs))

    async def _shepherd_from(self, slot: _Slot) -> ShepherdHandle:
        try:
            if slot.process and slot.process.alive:
                outcome = await self._fork(slot.process)
                if isinstance(outcome, ShepherdHandle):
                    return outcome
            process = await self._import(slot)
            if isinstance(outcome := await self._fork(process), ShepherdHandle):
                return outcome
            raise self._explain(outcome, process)
        except BaseException:
            slot.drop()
            raise

    async def _import(self, slot: _Slot) -> WarmHandle:
        become = {"apps": [(self._argv, self._cwd, self._environment)], "mem_bind": False}
        request = self._request()
        for count in itertools.count(1):
            slot.drop()
            process = slot.process = WarmHandle(self._shepherds, *self._terminals)
            process.send("become", self.settings | become, self._cpus)
            process.send("import", request)
            answer, spoiled = await process.answer(), False
            while answer[0] == "spoiled":
                request["left"], spoiled = answer[1], True
                answer = await process.answer()
            match answer:
                case ("again", targets, left):
                    request |= {"targets": targets, "left": left}
                case ("imported", left, handled):
                    process.left, process.handled = left, handled
                    process.printed_by_imports = process.printed
                    break
                case ("died",) if spoiled:
                    pass
                case _:
                    raise self._explain(answer, process)
            if count == _MAX_PLANS:
                request["targets"] = []
        return process

    def _request(self) -> dict[str, Any]:
        named = self._spec.named_preloads
        guessed = self._mode == "auto" and self._spec.want_returned  # By the caller of a function.
        return {
            "named": named,
            "required": [] if guessed else named,
            "mode": "named" if guessed else self._mode,
            "programs": list(self.settings["programs"].values()),
            "model": list(self.settings["programs"]).index(self._app),
            "environment": self._environment,
            "own": self._own,
            "bound_apart": len(self._masks) > 1,
            "cpus": sorted(os.sched_getaffinity(0)),
        }

    async def _fork(self, process: WarmHandle) -> "ShepherdHandle | orders.Message":
        """A shepherd, or the answer that came instead."""
        apps = [
            (self.settings["programs"][app], self._environments[app]) for app in self._environments
        ]
        ours, theirs = socket.socketpair()
        with ours:
            process.send("fork", apps, self._masks, descriptors=[theirs.detach()])
            answer = await process.answer()
            if answer[0] != "forked":
                return answer
            if process.left and self._spec.preload and not self._launch.attempt:
                self.left = raw(f"pyrun: {process.left}\n")
            self.settings["printed"] = process.printed_by_imports
            self._handled = process.handled
            return self._shepherds.own(ShepherdHandle(answer[1], ours.detach()))

    def _explain(self, answer: "orders.Message", process: WarmHandle) -> Exception:
        match answer:
            case ("nothing",):
                return _NothingToShare()
            case ("refused", cause, remedy):
                return PyrunError(cause, remedy)
            case ("stale", difference):
                return UsageError(
                    f"--preload imports once for all apps, but they differ in {difference}, "
                    "on which the imports depend.",
                    "Make them alike in that, or drop --preload.",
                )
            case ("unstartable", what, number):
                app = self._starter.apps[self._app]
                return StartError(*explain_unstartable(app, what, number))
        lines = process.printed[1].decode(errors="replace").splitlines()[-_LAST_LINES:]
        said = "".join(f"\n    {line}" for line in lines)
        return PyrunError(
            f"{os.fsdecode(self._argv[0])} ended while it was preloading "
            f"{', '.join(self._spec.preload)}{':' + said if said else '.'}",
            "Check that it is Python 3.8 or later, and can import those modules.",
        )


def _text(word: bytes) -> str:
    return word.decode("utf-8", "surrogateescape")
