"""The variables that a job's ranks get. Pure functions: every family comes from the one map.

    base = app_environment(launch, callers, app, node)             # once for each app
    own = rank_environment(launch, seat, local_rank, node, base)   # the rank gets base | own

A dialect adds what only it knows, such as its server's address. docs/mpi.md lists the variables.
"""

from collections.abc import Mapping, Sequence

from pyrun.mappers.gpu_lists import GPU_LISTS
from pyrun.mappers.slurm_step import in_step
from pyrun.orted.node import gpus
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import natural
from pyrun.protocol.job import App
from pyrun.protocol.jobmap import Seat
from pyrun.protocol.record import Record
from pyrun.protocol.topology import Gpu
from pyrun.protocol.tree import Launch

# What an outer launcher told its own rank, which started us. To ours it would be lies.
_OUTER_PREFIXES = (
    *("PMI_", "PMIX_", "MPI_LOCAL", "I_MPI_PMI"),
    *("OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE", "OMPI_PARENT_PORT", "OMPI_MCA_ess"),
    *("OMPI_MCA_orte_ess_", "OMPI_MCA_orte_hnp_uri", "OMPI_MCA_orte_local_daemon_uri"),
    *("OMPI_MCA_orte_app_num", "OMPI_MCA_orte_launch", "OMPI_MCA_orte_num_nodes"),
    *("OMPI_MCA_orte_top_session_dir", "OMPI_MCA_orte_jobfam_session_dir"),
    "TORCHELASTIC_",
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_TASK_PID"),
    *("SLURM_STEP_", "SLURM_STEPID"),
)
_SETTINGS_AMONG_OUTER = (
    "PMIX_MCA_",
    "PMIX_PREFIX",
    "PMIX_INSTALL_PREFIX",
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
)
# Anybody may use names as plain as these, so they go only if a launcher is known to have set them.
_OUTER_TORCH = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK"),
    *("GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT"),
)
_OPEN_MPI_4 = "OMPI_MCA_orte_hnp_uri"
_OUTER_JAX = ("JAX_COORDINATOR_ADDRESS", "JAX_LOCAL_DEVICE_IDS")

# A shell between srun and the daemon sets the first four, and gpus.py decides on the rest.
_NOT_FROM_STEP = (
    *("PWD", "OLDPWD", "SHLVL", "_"),
    *GPU_LISTS,
)
_UNBUFFERED = {"PYTHONUNBUFFERED": "1", "GFORTRAN_UNBUFFERED_PRECONNECTED": "y"}


class NodeContext(Record):
    """The node as one job finds it."""

    name: str
    cores: int
    environ: Mapping[str, str]  # The daemon's own.
    callers_host: bool = True
    shares_machine: bool = False  # It is a pretend node: all the job's ranks run on these cores.
    other_ranks: int = 0  # Those of other jobs that run here now.
    from_step: Mapping[str, str | None] = {}  # See `step_variables`.
    interface: str = ""  # Where the job's other hosts reach it, if its name does not tell them.
    quota: int = 0  # The CPUs' worth of time that its cgroup may use; 0 is no limit.
    core_of: Mapping[int, int] = {}  # By hardware thread.
    gpus: Sequence[Gpu] = ()  # Those that the map's indexes count, if the job has any.


def step_variables(given: Mapping[str, str], got: Mapping[str, str]) -> dict[str, str | None]:
    """What Slurm set for a daemon's step, or with None unset, and its ranks need too.

    That is whatever differs from the variables that srun was given: a network's credentials, for
    example, or what a TaskProlog prints.
    """
    return {
        name: got.get(name)
        for name in given.keys() | got.keys()
        if given.get(name) != got.get(name)
        and not name.startswith((*_OUTER_PREFIXES, "SLURM_", "SRUN_"))  # They describe the daemon.
        and name not in _NOT_FROM_STEP
    }


def app_environment(
    launch: Launch, callers: dict[str, str], app: App, node: NodeContext
) -> dict[str, str]:
    """All that the ranks of one app on this node have in common. `callers` are inherited."""
    env = _inherited(callers, app, node)
    for name, value in node.from_step.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    env = _UNBUFFERED | env | app.env
    omitted, job_map = launch.spec.no_env, launch.map
    size, local_size = str(job_map.size), job_map.count_on(node.name)
    neighbours = job_map.size if node.shares_machine else local_size

    env["PYRUN_JOB"] = str(launch.job)
    env["PYRUN_NODE"] = node.name
    env["PYRUN_SIZE"] = size
    env["PYRUN_LOCAL_SIZE"] = str(local_size)
    env["PYRUN_RESTART_COUNT"] = str(launch.attempt)
    if "ompi" not in omitted:
        env["OMPI_COMM_WORLD_SIZE"] = size
        env["OMPI_COMM_WORLD_LOCAL_SIZE"] = str(local_size)
        env["OMPI_UNIVERSE_SIZE"] = str(launch.universe_size)
    if "pmi" not in omitted:
        env |= _pmi(launch, local_size)
    if "pmix" not in omitted:
        env |= _pmix(launch)
        env.setdefault("MPIR_CVAR_PMI_VERSION", "1")  # Else MPICH 5 tries PMIx, and gives up.
    if neighbours + node.other_ranks > node.cores:
        # A rank that spins holds the core that its peer needs: a hundred times slower, or more.
        if "pmi" not in omitted:
            env.setdefault("I_MPI_THREAD_YIELD", "2")
        if "pmix" not in omitted:
            env.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    if "torch" not in omitted and launch.master_port:
        env |= _torch(launch, app, node, local_size)
        env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        if node.interface:
            env.setdefault("GLOO_SOCKET_IFNAME", node.interface)
    if _serves_jax(launch):
        # JAX reads Open MPI's rank variables if this one exists; without it, it wants mpi4py.
        # Open MPI 4 takes an empty value for none, and so looks for no mpirun there.
        env[_OPEN_MPI_4] = ""
        env.setdefault("JAX_COORDINATOR_ADDRESS", _jax_coordinator(launch, env))
    if "slurm" not in omitted and "SLURM_JOB_ID" in env:
        # The lists of nodes, and of their tasks, stay the allocation's: a nested pyrun reads them.
        env["SLURM_NODEID"] = str(job_map.index_of(node.name))
        env["SLURM_NTASKS"] = env["SLURM_NPROCS"] = size
        env["SLURM_NNODES"] = str(len(job_map.hosts))
        env["SLURM_NTASKS_PER_NODE"] = str(local_size)
    if "omp" not in omitted and (threads := _threads(launch, callers, node, neighbours)):
        env.setdefault("OMP_NUM_THREADS", str(threads))
    return env


def rank_environment(
    launch: Launch, seat: Seat, local_rank: int, node: NodeContext, base: Mapping[str, str]
) -> dict[str, str]:
    """What one rank gets on top of `base`, its app's environment."""
    rank, local, omitted = str(seat.rank), str(local_rank), launch.spec.no_env
    env = {"PYRUN_RANK": rank, "PYRUN_LOCAL_RANK": local, "PYRUN_APPNUM": str(seat.app)}
    if "ompi" not in omitted:
        env["OMPI_COMM_WORLD_RANK"] = rank
        env["OMPI_COMM_WORLD_LOCAL_RANK"] = env["OMPI_COMM_WORLD_NODE_RANK"] = local
    if "pmi" not in omitted:
        env["PMI_RANK"] = rank
        env["MPI_LOCALRANKID"] = local
    if "pmix" not in omitted:
        env["PMIX_RANK"] = rank
    if "torch" not in omitted and launch.master_port:
        env["RANK"] = env["ROLE_RANK"] = rank
        env["LOCAL_RANK"] = local
    if "slurm" not in omitted and "SLURM_JOB_ID" in base:
        env["SLURM_PROCID"] = rank
        env["SLURM_LOCALID"] = local
    if seat.cpus and "omp" not in omitted and "OMP_NUM_THREADS" not in base:
        masks = launch.map.layout_of(node.name).cpus
        if masks and (len(masks) > 1 or 0 < node.quota < len(seat.cpus)):
            cores = len({node.core_of.get(cpu, cpu) for cpu in seat.cpus})
            threads = cores // masks.count(masks[local_rank])
            threads = min(threads, node.quota // len(masks)) if node.quota else threads
            env["OMP_NUM_THREADS"] = str(max(threads, 1))
    if seat.gpus:
        env |= gpus.for_rank(seat.gpus, node.gpus, node.environ, base)
    if launch.spec.torchrun and launch.spec.torchrun.virtual_local_rank:
        env["LOCAL_RANK"] = "0"
        if not launch.spec.placement.gpus_per_rank:
            env |= gpus.for_local_rank(local_rank, {**base, **env})
    if _serves_jax(launch) and "JAX_LOCAL_DEVICE_IDS" not in base:
        env |= _jax_devices(launch, seat, local_rank, node)
    return env


def _serves_jax(launch: Launch) -> bool:
    return bool(launch.jax_port) and {"jax", "ompi"}.isdisjoint(launch.spec.no_env)


def _jax_coordinator(launch: Launch, env: Mapping[str, str]) -> str:
    host = launch.master_addr
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return f"{host}:{env.get('JAX_COORDINATOR_PORT') or launch.jax_port}"


def _jax_devices(launch: Launch, seat: Seat, local_rank: int, node: NodeContext) -> dict[str, str]:
    """Unless told, JAX takes the one GPU that has the number of its local rank."""
    if launch.spec.placement.gpus_per_rank:
        devices = range(len(seat.gpus))
    elif launch.spec.torchrun and launch.spec.torchrun.virtual_local_rank:
        devices = range(1)
    else:
        share = len(seat.gpus) // launch.map.count_on(node.name)
        devices = range(local_rank * share, (local_rank + 1) * share)
    return {"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, devices))} if devices else {}


def _threads(launch: Launch, callers: Mapping[str, str], node: NodeContext, ranks: int) -> int:
    """For each of the `ranks` that share the node's cores; 0 leaves it to their binding."""
    if launch.map.layout_of(node.name).cpus:
        return 0
    cores = min(node.cores, node.quota or node.cores)
    if launch.node_slots > ranks:  # The other slots are for other jobs of a resident universe.
        return max(cores // launch.node_slots, 1)
    if each := natural(callers.get("SLURM_CPUS_PER_TASK", "")):
        tasks, here = _slurm_tasks(callers, node.name), launch.map.count_on(node.name)
        if tasks:
            return max(
                min(each, each * tasks // here, node.quota // here if node.quota else each), 1
            )
    if launch.spec.torchrun and launch.spec.torchrun.one_thread and ranks > 1:
        return 1
    # A lone rank's library counts the cores itself, but knows of no quota.
    return max(cores // ranks, 1) if ranks > 1 or cores < node.cores else 0


def _slurm_tasks(callers: Mapping[str, str], node: str) -> int:
    """How many the caller's allocation has on this node, if it has the node."""
    from pyrun.mappers.allocations import Slurm

    slurm = Slurm()
    try:
        hosts = slurm.read(callers) if isinstance(slurm.bid(callers), int) else []
    except PyrunError:  # The job was told to ignore the allocation.
        return 0
    return sum(host.slots or 0 for host in hosts if host.name == node)


def _inherited(callers: dict[str, str], app: App, node: NodeContext) -> dict[str, str]:
    env = callers
    if not node.callers_host:
        from pyrun.orted.system.host_variables import on_another_host

        env = on_another_host(callers, node.environ, in_step(node.environ))
    env = {
        name: value
        for name, value in env.items()
        if not name.startswith(_OUTER_PREFIXES) or name.startswith(_SETTINGS_AMONG_OUTER)
    }
    if "TORCHELASTIC_RUN_ID" in callers:
        for name in _OUTER_TORCH:
            env.pop(name, None)
    if callers.get(_OPEN_MPI_4) == "":
        for name in _OUTER_JAX:
            env.pop(name, None)
    if "SLURM_STEP_NODELIST" in callers:
        _restore_slurm_job(env)
    env = gpus.for_node(env, callers, node.environ, node.callers_host)
    if app.inherit is not None:
        return {name: env[name] for name in app.inherit if name in env}
    return env


def _restore_slurm_job(env: dict[str, str]) -> None:
    """A step overwrites the job's counts with its own, which fit only the step's node list."""
    if "SLURM_JOB_CPUS_PER_NODE" in env:
        env["SLURM_TASKS_PER_NODE"] = env["SLURM_JOB_CPUS_PER_NODE"]
    env.pop("SLURM_NTASKS", None)
    env.pop("SLURM_NPROCS", None)


def _pmi(launch: Launch, local_size: int) -> dict[str, str]:
    env = {"PMI_SIZE": str(launch.map.size), "MPI_LOCALNRANKS": str(local_size)}
    if launch.preput:  # Only MPI_Comm_spawn leaves its children a port to connect to.
        env["PMI_SPAWNED"] = "1"
    return env


def _pmix(launch: Launch) -> dict[str, str]:
    return {
        "PMIX_NAMESPACE": launch.name,
        "PMIX_GDS_MODULE": "hash",
        # Open MPI 4's other detectors take a rank for a singleton unless orted or srun started it,
        "OMPI_MCA_schizo": "ompi",
        # and it would then bind itself.
        "OMPI_MCA_orte_bound_at_launch": "1",
    }


def _torch(launch: Launch, app: App, node: NodeContext, local_size: int) -> dict[str, str]:
    size, node_rank = str(launch.map.size), str(launch.map.index_of(node.name))
    torchrun = launch.spec.torchrun
    env = {
        "MASTER_ADDR": app.env.get("MASTER_ADDR", launch.master_addr),
        "MASTER_PORT": app.env.get("MASTER_PORT", str(launch.master_port)),
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": str(local_size),
        "NODE_RANK": node_rank,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": str(len(launch.map.hosts)),
        "ROLE_NAME": torchrun.role if torchrun else "default",
        "ROLE_WORLD_SIZE": size,
        # By this name Lightning knows that its workers are there already, even under Slurm.
        "TORCHELASTIC_RUN_ID": torchrun.run_id if torchrun else _run_id(launch),
        "TORCHELASTIC_RESTART_COUNT": str(launch.restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(launch.spec.max_restarts),
    }
    if torchrun:
        env["TORCHELASTIC_SIGNALS_TO_HANDLE"] = torchrun.signals
        env["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # Rank 0 serves the store.
    return env


def _run_id(launch: Launch) -> str:
    """The same in all attempts. Programs log it, so it has only a part of the universe's secret."""
    return f"{launch.name.rpartition('-')[0][:14]}-{launch.job}"
