"""Turning a launch into orders for a shepherd: the job's settings, then its ranks in batches."""

import os
import resource
import sys
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

from pyrun.orted import inside
from pyrun.orted.inside.orders import MAX_DESCRIPTORS, PMI_FD
from pyrun.orted.node.buffering import is_python, needs_terminal, open_stderr, unbuffered
from pyrun.orted.node.environment import NodeContext, app_environment, rank_environment
from pyrun.orted.node.output import OutputReader, Stream, open_terminal
from pyrun.orted.node.stdin import StdinWriter
from pyrun.orted.system.hooking import hook, tells_of_exceptions
from pyrun.orted.system.limits import DESCRIPTORS_PER_RANK, limits_for
from pyrun.orted.system.local_command import LocalCommand
from pyrun.orted.system.programs import CHECK_THE_PATH, Program, deciding_words, examine
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.errors import (
    NOT_EXECUTABLE,
    NOT_FOUND,
    UsageError,
)
from pyrun.protocol.job import STDIN_ALL, App, Torchrun, raw
from pyrun.protocol.jobmap import Seat
from pyrun.protocol.report import RankExit
from pyrun.protocol.tree import RETURNED, STDERR, STDOUT, Launch

if TYPE_CHECKING:
    from pyrun.orted.node.shipment import Shipment

MAX_TERMINALS = 256  # For ranks that can do without. A machine has 4,096 in all.


class StartError(Exception):
    """Its arguments are an exit status, a cause and a remedy."""


class LocalRank:
    def __init__(self, seat: Seat, local_rank: int) -> None:
        self.seat = seat
        self.rank = seat.rank
        self.local_rank = local_rank
        self.pid = 0  # Until the shepherd has told us, which may be after the rank's first words.
        self.started = 0.0
        self.exit: RankExit | None = None
        self.connected = False  # Dialects set this when its MPI library first reaches us.
        self.in_mpi = False  # Dialects set this between init and finalize.
        self.failed = False
        self.foretold = False  # It told of its failure itself, ahead of its exit.
        self.stdout: Stream | None = None
        self.stderr: Stream | None = None


class Dialect(Protocol):
    """Made for each job on each node. It must cost next to nothing unless a rank speaks it."""

    def attach(self, rank: LocalRank, variables: dict[str, str], /) -> int | None:
        """A rank is about to start: add to its variables.

        One dialect may return a descriptor, which it gives up: it becomes the rank's PMI_FD.
        """

    def rank_ended(self, rank: LocalRank, /) -> None:
        """Take in the rank's last words now: its exit is looked at next."""

    def close(self) -> None:
        """The job is over on every node, or the daemon has given it up."""


class Starter:
    def __init__(
        self, launch: Launch, command: LocalCommand, node: NodeContext, ranks: list[LocalRank]
    ) -> None:
        self.spec = launch.spec
        self.ranks = ranks
        self.apps = command.apps
        self.programs: dict[int, Program] = {}  # By app, for those that have ranks here.
        self.commands: dict[int, list[str]] = {}  # Likewise: the argv to start.
        self.hooked: set[int] = set()  # The apps whose ranks tell of an uncaught exception.
        self.scratch: tuple[str, dict[bytes, int]] | None = None
        self.buffering = False  # Whether a rank's stdout may wait in a buffer of stdio's.
        self.notes: list[str] = []  # For the user.
        self.gated = [r.rank for r in ranks if self.spec.debugs(r.rank) and not launch.parent]
        self._launch = launch
        self._command = command
        self._node = node
        self._environments: list[dict[str, str]] = []
        self._error_files: list[str] = []  # By local rank.
        self._cleanup: list[str] = []
        self._wrapped: dict[int, list[str]] = {}  # By rank, for those with an argv of their own.

    @property
    def may_preload(self) -> bool:
        """It does if asked, and may do so unasked where that makes restarts quick."""
        spec = self.spec
        if spec.backtrace or any(app.wraps for app in self.apps):
            return False
        if spec.preload:
            return spec.asks_to_preload
        return spec.may_restart and self._launch.parent is None and not spec.want_returned

    async def prepare(self, link_addresses: list[str], shipment: "Shipment | None") -> None:
        """All that touches the user's paths. A mount that hangs holds up this job alone."""
        command, spec = self._command, self.spec
        for app in self.apps:
            if app.make_cwd and not (shipment and shipment.holds(app.cwd)):
                await in_thread(_make_directory, app.cwd, spec.umask)
        if command.own_files:
            self._name_callers_files(command.own_files)
        if shipment:
            self.scratch, self.apps = await shipment.unpack(self.apps, command.env)
        if len(self._launch.map.hosts) > 1 and not self._node.shares_machine:
            from pyrun.orted.system.network import interface_for_peers

            self._node = self._node.replace(interface=await interface_for_peers(link_addresses))
        self._environments = [
            app_environment(self._launch, command.env, app, self._node) for app in self.apps
        ]
        for name in spec.in_files:
            for app, environment in zip(self.apps, self._environments, strict=True):
                if name not in app.env:
                    environment.pop(name, None)
        for index in sorted({rank.seat.app for rank in self.ranks}):
            app, environment = self.apps[index], self._environments[index]
            program = await _examine(app, environment, self.may_preload)
            if program.lacks_script:
                raise StartError(NOT_FOUND, f"Cannot run {app.argv[1]}: not found.", CHECK_THE_PATH)
            argv = hook(app, program, environment)
            if tells_of_exceptions(argv, environment):
                self.hooked.add(index)
            self.programs[index], self.commands[index] = program, unbuffered(argv, environment)
            if app.wraps or spec.backtrace:
                await self._wrap(index)
        if spec.torchrun:
            await self._prepare_as_torchrun(spec.torchrun)

    async def _wrap(self, app: int) -> None:
        from pyrun.orted.node.wrapping import NoWrapper, wrapped_commands

        ranks = [rank.rank for rank in self.ranks if rank.seat.app == app]
        own = self.apps[app], self.programs[app], self.commands[app], self._environments[app]
        try:
            self._wrapped |= await in_thread(
                wrapped_commands, self._launch, self._node.name, ranks, *own
            )
        except NoWrapper as error:
            raise StartError(NOT_FOUND, error.message, error.remedy) from None

    def _name_callers_files(self, names: dict[str, str]) -> None:
        if self._node.callers_host:
            self.apps = [app.replace(argv=[names.get(w, w) for w in app.argv]) for app in self.apps]
            return
        here = {rank.seat.app for rank in self.ranks}
        if words := sorted({word for app in here for word in self.apps[app].argv if word in names}):
            self.notes.append(
                f"The ranks could not open {', '.join(words)}: what a shell makes of <(...) or "
                f">(...) exists only on {self._command.host}. If they need it, use a file that "
                "all hosts share, or send one with --ship."
            )

    async def _prepare_as_torchrun(self, torchrun: Torchrun) -> None:
        from pyrun.orted.node.torchrun import error_files, numa_bindings

        # This refuses a rank that lacks its GPU, before any has started.
        variables = [self._environments[r.seat.app] | self.own_variables(r) for r in self.ranks]
        if "torch" not in self.spec.no_env:
            found = await in_thread(error_files, self._launch, self._node.name)
            self._error_files, self._cleanup = found
        if mode := torchrun.numa_binding:
            # The seats have CPUs only if the caller is confined to some.
            allowed = {cpu for rank in self.ranks for cpu in rank.seat.cpus or ()}
            allowed = allowed or os.sched_getaffinity(0)
            own_gpus = torchrun.virtual_local_rank or bool(self.spec.placement.gpus_per_rank)
            bindings = await in_thread(numa_bindings, mode, variables, own_gpus, allowed)
            for rank, cpus in zip(self.ranks, bindings, strict=True):
                rank.seat = rank.seat.replace(cpus=cpus)

    def settings(self) -> dict[str, Any]:
        """For the shepherd's Spawner."""
        spec, callers_host = self.spec, self._node.callers_host
        return {
            "apps": {
                index: (
                    list(map(raw, argv)),
                    raw(self.apps[index].cwd),
                    _raw_variables(self._environments[index]),
                )
                for index, argv in self.commands.items()
            },
            "local_rank_at": {index: self.apps[index].local_rank_at for index in self.commands},
            "wrapped": {rank: list(map(raw, argv)) for rank, argv in self._wrapped.items()},
            "gate": _gate() if self.gated else [],
            "gated": self.gated,
            "umask": spec.umask & 0o777,
            "limits": limits_for(spec, callers_host),
            "niceness": spec.niceness if callers_host else None,
            "mem_bind": spec.placement.mem_bind,
            "grace": spec.grace,
            "scratch": self.scratch,
            "cleanup": self._cleanup,
        }

    def batches(
        self, output: OutputReader, stdin: StdinWriter, dialects: list[Dialect]
    ) -> Iterator[tuple[tuple[Any, ...], list[int]]]:
        """Each "spawn" order with its descriptors, which are opened only as it is asked for."""
        ranks = self.ranks
        # The shepherd receives them under the job's own limit.
        soft, _ = self.spec.limits.get(resource.RLIMIT_NOFILE, (MAX_DESCRIPTORS, 0))
        size = max(min(soft - 16, MAX_DESCRIPTORS) // (DESCRIPTORS_PER_RANK + 1), 1)
        for start in range(0, len(ranks), size):
            descriptors: list[int] = []
            try:
                orders = [
                    self._order(rank, descriptors, output, stdin, dialects)
                    for rank in ranks[start : start + size]
                ]
            except BaseException:
                for descriptor in descriptors:
                    os.close(descriptor)
                raise
            yield ("spawn", orders, start + size >= len(ranks)), descriptors

    def own_variables(self, rank: LocalRank) -> dict[str, str]:
        base = self._environments[rank.seat.app]
        own = rank_environment(self._launch, rank.seat, rank.local_rank, self._node, base)
        if self._error_files:
            own["TORCHELASTIC_ERROR_FILE"] = self._error_files[rank.local_rank]
        return own

    def _order(
        self,
        rank: LocalRank,
        descriptors: list[int],
        output: OutputReader,
        stdin: StdinWriter,
        dialects: list[Dialect],
    ) -> tuple[Any, ...]:
        spec, seat = self.spec, rank.seat
        numbers = [STDOUT, STDERR]
        variables = self.own_variables(rank)
        ours, theirs = self._stdout(rank)
        descriptors.append(theirs)
        rank.stdout = output.add(seat.rank, STDOUT, ours)
        ours, theirs, terminal = open_stderr(spec, rank.local_rank < MAX_TERMINALS)
        descriptors.append(theirs)
        rank.stderr = output.add(seat.rank, STDERR, ours, terminal)
        if spec.want_returned:
            ours, theirs = os.pipe()
            descriptors.append(theirs)
            output.add(seat.rank, RETURNED, ours)
            numbers.append(RETURNED)
        elif spec.stdin in (seat.rank, STDIN_ALL):
            descriptors.append(stdin.open(seat.rank))
            numbers.append(0)
        for dialect in dialects:
            if (socket := dialect.attach(rank, variables)) is not None:
                descriptors.append(socket)
                numbers.append(PMI_FD)
        return seat.rank, seat.app, _raw_variables(variables), seat.cpus, numbers

    def _stdout(self, rank: LocalRank) -> tuple[int, int]:
        spec, app = self.spec, rank.seat.app
        watched = spec.terminal and spec.output_pty is None and rank.local_rank < MAX_TERMINALS
        # An image may hold Open MPI. A single rank is more likely a tool that writes data.
        unseen = self.programs[app].in_image and self._launch.map.size > 1
        unseen = unseen and spec.output_pty is None and not is_python(self.apps[app])
        if watched or unseen or needs_terminal(spec, self.programs[app]):
            try:
                return open_terminal(*spec.terminal or (0, 0))
            except OSError:
                pass  # The machine has none left. The rank's lines will merely come later.
        elif spec.output_pty is None and not is_python(self.apps[app]):
            self.buffering = True
        return os.pipe()


async def _examine(app: App, environment: dict[str, str], preload: bool) -> Program:
    """Jobs that start within one second share what was found of a compiled program.

    A script is looked at each time: it may just have been written.
    """
    paths = environment.get("PATH"), environment.get("LD_LIBRARY_PATH", "")
    recent, key = _found_in(int(time.monotonic())), (*deciding_words(app), app.cwd, paths)
    shareable = not app.python and not preload
    if shareable and key in recent:
        return recent[key]
    program = await in_thread(examine, app, *paths)
    if shareable and program.compiled:
        recent[key] = program
    return program


def _gate() -> list[bytes]:
    """The command that holds a rank until gdb has attached."""
    script = os.path.join(os.path.dirname(inside.__file__), "gate.py")
    return list(map(os.fsencode, (sys.executable, "-I", "-S", script, str(os.getpid()))))


def _make_directory(path: str, umask: int) -> None:
    try:
        os.makedirs(raw(path), 0o777 & ~umask, exist_ok=True)
    except OSError as error:
        cause = f"Cannot make the directory {path}: {error.strerror}."
        raise StartError(NOT_EXECUTABLE, cause, "Give --wdir another place.") from None


@lru_cache(maxsize=1)
def _found_in(_second: int) -> dict[Any, Program]:
    return {}


def _raw_variables(variables: dict[str, str]) -> dict[bytes, bytes]:
    words = raw("\0".join([*variables, *variables.values()])).split(b"\0")  # One call for all.
    if variables and len(words) != 2 * len(variables):
        raise UsageError("A variable holds a NUL character, which no program can be given.")
    return dict(zip(words, words[len(variables) :], strict=False)) if variables else {}
