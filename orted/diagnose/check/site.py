"""What a site may have set up to catch a job out on this node: quotas, GPU lists, logins."""

import os
from collections.abc import Iterator, Mapping

from pyrun.mappers import gpu_lists
from pyrun.mappers.machine import count_cpus, read_topology
from pyrun.mappers.quota import cpu_quota
from pyrun.protocol.check import Finding
from pyrun.protocol.hostlist import natural
from pyrun.protocol.job import JobSpec
from pyrun.protocol.phrases import counted

_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel"}
_FABRIC_PREFIXES = ("NCCL_", "RCCL_", "GLOO_", "UCX_", "FI_", "PSM2_", "PSM3_", "OMPI_MCA_")


def inspect_site(spec: JobSpec, ranks: int) -> list[Finding]:
    callers_host = spec.host == os.uname().nodename
    by_name = {name: value for app in spec.apps for name, value in app.env.items()}
    findings = [*_quota(spec.env | by_name, ranks), *_gpus(spec.env, by_name, callers_host)]
    if not callers_host and "SSH_CONNECTION" in os.environ:
        findings += _login(spec.env, by_name, ranks)
    return findings


def _quota(env: Mapping[str, str], ranks: int) -> Iterator[Finding]:
    quota, (_, cpus) = cpu_quota(), count_cpus()
    if not 0 < quota < cpus:
        return
    yield Finding("limits", "ok", f"a CPU quota of {quota}, of {cpus} CPUs")
    threads = natural(env.get("OMP_NUM_THREADS", "")) or 1
    if ranks * threads > quota:
        each = f" of {threads} threads" * (threads > 1)
        cause = f"The quota is too small for {counted(ranks, 'rank')}{each}, which would stall."
        remedy = "Start fewer ranks or threads, or raise the container's or the cgroup's CPU limit."
        yield Finding("limits", "warning", cause, remedy)


def _gpus(
    callers: Mapping[str, str], by_name: Mapping[str, str], callers_host: bool
) -> Iterator[Finding]:
    lists = gpu_lists.lists_on_node(callers, os.environ, callers_host)
    env = {k: v for k, v in callers.items() if k not in gpu_lists.GPU_LISTS} | lists | {**by_name}
    whole = read_topology(environ={})
    present = [gpu for gpu in whole.gpus if not gpu.integrated]
    seen = [gpu for gpu in gpu_lists.with_listed_gpus(whole, env).gpus if not gpu.integrated]
    listed = gpu_lists.gpu_lists(env)
    by = " and ".join(f"{name}={text}" for name, text in listed.items())
    if present:
        what = counted(len(present), f"{_VENDORS[present[0].vendor]} GPU")
        yield Finding("gpus", "ok", f"{what}, of which {by} leaves {len(seen)}" if by else what)
    for flaw in gpu_lists.flaws(env):
        yield Finding("gpus", "warning", flaw, "List each device once, all by number or by UUID.")
    entries = gpu_lists.listed_gpus(env, whole.gpus) or []
    if len(entries) > len(seen) or (entries and not whole.gpus):
        cause = f"{by} lists GPUs that are not found there."
        yield Finding("gpus", "warning", cause, "Compare it with nvidia-smi -L, or the like.")
    if len(seen) > 1 and any(gpu.alone for gpu in seen):
        cause = "This driver shows a process only one of the MIG instances."
        yield Finding("gpus", "warning", cause, "Give each rank its own with --gpus-per-rank 1.")
    if present and not listed and (left := gpu_lists.gpu_lists(callers)):
        name = next(iter(left))
        cause = f"{name} is taken for the scheduler's grant on the first node, and stays there."
        yield Finding("gpus", "warning", cause, f"If it is meant for all hosts, add -x {name}.")


def _login(callers: Mapping[str, str], by_name: Mapping[str, str], ranks: int) -> Iterator[Finding]:
    """For a daemon that came by ssh, and so has the variables of a login."""
    if gpu_lists.is_scheduled(callers) and not gpu_lists.is_scheduled(os.environ):
        cause = "It was reached by ssh, so the scheduler may neither count nor limit its ranks."
        remedy = "Under Grid Engine, use a parallel environment with control_slaves TRUE."
        yield Finding("hosts", "warning", cause, remedy if "PE_HOSTFILE" in callers else "")
    threads, (_, cpus) = natural(os.environ.get("OMP_NUM_THREADS", "")) or 0, count_cpus()
    if threads > 1 and ranks * threads > cpus and "OMP_NUM_THREADS" not in {**callers, **by_name}:
        cause = f"Its login sets OMP_NUM_THREADS={threads}, too many for {counted(ranks, 'rank')}."
        yield Finding("variables", "warning", cause, "Set it yourself, or take it out there.")
    own = sorted(n for n in os.environ if n.startswith(_FABRIC_PREFIXES) and n not in by_name)
    if kept := [name for name in own if name not in callers]:
        yield Finding("variables", "ok", f"its login adds {', '.join(kept)}")
    for name in own:
        if callers.get(name, os.environ[name]) != os.environ[name]:
            cause = f"Its login sets {name} otherwise than you do, and yours wins."
            yield Finding("variables", "warning", cause, "Unset yours to keep each host's own.")
