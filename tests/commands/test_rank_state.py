"""A rank starts as a child of the caller's shell would: its signals, limits, files and text."""

import os
import resource
import signal
import sys
from subprocess import PIPE

import pytest

from support.imports import PROFILE_IMPORTS, assert_not_loaded, imported
from support.programs import REPORT, python, shell
from support.ways import every_way, every_way_of_python

AWKWARD = [
    b"",
    b" two  words ",
    b"a\nb",
    b"'\"\\",
    b"$HOME `id` *",
    b"-np",
    "é€".encode(),
    b"\xff\x80",
]


def after(pyrun, setup):
    """The runner, with a shell's commands run before pyrun takes its place."""
    return pyrun.under("bash", "-c", f'{setup}; exec "$@"', "bash")


@every_way
def test_ranks_start_with_default_signal_handling(pyrun):
    careless = pyrun.under("env", "--ignore-signal=PIPE,QUIT,USR1", "--block-signal=USR2,ALRM")
    result = careless.ok("-np", 1, "grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status")
    # Not all bits: glibc keeps two numbers for itself, and its posix_spawn ignores them.
    usable = sum(1 << (number - 1) for number in signal.valid_signals())
    assert [int(line.split()[1], 16) & usable for line in result.lines] == [0, 0]


def test_a_caller_that_ignores_sigchld_still_gets_the_status(pyrun):
    pyrun.under("env", "--ignore-signal=CHLD")("-np", 2, shell("exit 3")).expect(3)


@every_way
def test_ranks_have_the_callers_limits_and_umask(pyrun):
    limited = after(pyrun, "umask 027; ulimit -Sn 300 -Ss 4096 -Sc 7; ulimit -t 5000")
    program = shell("umask; cat /proc/self/limits")
    assert limited.ok("-np", 1, program).stdout == limited.run(program).stdout


@every_way
def test_ranks_have_no_descriptor_but_stdio_and_pmi_fd(pyrun):
    program = shell(f'echo "PMI_FD $PMI_FD"; {REPORT}; exec sleep 600')
    job = after(pyrun, "exec 3</dev/null 7</dev/null 99>/dev/null").start("-np", 3, program)
    pids = job.until_ranks_report(3)
    offered = set(job.until_output(r"PMI_FD (\d+)", 3))
    for pid in pids:
        job.until(
            lambda pid=pid: any(
                set(os.listdir(f"/proc/{pid}/fd")) == {"0", "1", "2", pmi} for pmi in offered
            ),
            "stdio and PMI_FD alone",
            timeout=10,
        )


@every_way_of_python
@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_arguments_and_variables_arrive_byte_for_byte(pyrun, locale):
    env = {f"odd.name-{index}": os.fsdecode(value) for index, value in enumerate(AWKWARD)}
    program = python("""
        print([os.fsencode(word) for word in sys.argv[1:]])
        print([value for name, value in sorted(os.environb.items()) if name.startswith(b"odd.")])
    """)
    result = pyrun.ok("-np", 1, program, AWKWARD, env=env | {"LC_ALL": locale})
    assert result.stdout == f"{AWKWARD}\n{AWKWARD}\n"


def test_python_adds_nothing_to_the_locale(pyrun):
    env = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}
    assert pyrun.ok("-np", 1, shell('echo "${LC_CTYPE-unset}"'), env=env).stdout == "unset\n"


@every_way
def test_ranks_start_in_the_callers_directory_whatever_its_name(pyrun, tmp_path):
    folder = tmp_path / os.fsdecode(b"it's $here\xff")
    folder.mkdir()
    assert pyrun.ok("-np", 1, "pwd", cwd=folder).stdout_bytes == os.fsencode(folder) + b"\n"


@every_way
def test_modules_in_the_callers_directory_do_not_shadow_ours(pyrun, tmp_path):
    for name in "socket", "select", "msgpack", "signal", "pyrun":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    assert pyrun.ok("-np", 2, "echo", "fine").lines == ["fine"] * 2


@pytest.mark.slow
def test_1000_live_ranks_work_under_a_soft_limit_of_1024_descriptors(pyrun):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 4096
    program = shell("ulimit -Sn; read go")
    job = after(pyrun, "ulimit -Sn 1024").start("--stdin", "all", "-np", 1000, program, stdin=PIPE)
    job.until_output("^1024$", 1000)
    job.write("go\n")
    job.finished().expect(0)


def test_too_low_a_hard_limit_gives_a_clear_error(pyrun):
    result = after(pyrun, "ulimit -n 256")("-np", 1000, "touch", "ran").expect(125, "256", "ulimit")
    assert "Traceback" not in result.stderr
    assert not (pyrun.cwd / "ran").exists()


@pytest.mark.slow
def test_30_launchers_at_once_do_not_meet(pyrun):
    program = shell('echo "$1 $PYRUN_RANK $PYRUN_SIZE"; until [ -e go ]; do sleep 1; done')
    jobs = [pyrun.start("-np", 2, program, number) for number in range(30)]
    for job in jobs:
        job.until_output("\n", 2)
    (pyrun.cwd / "go").touch()
    for number, job in enumerate(jobs):
        assert job.finished().expect(0).lines == [f"{number} 0 2", f"{number} 1 2"]


@every_way
def test_a_tmpdir_of_400_characters_works(pyrun, tmp_path):
    folder = tmp_path / ("t" * 200) / ("u" * 200)
    folder.mkdir(parents=True)
    result = pyrun.ok("-np", 2, sys.executable, "-c", "print(1)", env={"TMPDIR": folder})
    assert (result.lines, os.listdir(folder)) == (["1", "1"], [])


def test_a_tmpdir_that_does_not_exist_works(pyrun):
    pyrun.ok("-np", 2, "true", env={"TMPDIR": "/no/such/folder"})


@pytest.mark.parametrize(("flags", "wanted"), [("-np 1", True), ("-np 1 --no-env torch", False)])
def test_a_lone_rank_gets_pytorchs_variables_too(pyrun, flags, wanted):
    told = pyrun.ok(flags.split(), shell('echo "$WORLD_SIZE ${MASTER_PORT:+port}"')).stdout
    assert told.split() == (["1", "port"] if wanted else [])


def test_a_start_imports_nothing_heavy(pyrun):
    loaded = imported(pyrun.ok("-np", 2, "true", env=PROFILE_IMPORTS))
    assert loaded.count("asyncio") == 1  # By the head, and not by the client.
    heavy = {"click", "cryptography", "dataclasses", "importlib.metadata", "pyhwloc", "rich"}
    heavy.add("hmac")  # A plain job has no use for the secret.
    if sys.version_info >= (3, 14):
        heavy.remove("dataclasses")  # asyncio imports it.
    assert_not_loaded(loaded, *heavy)
