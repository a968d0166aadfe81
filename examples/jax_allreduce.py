"""JAX on several processes:  pyrun -np 4 examples/jax_allreduce.py

JAX knows only some launchers by name, so it is told what pyrun tells every rank.
"""

import os

import jax
from jax.experimental import multihost_utils

jax.distributed.initialize(
    coordinator_address=f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}",
    num_processes=int(os.environ["WORLD_SIZE"]),
    process_id=int(os.environ["RANK"]),
    cluster_detection_method="deactivate",  # JAX 0.12 takes pyrun for Open MPI, and wants mpi4py.
)
total = multihost_utils.process_allgather(jax.process_index() + 1).sum()
if jax.process_index() == 0:
    print(f"{jax.process_count()} ranks add up to {total}")
jax.distributed.shutdown()
