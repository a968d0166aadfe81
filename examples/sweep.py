"""Many small parallel jobs from one script: python examples/sweep.py

The daemons start once. Jobs that do not fit yet wait in the universe's queue.
"""

import pyrun


def estimate_pi(steps: int) -> float:
    """Runs in every rank: each adds up its share of the integral of 4 / (1 + x²)."""
    me = pyrun.init()
    points = ((step + 0.5) / steps for step in range(me.rank, steps, me.size))
    return sum(me.allgather(sum(4 / (1 + x * x) for x in points))) / steps


def main() -> None:
    sizes = [100, 1_000, 10_000]
    with pyrun.Universe() as universe:
        with universe.executor(np=2) as pool:
            for steps, by_rank in zip(sizes, pool.map(estimate_pi, sizes), strict=True):
                print(f"{steps:>6} steps: {by_rank[0]:.10f}")

        # Programs run the same way, and a failure is a result like any other.
        job = universe.submit(["sh", "-c", "exit $((PYRUN_RANK * 3))"], np=2, keep_going=True)
        for rank in job.result().ranks:
            print(f"rank {rank.rank} on {rank.host} exited with {rank.returncode}")


if __name__ == "__main__":
    main()
