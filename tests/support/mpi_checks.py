"""The C program of mpi_checks.c, and what it prints when all is well."""

import uuid
from pathlib import Path

CHECKS = Path(__file__).with_suffix(".c")

# Open MPI would spend a second of each start on looking for faster networks.
QUICK = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,tcp"}
# MPICH's default network module cannot open a port, under its own launcher either.
# Over `sockets`, the provider that it would choose, one exchange in a hundred stalls on busy cores.
OVER_LIBFABRIC = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
# Its own collectives can hang on a merged communicator that spans nodes, under any launcher.
DYNAMIC = QUICK | OVER_LIBFABRIC | {"MPIR_CVAR_DEVICE_COLLECTIVES": "none"}


def sum_of(size):
    return f"{size} ranks add up to {size * (size + 1) // 2}\n"


def eager_output(size):
    return f"{size * 8 * 130} messages arrived intact\n"


def meet(pyrun, program, env):
    """One job publishes a port, and another connects to it. Returns the first one's lines."""
    name = uuid.uuid4().hex
    server = pyrun.start("-np", 1, program, "serve", name, env=env)
    server.until_output("published")
    pyrun.ok("-np", 1, program, "visit", name, env=env)
    return server.finished().expect(0).lines
