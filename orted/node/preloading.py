"""--preload: finding or making the warm process that suits a job, and having it fork a shepherd.

A daemon keeps the few that were used last. What is fixed as an interpreter starts (its command,
directory, limits and thread count) picks one. That one judges the rest itself, since only it knows
what its imports looked at (inside/warm/freshness.py).
"""

import asyncio
import os
import shlex
import socket
from typing import TYPE_CHECKING, Any

from pyrun.orted.inside import orders
from pyrun.orted.node.launch import Starter, explain_unstartable, raw
from pyrun.orted.node.shepherds import Shepherd, ShepherdPool
from pyrun.orted.node.warm_process import WarmProcess
from pyrun.orted.system.python_command import PythonCommand, is_python_name, parse
from pyrun.protocol.errors import PyrunError, UsageError

if TYPE_CHECKING:
    from pyrun.orted.node.local_job import LocalJob

MAX_KEPT = 4
_BOOT = os.fsencode(os.path.dirname(os.path.abspath(orders.__file__)) + "/warm/boot.py")
_THREADS = "OMP_NUM_THREADS"
# Without these, an import that calls MPI_Init gets a world of its own, and lives to be refused.
_WITHHELD = (b"PMI_SIZE", b"PMI_SPAWNED", b"PMIX_NAMESPACE", b"OMPI_COMM_WORLD_SIZE")
_LAST_LINES = 8
_PLAIN_SWITCHES = [f"-{letter}" for letter in "bBdEIOPqRsSuv"]
_REMEDY = "Run python SCRIPT, python -m MODULE, python -c CODE or script.py, or drop --preload."


def preloadable(argv: list[str]) -> PythonCommand:
    """The command taken apart, if a warm process can stand in for it."""
    if not is_python_name(argv[0]):
        raise UsageError(
            f"--preload forks ranks from a Python interpreter, and {argv[0]} is not one.", _REMEDY
        )
    command = parse(argv)
    if odd := [switch for switch in command.switches if switch not in _PLAIN_SWITCHES]:
        words = shlex.join([os.path.basename(argv[0]), *odd])
        raise UsageError(f"--preload cannot stand in for {words}.", _REMEDY)
    if command.target is None:
        raise UsageError(f"--preload needs a program, and {shlex.join(argv)} names none.", _REMEDY)
    return command


class _Unstartable(Exception):
    """Its arguments are an exit status, a cause and a remedy."""


class _Slot:
    """The place of one warm process. Jobs take turns to talk to it."""

    def __init__(self) -> None:
        self.process: WarmProcess | None = None
        self.turn = asyncio.Lock()
        self.users = 0

    def drop(self) -> None:
        if self.process:
            self.process.dismiss()
            self.process = None


_slots: dict[ShepherdPool, dict[str, _Slot]] = {}  # The one that was used last is at the end.


class Preloading:
    """One job's way to its shepherd. It adds to `settings` what that shepherd needs."""

    def __init__(self, local_job: "LocalJob", starter: Starter, settings: dict[str, Any]) -> None:
        self._local_job, self._settings, self._apps = local_job, settings, starter.apps
        self._shepherds = local_job.daemon.shepherds
        self._spec = spec = local_job.launch.spec
        commands = list(map(preloadable, starter.commands))
        if any(each.interpreter != commands[0].interpreter for each in commands):
            raise UsageError(
                "--preload forks all ranks from one interpreter, but the apps name different "
                "ones, or give them different options.",
                "Start each app's program in the same way, or drop --preload.",
            )
        path = list(map(raw, spec.preload_path))
        settings["programs"] = [
            (argv, command.kind, raw(command.target or ""), [*map(raw, command.args)], cwd, path)
            for command, (argv, cwd, _) in zip(commands, settings["apps"], strict=True)
        ]
        self._environments = [
            {name: value for name, value in environment.items() if name not in _WITHHELD}
            for _, _, environment in settings["apps"]
        ]
        self._here = sorted({rank.seat.app for rank in local_job.ranks.values()})
        self._masks = list(dict.fromkeys(rank.seat.cpus for rank in local_job.ranks.values()))

        # Libraries size their thread pools as they load: let them see the widest rank.
        model = max(
            local_job.ranks.values(), key=lambda rank: len(rank.seat.cpus or range(1 << 20))
        )
        self._app, self._cpus = model.seat.app, model.seat.cpus
        self._environment = self._environments[self._app].copy()
        if threads := starter.own_variables(model).get(_THREADS):
            self._environment[raw(_THREADS)] = raw(threads)
        self._argv = [*map(raw, commands[0].interpreter), _BOOT]
        self._cwd = settings["apps"][self._app][1]
        self._slot: _Slot | None = None  # While we wait for it, or talk to it.

    @property
    def awaited_pid(self) -> int | None:
        """That of the warm process, while it keeps this job's ranks from starting."""
        process = self._slot and self._slot.process
        return process.pid if process and process.alive else None

    async def shepherd(self) -> Shepherd | None:
        """None if the job has been failed."""
        slots = _slots.setdefault(self._shepherds, {})
        key = self._key()
        slot = self._slot = slots[key] = slots.pop(key, _Slot())
        slot.users += 1
        try:
            async with slot.turn:
                return await self._shepherd_from(slot)
        except _Unstartable as error:
            self._local_job.fail("start", error.args[0], None, *error.args[1:])
            return None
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
        try:
            directory = os.stat(self._cwd).st_ino  # It may have been removed, and made again.
        except OSError:
            directory = 0
        threads = self._environment.get(raw(_THREADS))
        cpus = len(self._cpus or ())
        state = self._settings["umask"], self._settings["limits"], bool(self._spec.terminal)
        return repr((self._spec.preload, self._argv, self._cwd, directory, threads, cpus, state))

    async def _shepherd_from(self, slot: _Slot) -> Shepherd:
        try:
            if slot.process and slot.process.alive:
                outcome = await self._fork(slot.process)
                if isinstance(outcome, Shepherd):
                    return outcome
            slot.drop()
            slot.process = WarmProcess(self._shepherds, self._spec.terminal)
            await self._import(slot.process)
            if isinstance(outcome := await self._fork(slot.process), Shepherd):
                return outcome
            raise self._explain(outcome, slot.process)
        except BaseException:
            slot.drop()
            raise

    async def _import(self, process: WarmProcess) -> None:
        apps = [(self._argv, self._cwd, self._environment)]
        process.send("become", self._settings | {"apps": apps, "mem_bind": False}, self._cpus)
        program, cpus = self._settings["programs"][self._app], sorted(os.sched_getaffinity(0))
        process.send("import", self._spec.preload, program, self._environment, cpus)
        match await process.answer():
            case ("imported", warnings):
                process.warnings, process.printed_by_imports = warnings, process.printed
            case answer:
                raise self._explain(answer, process)

    async def _fork(self, process: WarmProcess) -> "Shepherd | orders.Message":
        """A shepherd, or the answer that came instead."""
        apps = [(self._settings["programs"][app], self._environments[app]) for app in self._here]
        ours, theirs = socket.socketpair()
        with ours:
            process.send("fork", apps, self._masks, descriptors=[theirs.detach()])
            answer = await process.answer()
            if answer[0] != "forked":
                return answer
            warnings = process.warnings if 0 in self._local_job.ranks else []
            self._settings["printed"] = process.printed_by_imports
            self._settings["warnings"] = raw("".join(f"pyrun: {each}\n" for each in warnings))
            return self._shepherds.own(Shepherd(answer[1], ours.detach()))

    def _explain(self, answer: "orders.Message", process: WarmProcess) -> Exception:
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
                return _Unstartable(*explain_unstartable(self._apps[self._app], what, number))
        lines = process.printed[1].decode(errors="replace").splitlines()[-_LAST_LINES:]
        said = "".join(f"\n    {line}" for line in lines)
        return PyrunError(
            f"{os.fsdecode(self._argv[0])} ended while it was preloading "
            f"{', '.join(self._spec.preload)}{':' + said if said else '.'}",
            "Check that it is Python 3.8 or later, and can import those modules.",
        )
