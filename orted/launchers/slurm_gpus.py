"""Which GPUs a Slurm job has on each node, so that the daemons' step can ask for just those.

Before Slurm 23.11, a step that asks for no GPUs repeats its job's request. If that was for each
task, the daemon gets one task's share for all its ranks; a total is spread anew, or refused.
"""

import re
import subprocess
from collections.abc import Collection, Mapping

from pyrun.protocol.hostlist import expand

_NOT_BY_NODE = re.compile(r"SLURM_(GPUS(_PER_TASK|_PER_SOCKET)?|NTASKS_PER_GPU)(_HET_GROUP_\d+)?")
_GRANT = re.compile(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S+)")
_PATIENCE = 20


def gres_by_node(environ: Mapping[str, str]) -> dict[str, str]:
    """Values for --gres. Empty if the job's request fits the step, or if Slurm does not say."""
    if not any(map(_NOT_BY_NODE.fullmatch, environ)):
        return {}
    job = environ["SLURM_JOB_ID"]
    command = ["scontrol", "--details", "--oneliner", "show", "job", job]
    try:
        listing = subprocess.run(command, capture_output=True, timeout=_PATIENCE).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return parse_grants(listing.decode(errors="replace"), job)


def parse_grants(listing: str, job: str) -> dict[str, str]:
    # One task of an array has the array's own number, and so lists its siblings too.
    ours = re.compile(rf"(^| Het)JobId={re.escape(job)} ")
    return {
        name: re.sub(r"\(.*?\)", "", gres)  # gpu:a100:2(IDX:0,3)
        for line in filter(ours.search, listing.splitlines())
        for nodes, gres in _GRANT.findall(line)
        for name in expand(nodes)
    }


def steps(
    names: list[str], granted: Collection[str], gres: Mapping[str, str]
) -> list[tuple[list[str], list[str]]]:
    """The nodes and srun's flags for each step that it takes to cover `names`."""
    kinds = {gres.get(name, "") for name in granted}
    if len(kinds) == 1 and names:
        return [(names, [f"--gres={kind}" for kind in kinds if kind])]
    # Slurm refuses a step more on each node than its job has on average, but not more in all.
    gpus = (",".join(re.findall(r"\bgpu:([^,]+)", gres.get(name, ""))) for name in names)
    return [
        ([name], [f"--gpus={count}" if count else "--gres=none"])
        for name, count in zip(names, gpus, strict=True)
    ]
