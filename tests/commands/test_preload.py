"""--preload: modules are imported once a node, and a forked rank is the same as a fresh one."""

import ast
import gzip
import os
import signal
import subprocess
import sys
from textwrap import dedent

import pytest

from support import processes
from support.hangs import stacks_of
from support.mpi_checks import QUICK
from support.needs import need, need_program
from support.preloading import COUNTED, importers, writer
from support.programs import python
from support.ways import ways

SELF_PORTRAIT = """\
'''The program's own.'''
names = {name: repr(value).split(" at ")[0] for name, value in globals().items()}
import mod, copy, os, resource, signal, sys, threading
of_the_job = ("PMIX_", "OMPI_MCA_", "MASTER_", "JAX_", "TORCHELASTIC_RUN", "PYRUN_RANK_SOCKET")
with open("/proc/self/status") as file:
    status = [line for line in file if line.startswith(("Sig", "Umask", "Cpus_a", "Threads"))]
facts = {
    "main": names,
    "argv": (sys.argv, sys.orig_argv, mod.argv),
    "path": (sys.path, sys.executable, os.getcwd()),
    "flags": (tuple(sys.flags), sys.warnoptions, sys._xoptions),
    "environment": {k: v for k, v in sorted(os.environ.items()) if not k.startswith(of_the_job)},
    "classes": [repr(type(each)) for each in (os.environ, copy.copy(sys.argv))],
    "streams": [
        (each.encoding, each.errors, each.line_buffering, each.write_through, each.isatty())
        for each in (sys.stdin, sys.stdout, sys.stderr)
    ],
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    # glibc's posix_spawn leaves two signals of its own ignored, in the upper half.
    "status": [line[-8:] if "Sig" in line else line for line in status if "SigQ" not in line],
    "handlers": [repr(signal.getsignal(number)).split(" at ")[0] for number in range(1, 32)],
    "wakeup": signal.set_wakeup_fd(-1),
    "group": (os.getpgrp() == os.getpid(), os.getsid(0) == os.getpid()),
    "thread": threading.main_thread().native_id == os.getpid(),
    "limits": resource.getrlimit(resource.RLIMIT_NOFILE),
}
with open("portrait" + os.environ["PYRUN_RANK"], "w") as file:
    file.write(repr(facts))
"""
MEDDLING = """
import os, signal, sys
from sys import argv
os.environ["SET_BY_IMPORT"] = "1"
sys.path.insert(0, "/first")
sys.path.append("/last")
signal.signal(signal.SIGUSR1, print)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
"""


@pytest.fixture
def write(tmp_path):
    return writer(tmp_path)


@pytest.fixture
def preloading(pyrun):
    return pyrun.using("--preload", "mod")


@pytest.fixture
def library(tmp_path):
    """`library(name, C text)` builds a shared library."""

    def build(name, text):
        command = [need_program("gcc"), "-shared", "-fPIC", "-o", tmp_path / name, "-xc", "-"]
        subprocess.run(command, input=text.encode(), check=True)
        return tmp_path / name

    return build


def portraits(pyrun, *args, **options):
    pyrun.ok("-np", 2, *args, **options)
    return [ast.literal_eval((pyrun.cwd / f"portrait{rank}").read_text()) for rank in (0, 1)]


@ways("plain", "nodes")
def test_each_node_imports_once(pyrun, preloading, write):
    write("mod.py", COUNTED)
    assert preloading.ok("-np", 6, python("import mod; say(rank)")).lines == list("012345")
    assert len(importers(pyrun)) == (2 if pyrun.way == "nodes" else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["program.py"],
        ["-m", "program"],
        ["python", "-uOWignore", "-X", "utf8", "sub/link.py"],
        ["python", "-Bmprogram"],
        ["python", "-c", SELF_PORTRAIT],
    ],
    ids=["script", "module", "python script", "python -m", "python -c"],
)
def test_a_forked_rank_looks_like_a_fresh_one(pyrun, preloading, write, tmp_path, command):
    write("mod.py", MEDDLING)
    write("program.py", SELF_PORTRAIT)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/link.py").symlink_to("../program.py")
    setup = "bash", "-c", 'umask 027; ulimit -Sn 300; exec "$@"', "bash"
    job = ["--bind-to", "hwthread:overload-allowed", command, "-c", "two words"]
    fresh, forked = (portraits(each.under(*setup), job) for each in (pyrun, preloading))
    assert forked == fresh


def test_so_it_does_on_a_terminal_and_in_the_c_locale(pyrun, preloading, write):
    write("mod.py", "import sys; argv = sys.stdout.isatty()")
    write("program.py", SELF_PORTRAIT)
    options = {"terminal": (24, 80), "env": {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}}
    fresh, forked = (portraits(each, "program.py", **options) for each in (pyrun, preloading))
    assert forked == fresh
    assert forked[0]["argv"][2] is True


@pytest.mark.parametrize("line", ["/usr/bin/env python", sys.executable])
def test_a_script_may_name_its_interpreter(pyrun, preloading, write, line):
    write("mod.py", COUNTED)
    write("tool", f"#!{line}\nimport mod, sys; print(sys.argv)").chmod(0o755)
    assert preloading.ok("-np", 2, "./tool", "a").lines == ["['./tool', 'a']"] * 2
    assert len(importers(pyrun)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "ending"),
    [
        ("script", "pass"),
        ("script", "sys.exit('giving up')"),
        ("script", "def fail(): 1 / 0\nfail()"),
        ("script", "raise KeyboardInterrupt"),
        ("script", "os.kill(os.getpid(), 15)"),
        ("script", "def ("),
        ("command", "sys.exit(3)"),
        ("command", "def fail(): 1 / 0\nfail()"),
    ],
)
def test_it_ends_as_python_would(pyrun, preloading, write, ending, form):
    write("mod.py", "import atexit; atexit.register(print, 'the module leaves')")
    text = dedent("""\
        import atexit, mod, os, sys, threading
        atexit.register(print, "the program leaves")
        last = lambda: (threading.main_thread().join(), print("the thread ends"))
        threading.Thread(target=last).start()
        unclosed = open(1, "w", closefd=False)
        unclosed.write("flushed at the very end")
    """)
    text += ending
    program = [sys.executable, ["-c", text] if form == "command" else write("program.py", text)]
    alone, forked = pyrun.run(program), preloading("--grace", 600, "-np", 1, program)
    assert forked.status == (alone.status if alone.status >= 0 else 128 - alone.status)
    assert forked.stderr.partition("pyrun: ")[0] == alone.stderr
    if ending != "def (":  # Then Python alone never gets to the import.
        assert forked.stdout == alone.stdout


def test_what_a_preloaded_module_holds_is_finalized(pyrun, preloading, write):
    text = """
        import gzip, os
        class Noisy:
            def __init__(self, name): self.name = name
            def __del__(self): os.write(1, f"{self.name} is finalized\\n".encode())
        held = [Noisy("the module's")]
    """
    write("mod.py", text)
    code = """
        import gzip, mod
        mod.held += [lambda: None, mod.Noisy("the program's"), gzip.open("late.gz", "wt")]
        mod.early, plain = open("early", "w"), open("plain", "w")
        for file in mod.early, mod.held[-1], plain:
            file.write("never closed")
    """
    result = preloading.ok("-np", 1, python(code))
    assert result.lines == ["the module's is finalized", "the program's is finalized"]
    assert result.stderr == ""
    texts = [(pyrun.cwd / name).read_bytes() for name in ("early", "plain", "late.gz")]
    assert [*texts[:2], gzip.decompress(texts[2])] == [b"never closed"] * 3


def test_scripts_that_are_not_plain_files_are_left_to_python(pyrun, write):
    preloading = pyrun.using("--preload", "colorsys")
    write("app/__main__.py", "print('from the folder')")
    assert preloading.ok("-np", 1, "python", "app").stdout == "from the folder\n"
    assert preloading.ok("-np", 1, "python", "/dev/stdin", input="print(1)").stdout == "1\n"
    preloading("-np", 1, "python", "absent.py").expect(2, "can't open file")


def test_every_rank_prints_what_the_import_did_and_can_use_its_streams(preloading, write):
    write("mod.py", "import logging; print('hello'); logging.warning('early')")
    result = preloading.ok("-np", 2, python("import logging; logging.warning('late')"))
    assert result.stdout == "hello\n" * 2
    assert sorted(result.stderr.split()) == ["WARNING:root:early"] * 2 + ["WARNING:root:late"] * 2


def test_a_copy_of_stdout_that_the_import_made_is_the_ranks_own(preloading, write):
    write("mod.py", "import os; copy = os.dup(1)")
    result = preloading.ok("-np", 2, python("import mod; os.write(mod.copy, b'%d\\n' % rank)"))
    assert result.lines == ["0", "1"]


def test_ranks_keep_the_files_that_the_import_opened(preloading, write):
    write("mod.py", "logs = [open('log', 'a', buffering=1) for _ in range(8)]")
    preloading.ok("-np", 2, python("import mod\nfor log in mod.logs: log.write('x\\n')"))
    assert (preloading.cwd / "log").read_text() == "x\n" * 16


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_works(pyrun, write, method):
    text = f"""
        import multiprocessing
        def double(number): return 2 * number
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                print(pool.map(double, [1, 2]), multiprocessing.current_process().authkey.hex())
    """
    result = pyrun.ok("--preload", "multiprocessing.pool", "-np", 2, write("program.py", text))
    assert [line[:6] for line in set(result.lines)] == ["[2, 4]"] * 2
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("text", "distinct"),
    [
        ("import random; random.random()", 3),
        ("from random import seed; seed(7)", 1),
        ("import random as r; old = r.getstate(); r.seed(7); r.setstate(old)", 3),
    ],
)
def test_ranks_have_their_own_random_numbers_unless_seeded(preloading, write, text, distinct):
    write("mod.py", text)
    result = preloading.ok("-np", 3, python("import random; say(random.random())"))
    assert len(set(result.lines)) == distinct


def test_the_programs_own_modules_are_not_shadowed_by_ours(preloading, write):
    for name in "resource", "inside", "warm":
        write(f"{name}.py", "mine = True")
    write("mod.py", "import resource, inside")
    code = "import resource, inside, warm; say(resource.mine, inside.mine, warm.mine)"
    assert preloading.ok("-np", 1, python(code)).stdout == "True True True\n"


def test_apps_may_differ_in_what_the_imports_did_not_look_at(pyrun, preloading, write):
    write("mod.py", COUNTED + "level = os.environ.get('LOOKED_AT')")
    program = python("import mod; say(os.environ.get('OF_THE_APP'), sys.argv[1])")
    apps = ["-np", 1, program, "a", ":", "-np", 1, "-env"]
    assert preloading.ok(apps, "OF_THE_APP", 1, program, "b").lines == ["1 b", "None a"]
    assert len(importers(pyrun)) == 1
    preloading(apps, "LOOKED_AT", 1, program, "b").expect(0, "each rank: mod (it reads LOOKED_AT)")
    preloading(apps, "PYTHONHASHSEED", 1, program, "b").expect(125, "differ", "PYTHONHASHSEED")


def test_thread_pools_fit_each_rank(preloading, write, library):
    fake = library(
        "libopenblas.so",
        """
        #include <stdlib.h>
        int threads;
        __attribute__((constructor)) void load(void) { threads = atoi(getenv("OMP_NUM_THREADS")); }
        void openblas_set_num_threads(int count) { threads = count; }
        int count(void) { return threads; }
        """,
    )
    write("mod.py", f"import ctypes; blas = ctypes.CDLL('{fake}')")
    program = python("import mod; say(rank, mod.blas.count())")
    apps = [["-np", 1, "-env", "OMP_NUM_THREADS", threads, program] for threads in (5, 1)]
    assert preloading.ok(apps[0], ":", apps[1]).lines == ["0 5", "1 1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "fact"),
    [
        (["sh", "-c", "touch ran"], 125, "sh is not one"),
        (["env", "python", "-c", "1"], 125, "env is not one"),
        (["python"], 125, "needs a program"),
        (["python", "-m"], 125, "needs a program"),
        (["python", "-ui", "program.py"], 125, "python -i"),
        (["python", "-"], 125, "python -"),
        (["python", "-c", "1", ":", "-np", 1, "python", "-O", "-c", "1"], 125, "one interpreter"),
        (["python3.99", "-c", "1"], 127, "not found"),
    ],
)
def test_other_programs_are_refused(preloading, command, status, fact):
    assert "Traceback" not in preloading("-np", 1, command).expect(status, fact).stderr
    assert os.listdir(preloading.cwd) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "facts"),
    [
        (None, ["has no module mod"]),
        ("\nimport absent", ["ModuleNotFoundError", "mod.py, line 2", "'absent'"]),
        ("import os; os.environ['NEVER_SET']", ["KeyError", "mod.py, line 1"]),
        ("raise SystemExit(0)", ["SystemExit"]),
        ("import os; os.write(2, b'last words'); os._exit(0)", ["ended while", "last words"]),
    ],
)
def test_an_import_that_fails_is_explained(pyrun, preloading, write, text, facts):
    if text:
        write("mod.py", text)
    result = preloading("-np", 2, python("say('ran')")).expect(125, *facts)
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    pyrun.until_nothing_is_left()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_import_that_hangs_can_be_ended(pyrun, preloading, write, number):
    text = "import subprocess, time; subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    write("mod.py", text + COUNTED + "time.sleep(600)")
    job = preloading.start("--grace", 1, "-np", 2, python("pass"))
    job.until((pyrun.cwd / "imports").exists)
    job.send_signal(number)
    assert job.finished().status in (-number, 128 + number)
    pyrun.until_nothing_is_left()


def test_an_import_that_hangs_shows_its_stack(pyrun, preloading, write):
    write(
        "mod.py", "import time\ndef fetch(): open('imports', 'w').close(); time.sleep(600)\nfetch()"
    )
    job = preloading.start("-np", 2, python("pass"))
    job.until((pyrun.cwd / "imports").exists)
    [group] = stacks_of(pyrun, job)["groups"]
    job.send_signal(signal.SIGTERM)
    job.finished()
    assert group["ranks"] == [0, 1] and "--preload" in group["note"]
    assert [frame["function"] for frame in group["frames"]] == ["<module>", "fetch"]


def test_what_an_import_started_does_not_outlive_the_run(pyrun, preloading, write):
    write("mod.py", "import os; os.system('setsid sleep 600 &')")
    preloading.ok("--grace", 1, "-np", 2, python("pass"))
    pyrun.until_nothing_is_left()


def test_a_restart_forks_again_without_importing(pyrun, preloading, write):
    write("mod.py", COUNTED)
    program = python("sys.exit(os.environ['PYRUN_RESTART_COUNT'] != '2')")
    preloading.ok("--max-restarts", 2, "-np", 2, program)
    assert len(importers(pyrun)) == 1


def test_killing_the_shepherd_leaves_no_rank(pyrun, preloading, write):
    write("mod.py", "")
    job = preloading.start("-np", 2, python("report(); wait()"))
    shepherd = processes.parent(job.until_ranks_report(2)[0])
    assert shepherd in pyrun.survivors()
    os.kill(shepherd, signal.SIGKILL)
    job.finished().expect(125, "shepherd")
    pyrun.until_nothing_is_left()


def test_a_rank_shows_its_stack_and_is_named_for_its_exception(preloading, write):
    write("mod.py", "def ponder():\n    while True: __import__('time').sleep(1)")
    stuck = preloading("--stall-timeout", 1, "-np", 1, python("import mod; report(); mod.ponder()"))
    assert "warm/" not in stuck.expect(124, "ponder").stderr
    code = "import threading; threading.Thread(target=wait).start(); 1 / (rank - 1)"
    preloading("--grace", 0, "-np", 2, python(code)).expect(1, "rank 1", "ZeroDivisionError")


@pytest.mark.slow
def test_mpi4py_can_be_preloaded_while_mpi_is_not_initialized(pyrun, mpi, write):
    write("mod.py", "import mpi4py; mpi4py.rc(initialize=False, finalize=True); import mpi4py.MPI")
    code = """
        from mpi4py import MPI
        MPI.Is_initialized() or MPI.Init()
        say(MPI.COMM_WORLD.allreduce(rank + 1))
    """
    for module in "mpi4py", "mod":
        result = pyrun.ok("--preload", module, "-np", 3, python(code, mpi.python), env=QUICK)
        assert (result.lines, result.stderr) == (["6"] * 3, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    ["from mpi4py import MPI", "import mpi4py; mpi4py.rc.initialize = False\n{}; MPI.Init()"],
    ids=["by mpi4py", "by a call"],
)
def test_an_import_that_initializes_mpi_is_left_to_the_ranks(pyrun, preloading, mpi, write, text):
    write("mod.py", text.format("from mpi4py import MPI"))
    code = "from mod import MPI; say(MPI.COMM_WORLD.allreduce(1)); MPI.Finalize()"
    result = preloading("-np", 2, python(code, mpi.python), env=QUICK)
    assert result.expect(0, "each rank: mod", "initializes MPI").lines == ["2", "2"]
    pyrun.until_no_survivors()


def test_an_import_that_initializes_cuda_is_left_to_the_ranks(preloading, write, library):
    driver = library(
        "libcuda.so.1",
        """
        static int ready;
        int cuInit(int flags) { ready = 1; return 0; }
        int cuDeviceGetCount(int *count) { *count = ready; return ready ? 0 : 3; }
        """,
    )
    write("mod.py", f"import ctypes; cuda = ctypes.CDLL('{driver}')")
    write("eager.py", "import mod, os; mod.cuda.cuInit(0); pid = os.getpid()")
    write("later.py", "import os; pid = os.getpid()")
    code = "import eager, later; say(eager.pid == os.getpid(), later.pid == os.getpid())"
    result = preloading("--preload", "eager,later", "-np", 1, python(code))
    assert result.expect(0, "each rank: eager (it initializes CUDA).").stdout == "True False\n"


def test_openmp_may_not_place_the_threads_of_all_ranks_alike(preloading, write, library):
    need(len(os.sched_getaffinity(0)) > 1, "ranks cannot be bound apart on one CPU")
    write("mod.py", f"import ctypes; ctypes.CDLL('{library('libgomp.so.1', 'int nothing;')}')")
    job = ["--use-hwthread-cpus", "--bind-to", "hwthread", "-np", 2, python("pass")]
    preloading.ok(job)
    preloading(job, env={"OMP_PLACES": "cores"}).expect(0, "each rank: mod", "OMP_PLACES")
