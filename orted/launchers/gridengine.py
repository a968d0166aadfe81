"""Starting daemons as tasks of a Grid Engine job, which then accounts for them and ends them."""

import os
import shutil
from collections.abc import Mapping

from pyrun.mappers.schedulers import grid_engine_hosts
from pyrun.orted.launchers import Command, LaunchRequest
from pyrun.orted.launchers.ssh import Ssh
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import fold

# The parallel environment lacks control_slaves, or the job's slots there all have a task.
_REFUSED = "didn't accept task"
# A task reads no login script, and a Python that comes from a module needs these to start.
_FOR_PYTHON = "PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE"


class GridEngine:
    """`qrsh -inherit` for each host of a Grid Engine job; ssh where that is refused."""

    all_at_once = True

    def bid(self, request: LaunchRequest) -> int | str:
        environ = request.environ
        for name in "SGE_ROOT", "JOB_ID", "PE_HOSTFILE":
            if not environ.get(name):
                return f"{name} is not set"
        if not _qrsh(environ):
            return "qrsh was not found"
        try:
            granted = {host.name for host in grid_engine_hosts(environ)}
        except PyrunError:
            return "the file in PE_HOSTFILE cannot be read"
        if outside := [host.name for host in request.hosts if host.name not in granted]:
            return f"the job does not have {fold(outside)}"
        if any(host.user or host.port for host in request.hosts):
            return "a user or a port is for ssh"
        return 15

    def commands(self, request: LaunchRequest, daemon: list[str]) -> list[Command]:
        # Without -V, which would make this host's variables, and its GPUs, pass for the other's.
        qrsh = [_qrsh(request.environ) or "qrsh", "-inherit", "-noshell"]
        qrsh += [word for name in _FOR_PYTHON if request.environ.get(name) for word in ("-v", name)]
        return [
            Command([*qrsh, *ssh.hosts, *daemon], ssh.hosts, fallback=(_REFUSED, ssh))
            for ssh in Ssh().commands(request, daemon)
        ]


def _qrsh(environ: Mapping[str, str]) -> str | None:
    """A job's PATH often lacks it."""
    installed = os.path.join(environ["SGE_ROOT"], "bin", environ.get("ARC", ""))
    return shutil.which("qrsh", path=f"{installed}:{environ.get('PATH', os.defpath)}")
