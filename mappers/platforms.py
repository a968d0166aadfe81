"""Platforms that start one copy of the command on each node, and what they tell each copy.

They are components, which are asked with the environment.
"""

import os
from collections.abc import Mapping
from typing import Any

from pyrun.mappers.components import Framework
from pyrun.mappers.slurm_step import is_task
from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import excerpt, expand, natural
from pyrun.protocol.record import Record

Environ = Mapping[str, str]

_REMEDY = "Correct the variable, or ignore the platform with --platform none."
_SAGEMAKER_FILE = "/opt/ml/input/config/resourceconfig.json"


class Place(Record):
    """A copy's place among the others."""

    node_rank: int
    nodes: int | None = None
    head: str | None = None  # The host of node 0.
    port: int | None = None
    run_id: str = ""  # Tells the job from others of the same scheduler's job.
    complete: bool = False  # No further copy will be started.


class Platform:
    title = "the platform's variables"  # What messages call it.

    def bid(self, environ: Environ, /) -> int | str:
        """A priority (the built-in platforms bid from 10 to 50), or why it cannot serve."""
        raise NotImplementedError

    def read(self, environ: Environ) -> Place:
        raise NotImplementedError


class Srun(Platform):
    """A step of Slurm's srun, with one task on each node."""

    title = "srun's variables"

    def bid(self, environ: Environ, /) -> int | str:
        several = is_task(environ) and environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
        return 50 if several else "this is not a task of an srun with several"

    def read(self, environ: Environ) -> Place:
        job, step = (natural(environ.get(f"SLURM_{kind}_ID", "")) or 0 for kind in ("JOB", "STEP"))
        return Place(
            *(_number(environ, "SLURM_PROCID"), _number(environ, "SLURM_STEP_NUM_TASKS")),
            expand(environ["SLURM_STEP_NODELIST"])[0],
            20000 + (job * 101 + step) % 9000,  # Below the ports that the kernel gives out.
            f"step {step}",
            complete=True,
        )


class SkyPilot(Platform):
    """SkyPilot."""

    title = "SkyPilot's variables"

    def bid(self, environ: Environ, /) -> int | str:
        return 40 if environ.get("SKYPILOT_NODE_IPS") else "SKYPILOT_NODE_IPS is not set"

    def read(self, environ: Environ) -> Place:
        rank, nodes = (_number(environ, f"SKYPILOT_{name}") for name in ("NODE_RANK", "NUM_NODES"))
        return Place(rank, nodes, [*environ["SKYPILOT_NODE_IPS"].split(), None][0])


class SageMaker(Platform):
    """Amazon SageMaker's training jobs."""

    title = "SageMaker's settings"

    def bid(self, environ: Environ, /) -> int | str:
        found = environ.get("SM_HOSTS") or os.path.exists(_SAGEMAKER_FILE)
        return 40 if found else "SM_HOSTS is not set"

    def read(self, environ: Environ) -> Place:
        from pyrun.mappers.textfile import read_text

        source = "SM_HOSTS" if environ.get("SM_HOSTS") else _SAGEMAKER_FILE
        if source == _SAGEMAKER_FILE:
            found = _json(read_text(source, "configuration"))
        else:
            found = {
                "hosts": _json(environ[source]),
                "current_host": environ.get("SM_CURRENT_HOST"),
            }
        match found:
            case {"hosts": [str(head), *_] as hosts, "current_host": own} if own in hosts:
                return Place(hosts.index(own), len(hosts), head, 7777)
        raise UsageError(f"{source} does not list the hosts, with the current one.", _REMEDY)


class Vertex(Platform):
    """Google's Vertex AI."""

    title = "the settings in CLUSTER_SPEC"

    def bid(self, environ: Environ, /) -> int | str:
        return 40 if "workerpool0" in environ.get("CLUSTER_SPEC", "") else "CLUSTER_SPEC is not set"

    def read(self, environ: Environ) -> Place:
        match _json(environ["CLUSTER_SPEC"]):
            case {
                "cluster": {"workerpool0": [str(head), *_] as first} as pools,
                "task": {"type": str(pool), "index": int(index)},
            } if isinstance(workers := pools.get("workerpool1", []), list):
                if pool not in ("workerpool0", "workerpool1"):  # Parameter servers and evaluators.
                    return Place(0, 1)
                host, _, port = head.partition(":")
                rank = index + len(first) * (pool == "workerpool1")
                return Place(rank, len(first) + len(workers), host, natural(port))
        raise UsageError("CLUSTER_SPEC does not describe a cluster and a task.", _REMEDY)


class Volcano(Platform):
    """Volcano's plug-ins env and svc."""

    title = "Volcano's variables"

    def bid(self, environ: Environ, /) -> int | str:
        return 20 if self._tasks(environ) else "no VC_<TASK>_HOSTS is set"

    def read(self, environ: Environ) -> Place:
        tasks, own = self._tasks(environ), environ.get("HOSTNAME") or os.uname().nodename
        hosts = [host for name in tasks for host in environ[name].split(",")]
        names = [host.partition(".")[0] for host in hosts]
        if own.partition(".")[0] in names:
            return Place(names.index(own.partition(".")[0]), len(hosts), hosts[0])
        if len(tasks) > 1:
            raise UsageError(f"This host, {own}, is not in {' or '.join(tasks)}.", _REMEDY)
        return Place(_number(environ, "VC_TASK_INDEX"), len(hosts), hosts[0])

    def _tasks(self, environ: Environ) -> list[str]:
        names = (n for n in environ if n.startswith("VC_") and n.endswith("_HOSTS") and environ[n])
        return sorted(names, key=lambda name: (name != "VC_MASTER_HOSTS", name))


class PytorchVariables(Platform):
    """Azure ML, and Volcano's plug-in pytorch, where RANK and WORLD_SIZE count nodes."""

    title = "RANK, WORLD_SIZE and MASTER_ADDR"

    def bid(self, environ: Environ, /) -> int | str:
        rank = environ.get("NODE_RANK") or environ.get("RANK")
        if not (rank and environ.get("WORLD_SIZE") and (head := environ.get("MASTER_ADDR"))):
            return "RANK, WORLD_SIZE and MASTER_ADDR are not all set"
        # Job scripts and other launchers set the same names, and count processes.
        signs = (name.startswith(("KUBERNETES_SERVICE", "AZUREML_", "VC_")) for name in environ)
        one_each = environ.get("LOCAL_RANK", "0") == "0" and environ.get("RANK", rank) == rank
        if "SLURM_JOB_ID" in environ or "PET_NNODES" in environ or not one_each:
            return "WORLD_SIZE counts processes"
        if "LOCAL_RANK" in environ and "NODE_RANK" not in environ:
            return "WORLD_SIZE counts processes"
        return 30 if not is_loopback(head) or any(signs) else "MASTER_ADDR is this host's own"

    def read(self, environ: Environ) -> Place:
        rank = _number(environ, "NODE_RANK" if environ.get("NODE_RANK") else "RANK")
        port = _number(environ, "MASTER_PORT") if environ.get("MASTER_PORT") else None
        return Place(rank, _number(environ, "WORLD_SIZE"), environ["MASTER_ADDR"], port)


class IndexedJob(Platform):
    """Kubernetes' Indexed Job and JobSet, which give only the node's number."""

    def bid(self, environ: Environ, /) -> int | str:
        return 10 if environ.get("JOB_COMPLETION_INDEX") else "JOB_COMPLETION_INDEX is not set"

    def read(self, environ: Environ) -> Place:
        return Place(_number(environ, "JOB_COMPLETION_INDEX"))


def _number(environ: Environ, name: str) -> int:
    if (number := natural(environ.get(name, "").strip())) is None:
        raise UsageError(f"{name}={excerpt(environ.get(name, ''))} is not a number.", _REMEDY)
    return number


def _json(text: str) -> Any:
    import json

    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


PLATFORMS: Framework[Platform] = Framework(
    "platform",
    "pyrun.platforms",
    "--platform",
    {
        "srun": f"{__name__}:Srun",
        "skypilot": f"{__name__}:SkyPilot",
        "sagemaker": f"{__name__}:SageMaker",
        "vertex": f"{__name__}:Vertex",
        "pytorch": f"{__name__}:PytorchVariables",
        "volcano": f"{__name__}:Volcano",
        "indexed-job": f"{__name__}:IndexedJob",
    },
)
