"""Estimates pi."""

import random

from mpi4py import MPI
from report import report

world = MPI.COMM_WORLD
unseeded = [random.random()]
random.seed(world.rank)
hits = sum(random.random() ** 2 + random.random() ** 2 < 1 for _ in range(1000))
report([world.rank, 4 * world.allreduce(hits) / (1000 * world.size)], unseeded)
