"""A resident universe outlives its installed package, and another release can stop it."""

import json
import shutil
import signal
import site
import sys
import venv
from pathlib import Path

import pytest

from pyrun.protocol.version import RELEASE
from support.programs import EXAMPLES, ROOT, python, send_modes_output, shell
from support.universes import Universe, new_name, next_release, pretend, resident, until_told

FOLDERS = "api", "launcher", "mappers", "orted", "protocol"
PIP = "-m", "pip", "--quiet", "--disable-pip-version-check"

USES_THE_HEAD = """
import sys, pyrun
me = pyrun.init()
assert me.allgather(me.rank) == [0, 1]
me.registry.put("results", f"rank={me.rank}", {"done": True}, lifetime="universe")
me.publish(f"port{me.rank}", 1, lifetime="universe")
if me.rank == 0:
    me.spawn(["touch", "spawned"], np=1)
"""
SAVES_ITS_WORK = python("""
    def save(*_):
        say("saving")
        wait_for("go")
        sys.exit(say("saved"))
    signal.signal(signal.SIGTERM, save)
    report()
    wait()
""")


class Installation:
    """A virtual environment with its own pyrun, and the tests' other packages."""

    def __init__(self, runner, folder):
        self._runner, self._source, self.bin = runner, folder / "source", folder / "env/bin"
        venv.create(folder / "env", symlinks=True)
        [self.packages] = (folder / "env/lib").glob("*/site-packages")
        (self.packages / "others.pth").write_text(site.getsitepackages()[0])
        for name in FOLDERS:
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, self._source / name, ignore=ignored)
        for name in "pyproject.toml", "README.md", "LICENSE":
            shutil.copy(ROOT / name, self._source)

    def pip(self, *args):
        self._runner.run(self.bin / "python", PIP, args, timeout=180).expect(0)

    def install(self):
        shutil.rmtree(self._source / "build", ignore_errors=True)
        self.pip("install", "--no-deps", "--no-index", "--no-build-isolation", self._source)

    def spoil_source(self):
        """A release of which no file may be loaded."""
        for path in self._source.rglob("*.py"):
            path.write_text("raise RuntimeError('the next release was loaded')\n")
        (self._source / "protocol/version.py").write_text('RELEASE = "99.0"\n')


def use_every_service(universe, openmpi, tmp_path):
    pyrun = universe.pyrun.using("-H", "a,b", "-np", 2)
    # Each holds the shepherd that its daemon had, so all the jobs below need new ones.
    holder, _ = universe.running("-H", "a,b", "-ppn", 1, until_told("go"), ranks=2)
    (tmp_path / "fails.py").write_text("raise KeyError('mine')")
    (tmp_path / "services.py").write_text(USES_THE_HEAD)
    pyrun.ok("-ppn", 1, "services.py")
    assert (tmp_path / "spawned").exists()
    for command in ["fails.py"], [sys.executable, "fails.py"], ["--preload", "json", "fails.py"]:
        pyrun("--report", "report", command).expect(1, "KeyError: 'mine'")
        assert json.loads((tmp_path / "report").read_text())["failures"][0]["kind"] == "exception"
    mpi = pyrun.ok("-ppn", 1, openmpi.python, EXAMPLES / "send_modes.py")
    assert mpi.stdout == send_modes_output(2)
    pyrun.ok("-ppn", 1, "--bind-to", "core", "--ship", "fails.py", shell("cat"), input="text")
    pyrun.ok("--check", "true")
    assert len(universe.json("ps")["jobs"]) == 1
    assert universe.json("stack")["groups"][0]["ranks"]
    assert len(universe.json("names")["names"]) == 2
    assert len(universe.json("registry", "get", "results")["entries"]) == 2
    (tmp_path / "go").touch()
    holder.finished().expect(0)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_a_universe_outlives_its_package(pyrun, openmpi, tmp_path, tmp_path_factory, change):
    """Node a is started by the head, and node b is a service. The clients are the checkout's."""
    own = Installation(pyrun, tmp_path_factory.mktemp("installation"))
    own.install()
    universe = Universe(pyrun, new_name())
    pyorted, contact = own.bin / "pyorted", tmp_path / "contact"
    pyrun.run(pyorted, "start", universe.address, pretend("a:4"), "--contact-file", contact).expect(
        0
    )
    try:
        node = pyrun.spawn(pyorted, "serve", "--join", contact, "--node-name", "b", "--slots", 4)
        node.until_output("Joined", stream="stderr")
        if change == "replaced":
            own.spoil_source()
            own.install()
            assert "next release" in (own.packages / "pyrun/orted/early.py").read_text()
        else:
            own.pip("uninstall", "--yes", "pyrun-orte")
            assert not list(own.packages.glob("pyrun/**/*.py"))
        universe.until_states(a="up", b="up")
        use_every_service(universe, openmpi, tmp_path)
        node.send_signal(signal.SIGTERM)
        node.finished().expect(0)
    finally:
        universe.tool("stop").expect(0)
    pyrun.until_nothing_is_left()


def test_a_universe_starts_with_a_tmpdir_that_does_not_exist(pyrun):
    pyrun.env["TMPDIR"] += "/absent"
    with resident(pyrun) as universe:
        universe.pyrun.ok("-np", 1, "true")
        assert "Cannot" not in Path(universe.json("status")["log"]).read_text()


@pytest.mark.parametrize("by_file", [False, True], ids=["name", "contact file"])
@pytest.mark.slow
def test_the_next_release_stops_a_universe_and_its_jobs_get_their_grace(pyrun, tmp_path, by_file):
    with resident(pyrun, "--contact-file", "contact") as universe:
        job, _ = universe.running(SAVES_ITS_WORK)
        stop = next_release(pyrun, "pyorted", "stop", "./contact" if by_file else universe.address)
        job.until_output("saving")
        assert stop.running
        (tmp_path / "go").touch()
        assert "has stopped" in stop.finished().expect(0).stdout
        assert "saved" in job.finished().expect(143).stdout
        pyrun.until_nothing_is_left()


@pytest.mark.slow
def test_each_refusal_of_another_protocol_says_how_to_stop_the_universe(pyrun):
    with resident(pyrun, "--contact-file", "contact") as universe:
        name = universe.address
        facts = RELEASE, "99.0", f"`pyorted stop {name}`", f"`pyorted stop --force {name}`"
        for address in name, "./contact":
            next_release(pyrun, "pyorted", "ps", address).finished().expect(125, *facts)
            job = next_release(pyrun, "pyrun", "--universe", address, "true")
            job.finished().expect(125, *facts)
        next_release(pyrun, "pyorted", "status").finished().expect(0, *facts)
        next_release(pyrun, "pyorted", "stop", "--force", "./contact").finished().expect(
            125, facts[3]
        )
        next_release(pyrun, "pyorted", "stop", "--force", name).finished().expect(0)
