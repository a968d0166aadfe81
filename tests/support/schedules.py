"""Random schedules for the simulated runtime, and what must hold in each.

`python -m support.schedules FIRST LAST`, in tests/, runs those seeds.
"""

import asyncio
import sys
import time

from pyrun.orted.head.events import JobChanged

from .simulation import CORES, Plan, simulate

_NEWS = 1.0  # Seconds within which any message crosses the tree.
_DRIVERS_METHODS = "_act", "_receive", "_change", "_tell", "_launch", "_join_queue"


def _plan(rng):
    restarts = rng.choice((0, 0, 1, 2))
    return Plan(
        ranks=rng.randint(1, CORES),
        seconds=rng.choice((0.01, 1, 4, 10)),
        chunks=rng.choice((0, 1, 1, 4)),
        bound=rng.random() < 0.3,
        gpus=rng.random() < 0.15,
        restarts=restarts,
        failing=rng.choice((0, 0, restarts, restarts, restarts + 1)),
        stubborn=rng.random() < 0.3,
        child=Plan(seconds=rng.choice((0.01, 3))) if rng.random() < 0.15 else None,
        bug_at=rng.randint(1, 3) if rng.random() < 0.05 else 0,
    )


class _Launches:
    """Checks each launch as the head makes it."""

    def __init__(self, world):
        self.leaving = {}  # Since when.
        self.calm = True  # No node has come to harm.
        self.silent = False  # A link has been cut, so the head may lack some news.
        self._world, self._restarts = world, {}
        world.head.events.subscribe(self._hear)

    def _hear(self, event):
        if not isinstance(event, JobChanged):
            return
        job, now, errors = event.job, time.time(), self._world.errors
        if job.state == "queued" and job.attempt and not job.parent:
            self._restarts[job.id] = now
        elif job.state == "starting":
            if now > self._restarts.pop(job.id, now) + _NEWS and self.calm:
                errors.append(f"Job {job.id} lost its slots when it restarted")
            for host in () if self.silent else job.map.hosts:
                if host in self._world.daemons and now > self.leaving.get(host, now) + _NEWS:
                    errors.append(f"Job {job.id} was sent to {host}, which is leaving")


async def schedule(world):
    rng, launches = world.rng, _Launches(world)
    clients = [world.connect() for _ in range(2)]
    kinds = ["submit"] * 3 + ["cancel", "stall", "resume", "inject", "join"]
    kinds += rng.choice(([], ["terminate"] * 2, ["crash"] * 2, ["terminate", "crash", "cut"]))
    kinds += ["hang up"] * (rng.random() < 0.2)
    for _ in range(rng.randint(5, 16)):
        await asyncio.sleep(rng.choice((0, 0.001, 0.03, 0.5, 2)))
        kind, one, name = rng.choice(kinds), rng.choice(clients), rng.choice("abcde")
        if kind == "submit":
            for _ in range(rng.randint(1, 5)):
                one.submit(_plan(rng))
        elif kind == "cancel" and one.jobs:
            one.cancel(rng.choice(one.jobs))
        elif kind == "inject" and one.jobs:
            world.inject(rng.choice(one.jobs), rng.choice(_DRIVERS_METHODS), rng.randint(1, 3))
        elif kind == "stall":
            one.stall()
        elif kind == "resume":
            one.resume()
        elif kind == "hang up":
            one.hang_up()
            clients[clients.index(one)] = world.connect()
        elif kind == "join" and name not in world.daemons:
            launches.leaving.pop(name, None)
            world.join(name)
        elif kind in ("terminate", "crash", "cut") and world.is_attached(name):
            launches.calm = False
            launches.silent |= kind == "cut"
            if kind == "terminate":
                launches.leaving[name] = time.time()
            getattr(world, kind)(name)

    for one in clients:
        one.resume()
    jobs = [job for one in clients for job in one.jobs]
    for job in jobs:
        await job.finished.wait()
    await asyncio.sleep(_NEWS)  # What a client sent before it hung up may still be under way.
    while world.head.drivers:
        await asyncio.sleep(1)
    await asyncio.sleep(_NEWS if launches.calm else 21)

    for job in jobs:
        assert len(job.results) == 1
        if job.status == 0:
            assert job.received == job.due and job.launches, f"Output was lost: {job}"
        plan = job.plan
        if not job.touched and not plan.bug_at:
            expected = 3 if plan.failing > plan.restarts else 0
            assert job.status == expected, f"No fault touched it: {job}"
    assert not world.leaks(), f"Still held: {world.leaks()}"


def check(seeds):
    for seed in seeds:
        try:
            simulate(schedule, seed)
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise


if __name__ == "__main__":
    check(range(*map(int, sys.argv[1:])))
    print("All schedules hold.")
