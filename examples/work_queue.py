"""A work queue on the registry: count the primes below 200,000, in slices.

    pyrun -np 4 examples/work_queue.py

Every rank takes slices until none is left. Each result goes in together with a count of the
slices done, and a trigger on that count hands rank 0 all the results at once.
"""

from math import isqrt

import pyrun

LIMIT, SLICES = 200_000, 40


def count_primes(start: int, stop: int) -> int:
    return sum(all(n % d for d in range(2, isqrt(n) + 1)) for n in range(max(start, 2), stop))


me = pyrun.init()
registry, segment = me.registry, me.job_segment

if me.rank == 0:
    tasks, width = pyrun.Compound(), LIMIT // SLICES
    for start in range(0, LIMIT, width):
        tasks.put(segment, ["task", f"from {start}"], {"start": start, "stop": start + width})
    registry.execute(tasks)
    registry.add_trigger(segment, "finished", pyrun.Counter("progress", "done", at_least=SLICES))
me.barrier()

while taken := registry.take(segment, "task", limit=1):
    task = taken[0].values
    result = {"primes": count_primes(**task), "rank": me.rank}
    registry.execute(
        pyrun.Compound()
        .put(segment, ["result", f"from {task['start']}"], result)
        .increment(segment, "progress", "done")
    )

if me.rank == 0:
    firing = registry.wait_trigger(segment, "finished", attach=pyrun.Query("result"))
    total = sum(entry.values["primes"] for entry in firing.entries)
    print(f"{total} primes below {LIMIT}, in {len(firing.entries)} slices")
