"""--preload: finding or making the warm process that suits a job, and having it fork a shepherd.

A daemon keeps the few that were used last. What is fixed as an interpreter starts (its command,
directory, limits and thread count) picks one. That one checks the rest itself, since only it knows
what its imports looked at (inside/warm/freshness.py).
"""

import asyncio
import os
import socket
from typing import Any

from pyrun.orted.inside import orders
from pyrun.orted.node.launch import Starter, StartError
from pyrun.orted.node.shepherds import ShepherdHandle, ShepherdPool
from pyrun.orted.node.warm_process import WarmHandle
from pyrun.orted.system.programs import explain_unstartable
from pyrun.orted.system.python_command import preloadable
from pyrun.protocol.errors import PyrunError, UsageError
from pyrun.protocol.job import raw

MAX_KEPT = 4
_BOOT = os.fsencode(os.path.dirname(os.path.abspath(orders.__file__)) + "/warm/boot.py")
_THREADS = "OMP_NUM_THREADS"
# Without these, an import that calls MPI_Init gets a world of its own, and lives to be refused.
_WITHHELD = (b"PMI_SIZE", b"PMI_SPAWNED", b"PMIX_NAMESPACE", b"OMPI_COMM_WORLD_SIZE")
_LAST_LINES = 8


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


class Preloading:
    """One job's way to its shepherd. It adds to `settings` what that shepherd needs."""

    def __init__(self, shepherds: ShepherdPool, starter: Starter, settings: dict[str, Any]) -> None:
        self._shepherds, self._settings, self._apps = shepherds, settings, starter.apps
        self._spec = spec = starter.spec
        commands = {app: preloadable(argv) for app, argv in starter.commands.items()}
        interpreter = next(iter(commands.values())).interpreter
        if any(each.interpreter != interpreter for each in commands.values()):
            raise UsageError(
                "--preload forks all ranks from one interpreter, but the apps name different "
                "ones, or give them different options.",
                "Start each app's program in the same way, or drop --preload.",
            )
        path = list(map(raw, spec.preload_path))
        settings["programs"], self._environments = {}, {}
        for app, (argv, cwd, environment) in settings["apps"].items():
            command = commands[app]
            target, args = raw(command.target or ""), [*map(raw, command.args)]
            settings["programs"][app] = argv, command.kind, target, args, cwd, path
            self._environments[app] = {
                name: value for name, value in environment.items() if name not in _WITHHELD
            }
        self._masks = list(dict.fromkeys(rank.seat.cpus for rank in starter.ranks))
        self._has_rank_0 = any(rank.rank == 0 for rank in starter.ranks)

        # Libraries size their thread pools as they load: let them see the widest rank.
        model = max(starter.ranks, key=lambda rank: len(rank.seat.cpus or range(1 << 20)))
        self._app, self._cpus = model.seat.app, model.seat.cpus
        self._environment = self._environments[self._app].copy()
        if threads := starter.own_variables(model).get(_THREADS):
            self._environment[raw(_THREADS)] = raw(threads)
        self._argv = [*map(raw, interpreter), _BOOT]
        self._cwd = settings["apps"][self._app][1]
        self._directory = starter.programs[self._app].directory  # It may have been made again.
        self._slot: _Slot | None = None  # While we wait for it, or talk to it.

    @property
    def awaited_pid(self) -> int | None:
        """That of the warm process, while it keeps this job's ranks from starting."""
        process = self._slot and self._slot.process
        return process.pid if process and process.alive else None

    async def shepherd(self) -> ShepherdHandle:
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
        state = [self._settings[name] for name in ("umask", "limits", "niceness")]
        start = self._spec.preload, self._argv, self._cwd, self._directory
        return repr((start, threads, cpus, state, bool(self._spec.terminal)))

    async def _shepherd_from(self, slot: _Slot) -> ShepherdHandle:
        try:
            if slot.process and slot.process.alive:
                outcome = await self._fork(slot.process)
                if isinstance(outcome, ShepherdHandle):
                    return outcome
            slot.drop()
            slot.process = WarmHandle(self._shepherds, self._spec.terminal)
            await self._import(slot.process)
            if isinstance(outcome := await self._fork(slot.process), ShepherdHandle):
                return outcome
            raise self._explain(outcome, slot.process)
        except BaseException:
            slot.drop()
            raise

    async def _import(self, process: WarmHandle) -> None:
        apps = [(self._argv, self._cwd, self._environment)]
        process.send("become", self._settings | {"apps": apps, "mem_bind": False}, self._cpus)
        program, cpus = self._settings["programs"][self._app], sorted(os.sched_getaffinity(0))
        process.send("import", self._spec.preload, program, self._environment, cpus)
        match await process.answer():
            case ("imported", warnings):
                process.warnings, process.printed_by_imports = warnings, process.printed
            case answer:
                raise self._explain(answer, process)

    async def _fork(self, process: WarmHandle) -> "ShepherdHandle | orders.Message":
        """A shepherd, or the answer that came instead."""
        apps = [
            (self._settings["programs"][app], self._environments[app]) for app in self._environments
        ]
        ours, theirs = socket.socketpair()
        with ours:
            process.send("fork", apps, self._masks, descriptors=[theirs.detach()])
            answer = await process.answer()
            if answer[0] != "forked":
                return answer
            warnings = process.warnings if self._has_rank_0 else []
            self._settings["printed"] = process.printed_by_imports
            self._settings["warnings"] = raw("".join(f"pyrun: {each}\n" for each in warnings))
            return self._shepherds.own(ShepherdHandle(answer[1], ours.detach()))

    def _explain(self, answer: "orders.Message", process: WarmHandle) -> Exception:
        match answer:
            case ("refused", cause, remedy):
                return PyrunError(cause, remedy)
            case ("stale", difference):
                return UsageError(
                    f"--preload imports once for all apps, but they differ in {difference}, "
                    "on which the imports depend.",
                    "Make them alike in that, or drop --preload.",
                )
            case ("unstartable", what, number):
                return StartError(*explain_unstartable(self._apps[self._app], what, number))
        lines = process.printed[1].decode(errors="replace").splitlines()[-_LAST_LINES:]
        said = "".join(f"\n    {line}" for line in lines)
        return PyrunError(
            f"{os.fsdecode(self._argv[0])} ended while it was preloading "
            f"{', '.join(self._spec.preload)}{':' + said if said else '.'}",
            "Check that it is Python 3.8 or later, and can import those modules.",
        )
