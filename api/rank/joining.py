"""`pyrun.init()`: finds out what started this process, and connects it to its node daemon."""

import _socket
import _thread
import os
from collections.abc import Mapping

from pyrun.protocol import local
from pyrun.protocol.admission import Password
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import AccessError, DisconnectedError, UsageError
from pyrun.rank.link import BlockingRpc
from pyrun.rank.me import Rank

DAEMON = "the node daemon"

# The variables in which other launchers tell a rank the size of its job.
_OTHER_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "mpiexec or srun",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "PALS_LOCAL_SIZE": "PALS",
    "FLUX_JOB_SIZE": "Flux",
    "SLURM_STEP_NUM_TASKS": "srun",
    "WORLD_SIZE": "torchrun",
}
# The numbers that a rank is given, as they are in a world of one. See alone.py.
_ALONE = {"PYRUN_RANK": "0", "PYRUN_SIZE": "1", "PYRUN_LOCAL_RANK": "0", "PYRUN_LOCAL_SIZE": "1"}
_ALONE |= {"PYRUN_JOB": "1", "PYRUN_APPNUM": "0"}
# Under pyrun the others may be left over from a launcher outside it; these it always clears.
_CLEARED_BY_PYRUN = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

_me: Rank | None = None
_joining = _thread.RLock()  # A signal handler may call init() too.


def init() -> Rank:
    """This process's handle on its job; every call returns the same one.

    A process that no launcher started is a world of one.
    """
    global _me
    with _joining:
        if _me is None:
            environ = identity()
            rpc = BlockingRpc(lambda: _channel(environ), *caller(environ))
            if not is_alone(environ):
                rpc.connect()
            _me = Rank(rpc, environ)
        return _me


def identity() -> dict[str, str]:
    """The variables that say who this rank is."""
    environ = dict(os.environ)
    if is_alone(environ):
        _refuse_other_launchers(environ, tuple(_OTHER_LAUNCHERS), "1")
        if environ.get("PYRUN_SIZE", "1") != "1":
            raise _missing(local.RANK_SOCKET_VARIABLE)
        return _ALONE | {"PYRUN_NODE": os.uname().nodename}
    for name in _ALONE:
        if not environ.get(name, "").isdecimal():
            raise _missing(name)
    if "PYRUN_NODE" not in environ:
        raise _missing("PYRUN_NODE")
    _refuse_other_launchers(environ, _CLEARED_BY_PYRUN, environ["PYRUN_SIZE"])
    return environ


def is_alone(environ: Mapping[str, str]) -> bool:
    return local.RANK_SOCKET_VARIABLE not in environ


def caller(environ: Mapping[str, str]) -> tuple[int, int]:
    return int(environ["PYRUN_JOB"]), int(environ["PYRUN_RANK"])


def connect(environ: Mapping[str, str]) -> tuple[_socket.socket, Password]:
    """A connection to the daemon, and the first thing to send on it."""
    if is_alone(environ):
        from pyrun.rank.alone import rank_access

        access = local.RankAccess(rank_access())
    else:
        access = local.RankAccess(environ[local.RANK_SOCKET_VARIABLE])
    try:
        connection = local.connect("node", access.node)
    except AccessError:
        raise AccessError(
            f"Rank {environ['PYRUN_RANK']} runs as another user than its node daemon.",
            "Run the container as yourself: podman --userns=keep-id, or docker --user $(id -u).",
        ) from None
    if connection is None:
        raise DisconnectedError(
            f"Rank {environ['PYRUN_RANK']} cannot reach its node daemon: the job is over, or this "
            "process runs in another network namespace.",
            "Give a container the host's network; outside a job, unset the PYRUN_ variables.",
        )
    return connection, Password(access.password)


def _channel(environ: Mapping[str, str]) -> Channel:
    connection, password = connect(environ)
    channel = Channel(connection, DAEMON)
    channel.send(password)
    return channel


def _refuse_other_launchers(environ: Mapping[str, str], names: tuple[str, ...], size: str) -> None:
    for name in names:
        if environ.get(name, size) != size:
            raise UsageError(
                f"This process seems to have been started by {_OTHER_LAUNCHERS[name]} "
                f"({name} is {environ[name]:.20}), whose ranks pyrun.init() cannot connect.",
                "Start the program with pyrun, which takes the same flags as mpirun.",
            )


def _missing(name: str) -> UsageError:
    return UsageError(
        f"This process has some of the variables of a pyrun rank, but no valid {name}.",
        "Have whatever wraps the program pass on all the PYRUN_ variables unchanged.",
    )
