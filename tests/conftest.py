"""The fixtures that all tests may use. docs/development.md has the guide."""

import json
import signal
import uuid
from contextlib import ExitStack, contextmanager

import hypothesis
import pytest

from support import processes, standby, tracebacks
from support.cluster import Cluster, obstacle
from support.mpi import Mpi
from support.needs import need
from support.runner import Runner

# Seeded, so that a run that fails can be repeated.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by CI")
    config.addinivalue_line("markers", tracebacks.MARKER)
    config.pluginmanager.register(tracebacks)
    # nohup and `&` leave these ignored. Commands would inherit that, but not a handler.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # Before -m chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if "make_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@contextmanager
def _runner(cwd, tmp_path_factory):
    runner = Runner(cwd, tmp_path_factory.mktemp("tmpdir"))
    try:
        yield runner
    finally:
        runner.close()


@pytest.fixture
def pyrun(request, tmp_path, tmp_path_factory):
    """A Runner in tmp_path. The test fails if a process outlives it. See also support/ways.py."""
    with _runner(tmp_path, tmp_path_factory) as runner:
        runner.way = getattr(request, "param", "plain")
        if runner.way == "standby":
            with standby.standing_by(runner) as later:
                later.may_stay = standby.is_kept
                later.ok("-np", 1, "true")
                yield later
            return
        if runner.way == "universe":
            runner.flags = ["--universe", request.getfixturevalue("shared_universe")]
        else:
            runner.flags = {
                "plain": [],
                "nodes": ["--launcher", "local", "-H", "a,b"],
                "preload": ["--preload", "colorsys"],
            }[runner.way]
        yield runner


@pytest.fixture(scope="session")
def shared_universe(tmp_path_factory):
    """The name of a resident universe on this machine, for tests that do it no harm."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    with _runner(tmp_path_factory.mktemp("universe"), tmp_path_factory) as runner:
        log = json.loads(runner.pyorted("start", name, "--json").expect(0).stdout)["log"]
        tracebacks.follow(log)
        yield name
        runner.pyorted("stop", name).expect(0)
        tracebacks.unfollow(log)


@pytest.fixture(scope="session")
def mpich():
    return Mpi("mpich")


@pytest.fixture(scope="session")
def openmpi():
    return Mpi("openmpi")


@pytest.fixture(params=["mpich", "openmpi"])
def mpi(request):
    """Each MPI library in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def _clusters():
    """Clusters by size and kind. Each worker has its own, so a fault meets no other test."""
    made = {}
    with ExitStack() as stack:

        def get(size, slurm):
            need(not obstacle(slurm), obstacle(slurm))
            if (size, slurm) not in made:
                made[size, slurm] = stack.enter_context(Cluster(size, slurm))
            return made[size, slurm]

        yield get


@pytest.fixture
def make_cluster(_clusters, pyrun):
    """`make_cluster(size, slurm=False)` gives a Cluster whose `.pyrun` is a Runner on its head.

    The test fails if anything is left on a host. Its faults are undone for the next one.
    """

    def hand_back(cluster):
        try:
            pyrun.close()
            cluster.until_empty()
        finally:
            processes.kill(pid for _, pid, _ in cluster.processes())
            cluster.restore()

    with ExitStack() as stack:

        def make(size, slurm=False):
            cluster = _clusters(size, slurm)
            cluster.pyrun = pyrun.under(cluster.enter("head"))
            stack.callback(hand_back, cluster)
            return cluster

        yield make


@pytest.fixture
def cluster(make_cluster):
    """node01 to node04, over ssh: `cluster.pyrun.ok("-H", cluster.hosts(3), "true")`."""
    return make_cluster(4)


@pytest.fixture
def slurm(make_cluster):
    """node01 to node04, of 4 CPUs, with Slurm: `slurm.pyrun.under("salloc", "-N3").ok("true")`."""
    return make_cluster(4, slurm=True)
