"""`pyorted links`: pyrun under the names of other launchers."""

import pytest

from support.programs import shell
from support.runner import BIN

NAMES = ["mpiexec", "mpirun", "torchrun"]


def targets(folder):
    return {path.name: path.readlink() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "line", [("mpirun", "-np", 2), ("mpiexec", "-n", 2), ("torchrun", "--nproc-per-node", 2)]
)
def test_the_printed_line_makes_each_name_run_pyrun(pyrun, tmp_path, line):
    (tmp_path / "show.py").write_text("import os; print(os.environ['PYRUN_RANK'])")
    export = pyrun.pyorted("links", "my tools/bin").expect(0).stdout.splitlines()[-1]
    result = pyrun.run(shell(f'{export}; "$@"'), line, "show.py")
    assert result.expect(0).lines == ["0", "1"]


def test_nothing_is_said_of_a_path_that_is_right(pyrun, tmp_path):
    env = {"PATH": f"{tmp_path}/bin:{pyrun.env['PATH']}"}
    assert "export" not in pyrun.pyorted("links", "bin", env=env).expect(0).stdout


def test_links_to_a_pyrun_that_has_moved_are_renewed(pyrun, tmp_path):
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "mpirun").symlink_to(tmp_path / "gone/pyrun")
    for _ in range(2):
        pyrun.pyorted("links", folder).expect(0)
        assert targets(folder) == dict.fromkeys(NAMES, BIN.resolve() / "pyrun")


def test_another_launcher_is_never_replaced(pyrun, tmp_path):
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "mpiexec").symlink_to("mpiexec.hydra")
    (folder / "torchrun").write_text("theirs")
    pyrun.pyorted("links", folder).expect(125, "its own mpiexec, torchrun", "new folder")
    assert sorted(path.name for path in folder.iterdir()) == ["mpiexec", "torchrun"]
    assert (folder / "torchrun").read_text() == "theirs"


def test_a_file_is_no_folder(pyrun, tmp_path):
    (tmp_path / "bin").touch()
    pyrun.pyorted("links", "bin").expect(125, "not a folder")


def test_a_relative_folder_in_a_removed_directory_is_refused(pyrun):
    line = "mkdir gone && cd gone && rmdir ../gone && pyorted links bin"
    pyrun.run(shell(line)).expect(125, "no longer exists")
