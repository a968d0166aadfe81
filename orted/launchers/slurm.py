"""Starting all daemons with one srun, inside a Slurm allocation."""

import shutil
from collections.abc import Mapping

from pyrun.orted.launchers import Command, LaunchRequest
from pyrun.orted.launchers.slurm_gpus import gres_by_node, steps
from pyrun.protocol.hostlist import expand, fold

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
        components, gres, commands = _components(request.environ), gres_by_node(request.environ), []
        for number, granted in enumerate(components):
            group = [f"--het-group={number}"] if len(components) > 1 else []
            ours = [host.name for host in request.hosts if host.name in granted]
            for names, gpus in steps(ours, granted, gres):
                where = [f"--nodes={len(names)}", f"--ntasks={len(names)}", "-w", fold(names)]
                argv = ["srun", *group, *shared, *gpus, *where, *daemon]
                commands.append(Command(argv, names, env, "SLURMD_NODENAME"))
        return commands


def _components(environ: Mapping[str, str]) -> list[set[str]]:
    """The nodes of each part of a heterogeneous job, or of the one part of any other."""
    lists: list[str] = []
    while text := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
        lists.append(text)
    plain = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    return [set(expand(text)) for text in lists or [plain]]
