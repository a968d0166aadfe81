"""The hosts that a scheduler granted, as components that are asked with the environment.

Every launch asks them all, so this module holds only their bids.
"""

from collections.abc import Mapping

from pyrun.mappers.components import Framework
from pyrun.protocol.placement import Host

Environ = Mapping[str, str]


class AllocationSource:
    title = "the allocation"  # What messages call it.

    def bid(self, environ: Environ, /) -> int | str:
        """A priority (the built-in sources bid from 10 to 40), or why it cannot serve."""
        raise NotImplementedError

    def read(self, environ: Environ) -> list[Host]:
        """The hosts in order, with their slots. Those of a repeated host add up."""
        raise NotImplementedError

    def cpus(self, environ: Environ, slots: Mapping[str, int], /) -> Mapping[str, int]:
        """How many CPUs each host was granted. One that is left out has an unknown number."""
        return slots


class Slurm(AllocationSource):
    """Slurm: salloc, sbatch, a job step, or a heterogeneous job."""

    title = "the Slurm allocation"

    def bid(self, environ: Environ, /) -> int | str:
        signs = ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_STEP_NODELIST", "SLURM_HET_SIZE")
        # Above the others, because Slurm's wrappers imitate their variables.
        return 40 if any(map(environ.get, signs)) else "SLURM_JOB_NODELIST is not set"

    def read(self, environ: Environ) -> list[Host]:
        from pyrun.mappers.schedulers import slurm_hosts

        return slurm_hosts(environ)

    def cpus(self, environ: Environ, slots: Mapping[str, int], /) -> Mapping[str, int]:
        from pyrun.mappers.schedulers import slurm_cpus

        return slurm_cpus(environ, slots)


class Pbs(AllocationSource):
    """PBS and Torque."""

    title = "the PBS allocation"

    def bid(self, environ: Environ, /) -> int | str:
        return 30 if environ.get("PBS_NODEFILE") else "PBS_NODEFILE is not set"

    def read(self, environ: Environ) -> list[Host]:
        from pyrun.mappers.schedulers import hosts_a_line_each

        return hosts_a_line_each(environ, "PBS_NODEFILE")

    def cpus(self, environ: Environ, slots: Mapping[str, int], /) -> Mapping[str, int]:
        return {}  # The file has a line for each of mpiprocs, whatever ncpus is.


class Lsf(AllocationSource):
    """IBM Spectrum LSF."""

    title = "the LSF allocation"

    def bid(self, environ: Environ, /) -> int | str:
        signs = ("LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE", "LSB_HOSTS")
        return 20 if any(map(environ.get, signs)) else "LSB_MCPU_HOSTS is not set"

    def read(self, environ: Environ) -> list[Host]:
        from pyrun.mappers.schedulers import lsf_hosts

        return lsf_hosts(environ)


class GridEngine(AllocationSource):
    """Grid Engine's parallel environments."""

    title = "the Grid Engine allocation"

    def bid(self, environ: Environ, /) -> int | str:
        return 10 if environ.get("PE_HOSTFILE") else "PE_HOSTFILE is not set"

    def read(self, environ: Environ) -> list[Host]:
        from pyrun.mappers.schedulers import grid_engine_hosts

        return grid_engine_hosts(environ)


ALLOCATIONS: Framework[AllocationSource] = Framework(
    "allocation source",
    "pyrun.allocations",
    "--allocation",
    {
        "slurm": f"{__name__}:Slurm",
        "pbs": f"{__name__}:Pbs",
        "lsf": f"{__name__}:Lsf",
        "gridengine": f"{__name__}:GridEngine",
    },
)
