"""Starting all daemons with one srun, inside a Slurm allocation."""

import shutil
from collections.abc import Mapping

from pyrun.orted.launchers import Command, LaunchRequest
from pyrun.protocol.hostlist import expand, fold

# A step with CPUs per task would get only that many on each node, for all its ranks together. The
# rest would give the daemons' step a shape, or its output a label, meant for the user's own steps.
_HIDDEN = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_LABELIO"),
    *("SLURM_NTASKS_PER_", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_CPU_BIND"),
    *("SLURM_STDOUTMODE", "SLURM_STDERRMODE", "SLURM_WAIT", "SLURM_EXACT"),
)


class Slurm:
    """One srun for all the nodes of a Slurm allocation."""

    all_at_once = True

    def bid(self, request: LaunchRequest) -> int | str:
        if "SLURM_JOB_ID" not in request.environ:
            return "SLURM_JOB_ID is not set"
        if not shutil.which("srun"):
            return "srun was not found"
        granted = {name for names in _components(request.environ) for name in names}
        if outside := [host.name for host in request.hosts if host.name not in granted]:
            return f"the allocation does not have {fold(outside)}"
        return 20

    def commands(self, request: LaunchRequest, daemon: list[str]) -> list[Command]:
        env = {k: v for k, v in request.environ.items() if not k.startswith(_HIDDEN)}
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
        components, commands = _components(request.environ), []
        for number, granted in enumerate(components):
            if names := [host.name for host in request.hosts if host.name in granted]:
                where = [f"--nodes={len(names)}", f"--ntasks={len(names)}", "-w", fold(names)]
                group = [f"--het-group={number}"] if len(components) > 1 else []
                argv = ["srun", *group, *shared, *where, *daemon]
                commands.append(Command(argv, names, env, "SLURMD_NODENAME"))
        return commands


def _components(environ: Mapping[str, str]) -> list[set[str]]:
    """The nodes of each part of a heterogeneous job, or of the one part of any other."""
    lists: list[str] = []
    while text := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
        lists.append(text)
    plain = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    return [set(expand(text)) for text in lists or [plain]]
