"""mpi4py's own tests give the same verdicts under pyrun as under each library's own launcher."""

import re
import subprocess
import tarfile

import pytest

from support.mpi_checks import QUICK
from support.programs import shell
from support.runner import DEVELOPERS_ENV

MPI4PY = "mpi4py==4.1.2"
# The library may print lines of its own between a test's name and its verdict.
VERDICT = re.compile(
    r"^(test\S+ \(\S+\)) \.\.\. (?:.*\n)*?(ok$|FAIL$|ERROR$|skipped|expected failure)", re.M
)
SETTINGS = QUICK | {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    # The tests spawn more ranks than a small machine has cores.
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": 1,
}


def unpack_tests(prefix):
    source = prefix / "source"
    if not (found := list(source.glob("*/test/main.py"))):
        pip = [prefix / "bin/pip", "download", "--quiet", "--no-deps", "--no-binary", "mpi4py"]
        subprocess.run([*pip, "--dest", source, MPI4PY], env=DEVELOPERS_ENV, check=True)
        with tarfile.open(next(source.glob("*.tar.gz"))) as archive:
            archive.extractall(source, filter="data")
        found = list(source.glob("*/test/main.py"))
    return found[0]


def verdicts(runner, launcher, prefix, folder):
    """For each rank, every test's verdict. A file each, since launchers may mix their lines."""
    folder.mkdir()
    suite = shell(
        'exec "$@" -v 2> "rank${PMI_RANK:-$PMIX_RANK}.log"',
        prefix / "bin/python",
        unpack_tests(prefix),
    )
    runner.run(launcher, "-n", 2, suite, env=SETTINGS, cwd=folder, timeout=3600)
    logs = [(folder / f"rank{rank}.log").read_text(errors="replace") for rank in range(2)]
    for log in logs:
        assert re.search(r"^Ran \d{4} tests", log, re.M), log[-3000:]
        print(folder.name, *log.splitlines()[-3:])
    return [dict(VERDICT.findall(log)) for log in logs]


@pytest.mark.parametrize("library", ["openmpi", "mpich"])
def test_the_same_verdicts(pyrun, environment, library, tmp_path):
    prefix = environment(library, library, MPI4PY, "numpy")
    ours = verdicts(pyrun, pyrun.argv(), prefix, tmp_path / "pyrun")
    assert len(ours[0]) > 2000
    assert ours == verdicts(pyrun, prefix / "bin/mpiexec", prefix, tmp_path / "native")
