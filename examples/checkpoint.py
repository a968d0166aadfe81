"""Counts the primes below a million, and carries on from its checkpoint after a restart.

    pyrun --max-restarts 3 -H node01,node02,node03 -ppn 1 -np 2 examples/checkpoint.py state.json

Kill a rank, or crash its host, while it runs: the answer is still 78498. The checkpoint must be on
a file system that the hosts share. It does not depend on the number of ranks, which may change.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

import pyrun

LIMIT, STEP = 1_000_000, 50_000


def is_prime(number):
    if number < 4:
        return number > 1
    return number % 2 == 1 and all(number % odd for odd in range(3, math.isqrt(number) + 1, 2))


def save(path, state):
    """A crash at any moment leaves the old checkpoint or the new one, never half of one."""
    draft = path.with_name(f"{path.name}.draft")
    with open(draft, "w") as file:
        json.dump(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


me = pyrun.init()
checkpoint = Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.json")

# Only rank 0 reads it: other hosts may still see an older copy.
saved = json.loads(checkpoint.read_text()) if me.rank == 0 and checkpoint.exists() else None
state = me.allgather(saved)[0] or {"below": 0, "primes": 0}
if me.rank == 0:
    attempt = os.environ["PYRUN_RESTART_COUNT"]
    print(f"Attempt {attempt} starts at {state['below']} with {me.size} ranks", flush=True)

for start in range(state["below"], LIMIT, STEP):
    low, high = (start + STEP * share // me.size for share in (me.rank, me.rank + 1))
    found = sum(map(is_prime, range(low, high)))
    time.sleep(0.1)  # Leaves you the time to break something.
    state = {"below": start + STEP, "primes": state["primes"] + sum(me.allgather(found))}
    if me.rank == 0:
        save(checkpoint, state)

if me.rank == 0:
    print(f"There are {state['primes']} primes below {LIMIT}")
    checkpoint.unlink()
