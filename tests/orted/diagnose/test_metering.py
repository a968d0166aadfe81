"""The sampling of ranks on a node, where a whole job cannot show it."""

import itertools
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from pyrun.orted.diagnose.metering import meter
from pyrun.orted.diagnose.metering.profiler import parse
from support.waiting import until


@pytest.fixture
def start():
    started = []

    def rank(*argv):
        started.append(subprocess.Popen(argv))
        return SimpleNamespace(rank=len(started) - 1, pid=started[-1].pid, exit=None, connected=0)

    yield rank
    for process in started:
        process.kill()
        process.wait()


def test_a_quota_counts_as_the_number_of_cpus(start, monkeypatch):
    monkeypatch.setattr(meter, "cpu_quota", lambda: 1)
    ranks = [start(sys.executable, "-c", "while True: pass") for _ in range(2)]
    job = meter.JobMeter(2, time.time)

    def crowdings():
        time.sleep(0.2)
        job.visit(ranks, sample=True)
        return job.figures().crowdings

    (crowding,) = until(crowdings, "a crowding")
    assert (crowding.ranks, crowding.threads, crowding.cpus) == ([0, 1], 2, 1)


def test_a_long_job_keeps_few_points_and_they_span_it(start):
    job, ranks = meter.JobMeter(1, itertools.count().__next__), [start("sleep", "600")]
    for _ in range(700):
        job.visit(ranks, sample=True)
    times = [point.time for point in job.figures().points]
    assert 64 <= len(times) <= 129 and (times[0], times[-1]) == (0, 700)
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 20


def test_py_spys_stacks_are_read_among_its_other_words():
    raw = (
        "py-spy> Sampling process 50 times a second. Press Control-C to exit.\n\n"
        "<module> (/a;b (1)/x.py:3);f (<frozen os>) 7\n"
        " 2\n"
        "py-spy> Wrote raw flamegraph data to '/dev/stdout'. Samples: 9 Errors: 0\n"
    )
    assert parse(raw) == {(("<module>", "/a;b (1)/x.py", 3), ("f", "<frozen os>", 0)): 7}
