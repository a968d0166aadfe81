"""Starting all daemons with one srun, inside a Slurm allocation."""

import shutil
import subprocess
from collections.abc import Mapping

from pyrun.orted.launchers import Command, LaunchRequest
from pyrun.orted.launchers.slurm_gpus import gres_by_node, steps
from pyrun.orted.system.this_host import is_this_host
from pyrun.protocol.hostlist import expand, fold, fold_for_slurm
from pyrun.protocol.placement import Host

# Prefixes of srun's input variables that the daemons' step must not take for its own.
_HIDDEN = (
    # What the job asked for, for each task or in all. A step that asks again, with one task a node
    # or on fewer nodes, gets too little or is refused.
    *("SLURM_CPUS_PER_", "SRUN_CPUS_PER_TASK", "SLURM_NTASKS_PER_", "SLURM_MEM_PER_"),
    *("SLURM_GPUS", "SLURM_GRES", "SLURM_STEP_GRES", "SLURM_TRES_"),
    *("SLURM_EXACT", "SLURM_EXCLUSIVE"),
    # The ranks would inherit the daemon's binding.
    *("SLURM_CPU_BIND", "SLURM_GPU_BIND", "SLURM_MEM_BIND"),
    # A shape, a program or an output meant for the user's own steps.
    *("SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_WAIT", "SLURM_BCAST", "SLURM_SEND_LIBS"),
    *("SLURM_STDOUTMODE", "SLURM_STDERRMODE", "SLURM_LABELIO"),
    *("SRUN_INPUT", "SRUN_OUTPUT", "SRUN_ERROR", "SLURM_EXTERNAL_LAUNCHER"),
)
_PATIENCE = 2.0  # Seconds for squeue. The head stands still meanwhile.


class Slurm:
    """One srun for all the nodes of a Slurm allocation."""

    all_at_once = True

    def bid(self, request: LaunchRequest) -> int | str:
        if "SLURM_JOB_ID" not in request.environ:
            return "SLURM_JOB_ID is not set"
        if not shutil.which("srun"):
            return "srun was not found"
        if outside := outside_allocation(request.hosts, request.environ):
            return f"the allocation does not have {fold(outside)}"
        return 20

    def commands(self, request: LaunchRequest, daemon: list[str]) -> list[Command]:
        env = {k: v for k, v in request.environ.items() if not k.startswith(_HIDDEN)}
        if not request.survive:  # Slurm drops --no-kill from an external launcher's step.
            env["SLURM_EXTERNAL_LAUNCHER"] = "1"  # From 23.11; an older srun rejects the flag.
        env["SLURM_CPU_BIND"] = "none"  # The ranks inherit the daemon's mask.
        shared = [
            "--overlap",  # Or the step would hold the CPUs, and a second launcher would wait.
            "--mpi=none",  # Or Slurm's own PMI would be there for the ranks to find.
            "--export=ALL",
            "--input=all",  # The key.
            "--chdir=/",
            "--ntasks-per-node=1",
            *(["--kill-on-bad-exit=0", "--no-kill"] if request.survive else ["--kill-on-bad-exit"]),
        ]
        components, gres, commands = _components(request.environ), gres_by_node(request.environ), []
        own_node = request.environ.get("SLURMD_NODENAME", "")
        own_aliases = _own_aliases(request.hosts, request.environ)
        asks = request.survive and len(components) == 1 and len(request.hosts) > 1
        failed = _taken_away(components[0], request.environ) if asks else set()
        for number, granted in enumerate(components):
            group = [f"--het-group={number}"] if len(components) > 1 else []
            ours = [host.name for host in request.hosts if host.name in granted]
            # Our own host may have been named otherwise than Slurm does, as localhost for one.
            aliases = [([alias], [own_node]) for alias in own_aliases if own_node in granted]
            # An srun that names one such node starts on none.
            apart = [(None, [n for n in ours if (n in failed) == side]) for side in (False, True)]
            for called, nodes in [*apart, *aliases]:
                for names, gpus in steps(nodes, granted, gres):
                    where = [f"--nodes={len(names)}", f"--ntasks={len(names)}"]
                    where += "-w", fold_for_slurm(names)
                    argv = ["srun", *group, *shared, *gpus, *where, *daemon]
                    variable = None if called else "SLURMD_NODENAME"
                    commands.append(Command(argv, called or names, env, variable))
        return commands


def squeue(job: str, fields: str, environ: Mapping[str, str]) -> str:
    """A line for the job, and for its siblings in an array; nothing if Slurm does not say."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={fields}"]
    env = {name: value for name, value in environ.items() if not name.startswith("SQUEUE_")}
    env["SLURM_TIME_FORMAT"] = "%s"
    try:
        listing = subprocess.run(command, env=env, capture_output=True, timeout=_PATIENCE).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return listing.decode(errors="replace")


def _taken_away(granted: set[str], environ: Mapping[str, str]) -> set[str]:
    """Under --no-kill, a node that fails leaves the allocation, but stays in its variables."""
    job = environ["SLURM_JOB_ID"]
    rows = map(str.split, squeue(job, "JobID:40,NodeList:0", environ).splitlines())
    now = [row[1] for row in rows if len(row) == 2 and row[0] == job]
    return granted.difference(expand(now[0])) if now else set()


def outside_allocation(hosts: list[Host], environ: Mapping[str, str]) -> list[str]:
    granted = set().union(*_components(environ))
    aliases = _own_aliases(hosts, environ)
    return [host.name for host in hosts if host.name not in granted and host.name not in aliases]


def _own_aliases(hosts: list[Host], environ: Mapping[str, str]) -> list[str]:
    granted = set().union(*_components(environ))
    if environ.get("SLURMD_NODENAME") not in granted:
        return []
    return [host.name for host in hosts if host.name not in granted and is_this_host(host)]


def _components(environ: Mapping[str, str]) -> list[set[str]]:
    """The nodes of each part of a heterogeneous job, or of the one part of any other."""
    lists: list[str] = []
    while text := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
        lists.append(text)
    plain = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    return [set(expand(text)) for text in lists or [plain]]
