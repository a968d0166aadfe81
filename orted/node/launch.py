"""Turning a launch into orders for a shepherd: the job's settings, then its ranks in batches."""

import errno
import os
import resource
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pyrun.orted.inside.orders import MAX_DESCRIPTORS, PMI_FD
from pyrun.orted.node.buffering import is_python, needs_terminal, unbuffered
from pyrun.orted.node.environment import NodeContext, app_environment, rank_environment
from pyrun.orted.node.hooking import hook, unhooked
from pyrun.orted.node.output import open_terminal
from pyrun.orted.system.python_command import is_python_name
from pyrun.protocol.errors import (
    NOT_EXECUTABLE,
    NOT_FOUND,
    REFUSED,
    LimitError,
    PyrunError,
    UsageError,
)
from pyrun.protocol.job import STDIN_ALL, App, JobSpec
from pyrun.protocol.tree import RETURNED, STDERR, STDOUT

if TYPE_CHECKING:
    from pyrun.orted.node.local_job import LocalJob, LocalRank

MAX_TERMINALS = 256  # For ranks that can do without. A machine has 4,096 in all.
_PER_RANK = 3  # Descriptors that the daemon holds,
_SPARE = 48  # and those that it needs besides.
# The others are often set low on a login host, to keep work off it, and would starve a job.
_LIMITS_FOR_ALL_HOSTS = (resource.RLIMIT_CORE, resource.RLIMIT_STACK, resource.RLIMIT_NOFILE)
_CHECK_THE_PATH = "Check the path; --ship sends a file to hosts that lack it."


class MissingScript(PyrunError):
    """The interpreter would start, and each rank would say the same."""


class Starter:
    def __init__(self, local_job: "LocalJob", node: NodeContext) -> None:
        self._local_job = local_job
        self._node = node
        self._spec = spec = local_job.launch.spec
        self.scratch: tuple[str, dict[str, int]] | None = None
        check_descriptors(local_job.launch.map.count_on(node.name), node.other_ranks)
        self.apps = spec.apps
        if spec.ship:
            from pyrun.orted.node import ship

            self.scratch = ship.unpack(spec.ship, local_job.launch.name)
            self.apps = [ship.use_copies(app, spec.ship, self.scratch[0]) for app in spec.apps]
        self._environments = [app_environment(local_job.launch, app, node) for app in self.apps]
        hooked = map(unhooked if spec.preload else hook, self.apps, self._environments)
        self.commands = list(map(unbuffered, hooked, self._environments))
        self._need_terminal = [
            needs_terminal(spec, app, environment)
            for app, environment in zip(self.apps, self._environments, strict=True)
        ]
        self.buffering = False  # Whether a rank's stdout may wait in a buffer of stdio's.

    def check_scripts(self) -> None:
        """Any other interpreter may be a wrapper, which sees other files than we do."""
        for app in (
            self.apps[index] for index in {r.seat.app for r in self._local_job.ranks.values()}
        ):
            if app.python and is_python_name(app.argv[0]) and app.argv[1].endswith(".py"):
                path = raw(os.path.join(app.cwd, app.argv[1]))
                if not os.path.exists(path) and os.path.isdir(raw(app.cwd)):
                    raise MissingScript(f"Cannot run {app.argv[1]}: not found.", _CHECK_THE_PATH)

    def settings(self) -> dict[str, Any]:
        """For the shepherd's Spawner."""
        spec = self._spec
        return {
            "apps": [
                (list(map(raw, argv)), raw(app.cwd), _raw_variables(environment))
                for app, argv, environment in zip(
                    self.apps, self.commands, self._environments, strict=True
                )
            ],
            "umask": spec.umask & 0o777,
            "limits": limits_for(spec, self._node.callers_host),
            "mem_bind": spec.placement.mem_bind,
            "grace": spec.grace,
            "scratch": self.scratch,
        }

    def batches(self) -> Iterator[tuple[tuple[Any, ...], list[int]]]:
        """Each "spawn" order with its descriptors, which are opened only as it is asked for."""
        ranks = list(self._local_job.ranks.values())
        # The shepherd receives them under the job's own limit.
        soft, _ = self._spec.limits.get(resource.RLIMIT_NOFILE, (MAX_DESCRIPTORS, 0))
        size = max(min(soft - 16, MAX_DESCRIPTORS) // (_PER_RANK + 1), 1)
        for start in range(0, len(ranks), size):
            descriptors: list[int] = []
            try:
                orders = [self._order(rank, descriptors) for rank in ranks[start : start + size]]
            except BaseException:
                for descriptor in descriptors:
                    os.close(descriptor)
                raise
            yield ("spawn", orders, start + size >= len(ranks)), descriptors

    def own_variables(self, rank: "LocalRank") -> dict[str, str]:
        base = self._environments[rank.seat.app]
        return rank_environment(
            self._local_job.launch, rank.seat, rank.local_rank, self._node, base
        )

    def _order(self, rank: "LocalRank", descriptors: list[int]) -> tuple[Any, ...]:
        local_job, spec, seat = self._local_job, self._spec, rank.seat
        numbers = [STDOUT, STDERR]
        variables = self.own_variables(rank)
        ours, theirs = self._stdout(rank)
        descriptors.append(theirs)
        rank.stdout = local_job.output.add(seat.rank, STDOUT, ours)
        ours, theirs = os.pipe()
        descriptors.append(theirs)
        rank.stderr = local_job.output.add(seat.rank, STDERR, ours)
        if spec.want_returned:
            ours, theirs = os.pipe()
            descriptors.append(theirs)
            local_job.output.add(seat.rank, RETURNED, ours)
            numbers.append(RETURNED)
        elif spec.stdin in (seat.rank, STDIN_ALL):
            descriptors.append(local_job.stdin.open(seat.rank))
            numbers.append(0)
        for dialect in local_job.dialects:
            if (socket := dialect.attach(rank, variables)) is not None:
                descriptors.append(socket)
                numbers.append(PMI_FD)
        return seat.rank, seat.app, _raw_variables(variables), seat.cpus, numbers

    def _stdout(self, rank: "LocalRank") -> tuple[int, int]:
        spec, app = self._spec, rank.seat.app
        watched = spec.terminal and spec.output_pty is None and rank.local_rank < MAX_TERMINALS
        if watched or self._need_terminal[app]:
            try:
                return open_terminal(*spec.terminal or (0, 0))
            except OSError:
                pass  # The machine has none left. The rank's lines will merely come later.
        elif spec.output_pty is None and not is_python(self.apps[app]):
            self.buffering = True
        return os.pipe()


def limits_for(spec: JobSpec, callers_host: bool) -> dict[int, tuple[int, int | None]]:
    """The soft and hard limits that ranks take on. With None, the hard one stays the daemon's."""
    if callers_host:
        return dict(spec.limits)
    return {key: (spec.limits[key][0], None) for key in _LIMITS_FOR_ALL_HOSTS if key in spec.limits}


def could_start(ranks: int) -> bool:
    """If not, the Starter will refuse them, and there may be too many even to list."""
    return ranks * _PER_RANK <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def check_descriptors(ranks: int, other_ranks: int) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = (ranks + other_ranks) * _PER_RANK + min(2 * MAX_DESCRIPTORS, 4 * ranks) + _SPARE
    if needed > limit:
        raise LimitError(
            f"{ranks + other_ranks} ranks on one node need {needed} file descriptors, but the "
            f"hard limit is {limit}.",
            "Raise it (ulimit -Hn), or put fewer ranks on each node.",
        )


def explain_unstartable(app: App, what: str, number: int) -> tuple[int, str, str]:
    """The exit status, cause and remedy for a shepherd's "unstartable"."""
    program, reason = app.argv[0], os.strerror(number).lower()
    if what == "directory":
        remedy = "Create it there, or choose another with --wdir."
        return REFUSED, f"Cannot enter the directory {app.cwd}: {reason}.", remedy
    cause = f"Cannot run {program}: {reason}."
    if number == errno.ENOENT and "/" not in program:
        return NOT_FOUND, f"Cannot run {program}: not found.", "Check its name, and PATH."
    if number == errno.ENOENT and os.path.exists(os.path.join(app.cwd, program)):
        remedy = "Check its #! line, which must not end in a carriage return."
        return NOT_EXECUTABLE, f"Cannot run {program}: its interpreter was not found.", remedy
    if number in (errno.ENOENT, errno.ENOTDIR):
        return NOT_FOUND, cause, _CHECK_THE_PATH
    if number == errno.EACCES:
        return NOT_EXECUTABLE, cause, "It must be an executable file: see chmod +x."
    if number in (errno.EAGAIN, errno.ENOMEM):
        return REFUSED, cause, "Start fewer ranks, or raise the limit on processes (ulimit -u)."
    return NOT_EXECUTABLE, cause, ""


def raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _raw_variables(variables: dict[str, str]) -> dict[bytes, bytes]:
    words = raw("\0".join([*variables, *variables.values()])).split(b"\0")  # One call for all.
    if variables and len(words) != 2 * len(variables):
        raise UsageError("A variable holds a NUL character, which no program can be given.")
    return dict(zip(words, words[len(variables) :], strict=False)) if variables else {}
