"""What a request takes from its caller."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from pyrun.client import shipping
from pyrun.client.request import build_app, build_job, working_directory
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.placement import Placement


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(**options):
    return build_job([build_app(["true"], {})], Placement(), {}, **options)


def write(path, content, mode=0o644):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(content)
    Path(path).chmod(mode)


def test_the_initial_environment_lacks_what_python_adds():
    code = "from pyrun.protocol.job import initial_environment as e; print(ascii(e()))"
    environ = {"LANG": "C", "a.b": "x=\udcff"}
    shown = subprocess.check_output([sys.executable, "-c", code], env=environ, text=True)
    assert shown.strip() == ascii(environ)


def test_the_callers_umask_limits_and_host_are_taken():
    before = os.umask(0o057)
    try:
        spec = job()
    finally:
        os.umask(before)
    assert (spec.umask, spec.host) == (0o057, os.uname().nodename)
    assert spec.limits[resource.RLIMIT_NOFILE] == resource.getrlimit(resource.RLIMIT_NOFILE)


def test_the_directory_keeps_the_shells_name_for_it_while_that_is_true(tmp_path):
    os.symlink(".", "link")
    assert working_directory({"PWD": f"{tmp_path}/link"}) == f"{tmp_path}/link"
    assert working_directory({"PWD": "/"}) == str(tmp_path)


def test_a_deleted_directory_is_explained(tmp_path):
    tmp_path.rmdir()
    with pytest.raises(UsageError, match="no longer exists"):
        job()


@pytest.mark.parametrize(
    ("content", "mode", "argv"),
    [
        (b"#!/opt/python\n", 0o755, ["./s.py"]),
        (b"#!/opt/python\n", 0o644, [sys.executable, "s.py"]),
        (b"#!/opt/python\r\n", 0o755, [sys.executable, "s.py"]),
        (b"print(1)\n", 0o755, [sys.executable, "s.py"]),
    ],
)
def test_a_script_chooses_its_interpreter_only_if_the_kernel_could(content, mode, argv):
    write("s.py", content, mode)
    assert build_app(["s.py"], {}).argv == argv


def test_a_script_on_the_search_path_is_an_ordinary_program(tmp_path):
    write("bin/tool.py", b"#!/opt/python\n", 0o755)
    assert build_app(["tool.py"], {"PATH": f"/absent:{tmp_path}/bin"}).argv == ["tool.py"]


@pytest.mark.parametrize("options", [{"argv": ["a\0"]}, {"argv": ["a"], "env": {"K": "\0"}}])
def test_what_no_program_can_be_given_is_refused(options):
    with pytest.raises(UsageError, match="NUL"):
        build_app(environ={}, **options)


def test_shipped_files_keep_their_name_mode_and_bytes():
    write("bin/solver", b"\x7fELF", 0o750)
    [file] = job(ship=["bin/solver", "bin/solver"]).ship
    assert (file.name, file.mode, file.data) == ("solver", 0o750, b"\x7fELF")


def test_files_that_cannot_be_shipped_are_refused():
    for path in ("a/in", "b/in", "in"):
        write(path, b"")
    os.symlink("../a", "b/round")
    os.symlink("../b", "a/round")
    with pytest.raises(UsageError, match="Two files to ship are called in"):
        job(ship=["a/in", "b/in"])
    with pytest.raises(UsageError, match="Two files to ship are called in"):
        job(ship=[".", "a/in"])
    with pytest.raises(UsageError, match="a link leads to a folder that holds it"):
        job(ship=["a"])
    with pytest.raises(UsageError, match=r"absent.* No such file"):
        job(ship=["absent"])


def test_only_small_files_are_read_at_once(monkeypatch):
    write("small", b"x")
    for path in ("data/half", "data/other-half"):
        write(path, b"")
        os.truncate(path, shipping.MAX_HELD // 2 + 1)
    spec = job(ship=["data", "small"])
    assert [file.name for file in spec.ship] == ["small"]
    assert (spec.shipping.streamed, spec.shipping.size) == (["data"], shipping.MAX_HELD + 3)
    monkeypatch.setattr(shipping, "MAX_FILES", 3)
    with pytest.raises(LimitError, match="more than 3 files"):
        job(ship=["data", "small"])


@pytest.mark.parametrize("record", ["pipx_metadata.json", "uv-receipt.toml", "pyvenv.cfg"])
@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_a_pyrun_that_is_kept_apart_runs_scripts_with_the_active_python(
    tmp_path, monkeypatch, record, variable
):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    (tmp_path / record).touch()
    active = tmp_path / "active/bin/python"
    active.parent.mkdir(parents=True)
    active.symlink_to(sys.executable)
    environ = {"CONDA_PREFIX": "/opt/conda", variable: str(tmp_path / "active")}
    expected = sys.executable if record == "pyvenv.cfg" else str(active)
    assert build_app(["fit.py"], environ).argv == [expected, "fit.py"]
    assert build_app(["fit"], environ, module=True).argv == [expected, "-m", "fit"]
    assert build_app(["fit.py"], environ, python=["mine"]).argv == ["mine", "fit.py"]
    assert build_app(["fit.py"], {}).argv == [sys.executable, "fit.py"]
