"""Which variables are not the same for all that a warm process may fork."""

# pyrun sets these anew for each rank, attempt or job.
_PREFIXES = (
    *("PYRUN_", "PMI_", "PMIX_", "OMPI_COMM_", "OMPI_UNIVERSE_", "MASTER_", "TORCHELASTIC_"),
    *("OMPI_MCA_mpi_yield", "I_MPI_THREAD_YIELD", "MPI_LOCAL", "SLURM_NTASKS"),
)
_NAMES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NPROCS", "SLURM_NNODES"),
    "JAX_COORDINATOR_ADDRESS",
)


def is_the_launchers(name: str) -> bool:
    return name.startswith(_PREFIXES) or name in _NAMES


def is_read_late(name: str) -> bool:
    """Compiled code reads it as it starts a GPU or joins the job, which no shared import does."""
    return is_the_launchers(name) or name.endswith("_VISIBLE_DEVICES")
