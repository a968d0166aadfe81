"""JAX needs no set-up under pyrun:  pyrun -np 4 examples/jax_allreduce.py"""

import jax
from jax.experimental import multihost_utils

jax.distributed.initialize()
total = multihost_utils.process_allgather(jax.process_index() + 1).sum()
if jax.process_index() == 0:
    print(f"{jax.process_count()} ranks add up to {total}")
jax.distributed.shutdown()
