"""--preload changes no result: what only a rank may do is left to the ranks."""

import os
import signal
import subprocess

import pytest

from pyrun.orted.inside.warm import freshness
from support.needs import need_program
from support.preloading import COUNTED, importers, writer
from support.programs import python
from support.universes import resident
from support.waiting import until
from support.ways import ways

HEAVY = "import os; pid = os.getpid()"
# What each rank got, and whether it has `heavy` from the warm process.
SHOW = "import mod, heavy; say(rank, {}, heavy.pid != os.getpid())"


@pytest.fixture
def write(tmp_path):
    write = writer(tmp_path)
    write("heavy.py", HEAVY)
    return write


@pytest.fixture
def preloading(pyrun):
    return pyrun.using("--preload", "mod")


def is_left(result, *facts):
    [line] = result.stderr.splitlines()
    assert line.startswith("pyrun: Not preloaded, but imported by each rank: ")
    assert all(fact in line for fact in facts), line
    return True


@pytest.mark.slow
@ways("plain", "nodes")
@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("value = os.environ.get('RANK', 0)", "reads RANK"),
        ("value = os.environb[b'PYRUN_RANK'].decode()", "reads PYRUN_RANK"),
        ("value = os.environ.copy().get('RANK')", "goes through all variables"),
        ("try: value = os.environ['RANK']\nexcept: value = 0", "reads RANK"),
        ("import pyrun; value = pyrun.init().rank", "all variables"),
    ],
)
def test_a_module_that_reads_a_ranks_variables_gets_its_own(preloading, write, text, why):
    write("mod.py", f"import os\n{text}\nimport heavy")
    result = preloading.ok("-np", 2, python(SHOW.format("mod.value")))
    assert result.lines == ["0 0 True", "1 1 True"]
    assert is_left(result, "mod (it", why)


def test_so_do_the_modules_that_need_it_and_no_others(pyrun, write):
    write("mod/__init__.py", "from . import early\nfrom .model import value")
    write("mod/early.py", "")
    write("mod/model.py", "from config import value\nimport heavy")
    write("config.py", "import os; value = os.getenv('LOCAL_RANK')")
    write("user.py", "from mod import early, value")
    code = "import user; " + SHOW.format("user.value, mod.early is user.early")
    result = pyrun.ok("--preload", "mod,user", "-np", 2, python(code))
    assert result.lines == ["0 0 True True", "1 1 True True"]
    assert is_left(result, "mod, user (config reads LOCAL_RANK).")


def test_a_module_may_die_of_being_stopped(preloading, write):
    write("mod.py", "import os\ntry: value = os.environ['RANK']\nexcept: os._exit(1)\nimport heavy")
    assert preloading.ok("-np", 2, python(SHOW.format("mod.value"))).lines == [
        "0 0 True",
        "1 1 True",
    ]


def test_what_only_rank_0_does_is_done_once(preloading, write):
    write("mod.py", "import os\nif os.environ.get('RANK', '0') == '0': os.mkdir('made')")
    preloading.ok("-np", 2, python("import mod"))


def test_a_named_module_is_imported_even_if_the_program_does_not(pyrun, write):
    write("setup.py", "import os; os.environ['CACHE'] = 'of' + os.environ['RANK']")
    write("mod.py", "import os, heavy; value = os.environ.get('CACHE')")
    result = pyrun.ok("--preload", "setup,mod", "-np", 2, python(SHOW.format("mod.value")))
    assert result.lines == ["0 of0 True", "1 of1 True"]


def test_a_module_that_reads_the_attempt_does_not_cost_the_warm_process(pyrun, preloading, write):
    write("heavy.py", COUNTED)
    write("mod.py", "import os; attempt = os.environ['TORCHELASTIC_RESTART_COUNT']; import heavy")
    program = python("import mod; sys.exit(mod.attempt != '3')")
    result = preloading.ok("--max-restarts", 3, "-np", 1, program)
    assert len(importers(pyrun)) == 2  # To find out whether it may be shared, and to share it.
    assert result.stderr.count("Not preloaded") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "random.seed(time.time_ns()); draw = random.random",
        "random.seed(os.getpid()); draw = random.random",
        "draw = random.Random(os.getpid()).random",
        "draw = random.Random().random",
        "token = random.random(); draw = lambda: token",
        "token = os.urandom(8).hex(); draw = lambda: token",
        "import uuid; token = uuid.uuid4(); draw = lambda: token",
        "import secrets; token = secrets.token_hex(); draw = lambda: token",
    ],
)
def test_ranks_do_not_share_what_was_left_to_chance(preloading, write, text):
    write("mod.py", f"import os, random, time, heavy\n{text}")
    result = preloading.ok("-np", 3, python(SHOW.format("mod.draw()")))
    _, draws, shared = zip(*map(str.split, result.lines), strict=True)
    assert (len(set(draws)), set(shared)) == (3, {"True"})
    assert is_left(result, "mod (it")


@pytest.mark.parametrize("module", ["mod", "rich.style"])
def test_an_import_draws_from_the_stream_that_the_program_has_seeded(pyrun, write, module):
    write("mod.py", "import random; random.random()")
    job = "-np", 1, python(f"import random; random.seed(7); import {module}; say(random.random())")
    assert pyrun.ok("--preload", module, job).stdout == pyrun.ok(job).stdout


def test_nothing_of_the_watch_stays_behind(preloading, write):
    write("mod.py", "import random, tempfile\nfrom os import urandom")
    code = (
        "import mod, random, tempfile, posix; say(mod.urandom is random._urandom is posix.urandom"
    )
    code += ", tempfile.mkdtemp.__module__, random.Random.seed.__module__)"
    result = preloading.ok("-np", 1, python(code))
    assert (result.stdout, result.stderr) == ("True tempfile random\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "above",
    [
        "os.environ['HF_HOME'] = 'here'",
        "os.environ.setdefault('HF_HOME', 'here')",
        "os.environ.update(HF_HOME='here')",
        "for name in ['HF_HOME']: os.environ[name] = 'here'",
        "import settings; settings.apply()",
    ],
)
def test_a_variable_set_above_the_import_is_seen(preloading, write, above):
    write("settings.py", "from os import environ as env\ndef apply(): env['HF_HOME'] = 'here'")
    write("mod.py", "import os, heavy; value = os.environ.get('HF_HOME')")
    result = preloading.ok("-np", 1, python(f"{above}\n" + SHOW.format("mod.value")))
    assert result.stdout == "0 here True\n"
    assert is_left(result, "reads HF_HOME", "set before it is imported")


def test_so_it_is_by_compiled_code(preloading, write, tmp_path):
    text = """
        char *getenv(const char *); static int seen;
        __attribute__((constructor)) void load(void) { seen = !!getenv("READ_IN_C"); }
        int was_seen(void) { return seen; }
    """
    command = [need_program("gcc"), "-shared", "-fPIC", "-o", tmp_path / "c.so", "-xc", "-"]
    subprocess.run(command, input=text.encode(), check=True)
    write("mod.py", "import ctypes, heavy; value = ctypes.CDLL('./c.so').was_seen()")
    code = "os.environ['READ_IN_C'] = '1'; " + SHOW.format("mod.value")
    assert preloading.ok("-np", 1, python(code)).stdout == "0 1 True\n"


@pytest.mark.parametrize(
    "code",
    [
        "import mod; os.environ['HF_HOME'] = 'later'",
        "os.environ['OTHER'] = 'here'; import mod",
        "import settings, mod",
    ],
)
def test_other_variables_do_not_keep_a_module_from_being_shared(pyrun, write, code):
    write("settings.py", "import os; os.environ['HF_HOME'] = 'here'")
    write("mod.py", COUNTED + "value = os.environ.get('HF_HOME')")
    result = pyrun.ok("--preload", "settings,mod", "-np", 2, python(code))
    assert (len(importers(pyrun)), result.stderr) == (1, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "shown", "expected", "why"),
    [
        ("os.chdir('sub')", "os.path.basename(os.getcwd())", "sub", "directory"),
        ("os.umask(0o123)", "oct(os.umask(0))", "0o123", "umask"),
        (
            "import threading, time\n"
            "thread = threading.Thread(target=time.sleep, args=[600], daemon=True); thread.start()",
            "mod.thread.is_alive()",
            "True",
            "starts a thread",
        ),
        (
            "pipe = os.pipe(); os.write(pipe[1], b'x')",
            "os.read(mod.pipe[0], 1)",
            "b'x'",
            "a pipe",
        ),
    ],
)
def test_what_a_module_does_to_its_process_holds(preloading, write, text, shown, expected, why):
    write("sub/file", "")
    write("mod.py", f"import os, heavy\n{text}")
    result = preloading.ok("-np", 2, python(SHOW.format(shown)))
    assert result.lines == [f"{rank} {expected} True" for rank in (0, 1)]
    assert is_left(result, why)


@pytest.mark.parametrize("maker", ["TemporaryDirectory", "NamedTemporaryFile"])
def test_each_rank_has_its_own_temporary_files(pyrun, preloading, write, maker):
    write("mod.py", f"import tempfile, heavy; kept = tempfile.{maker}()")
    result = preloading.ok("-np", 2, python(SHOW.format("mod.kept.name")))
    assert len({line.split()[1] for line in result.lines}) == 2
    assert is_left(result, "keeps a temporary")
    pyrun.until_nothing_is_left()


def test_what_a_module_undoes_is_no_reason(pyrun, preloading, write):
    text = "import tempfile\nwith tempfile.TemporaryDirectory(): os.umask(os.umask(0))"
    write("mod.py", COUNTED + text)
    assert preloading.ok("-np", 2, python("import mod")).stderr == ""
    assert len(importers(pyrun)) == 1


def test_each_rank_reads_all_of_a_file_that_the_import_opened(preloading, write):
    write("data", "head,rest")
    write("mod.py", "file = open('data', 'rb', buffering=0); file.read(5)")
    assert (
        preloading.ok("-np", 3, python("import mod; say(mod.file.read())")).lines == ["b'rest'"] * 3
    )


def test_an_edit_is_noticed_though_stat_answers_from_a_cache(write, monkeypatch):
    path = str(write("mod.py", "old = 1"))
    cached, before = os.stat(path), freshness._stamp(path)
    write("mod.py", "newer = 2")
    with monkeypatch.context() as nfs:
        nfs.setattr(os, "stat", lambda *_, **__: cached)
        after = freshness._stamp(path)
    assert after != before


@pytest.mark.parametrize("handler_in", ["module", "program"])
def test_a_signal_during_the_imports_is_held_for_the_ranks(pyrun, preloading, write, handler_in):
    handle = (
        "import os, signal; signal.signal(signal.SIGUSR1, lambda *_: os._exit(print('got') or 0))\n"
    )
    in_module, in_program = (handle, "") if handler_in == "module" else ("", handle)
    slow = "import time\nwhile not os.path.exists('go'): time.sleep(0.02)\ntime.sleep(0.5)"
    write("mod.py", in_module + COUNTED + slow)
    job = preloading.start("-np", 2, python(in_program + "import mod; wait()"))
    job.until((pyrun.cwd / "imports").exists)
    job.send_signal(signal.SIGUSR1)
    write("go", "")
    assert job.finished().expect(0).stdout.count("got") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("import logging; logging.basicConfig(filename='log', filemode='w')", "writes a file"),
        ("kept = os.open('log', os.O_WRONLY | os.O_CREAT)", "open for writing"),
        ("import datetime; name = datetime.datetime.now()", "reads the clock"),
        ("from time import strftime; name = strftime('run-%T')", "reads the clock"),
        ("os.makedirs('out', exist_ok=True)", "file or folder"),
        ("import fcntl; kept = open(__file__); fcntl.flock(kept, fcntl.LOCK_SH)", "takes a lock"),
        ("import subprocess; value = subprocess.getoutput('echo $RANK')", "mod (it"),
        ("import socket\nwith socket.socket() as s: s.bind(('localhost', 0))", "uses a socket"),
        ("import uuid; value = uuid.uuid1()", "mod (it"),
        ("import mmap; kept = mmap.mmap(-1, 10)", "shared memory"),
        ("import multiprocessing; kept = multiprocessing.Lock()", "mod (it"),
        ("os.dup2(2, 1)", "redirects a stream"),
        ("import signal; signal.alarm(1000)", "sets a timer"),
    ],
)
def test_a_module_of_the_users_that_acts_on_the_outside_is_left(pyrun, write, text, why):
    write("mod.py", f"import os, heavy\n{text}\npid = os.getpid()")
    write("main.py", "import mod, heavy, os; assert mod.pid == os.getpid() != heavy.pid")
    assert is_left(pyrun.ok("--preload", "auto", "-np", 2, "main.py"), why)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "created"),
    [
        ("import json; value = json.load(open('data/a'))", "data/a"),
        ("import pathlib; value = pathlib.Path('data/a').read_text()", "data/a"),
        ("import glob; value = len(glob.glob('data/*'))", "data/b"),
        ("import os; value = 1 + os.path.exists('data/b')", "data/b"),
        ("try: import local; value = 2\nexcept ImportError: value = 1", "local.py"),
    ],
)
def test_a_later_job_sees_what_a_module_would_read_now(pyrun, write, text, created):
    write("data/a", "1")
    write("mod.py", f"{text}\nimport os; pid = os.getpid()")
    write("main.py", "import mod, os; print(mod.value, mod.pid); assert mod.pid != os.getpid()")
    with resident(pyrun) as universe:

        def run():
            return universe.pyrun.ok("--preload", "auto", "-np", 1, "main.py").stdout.split()

        until(lambda: run() == run(), "a warm process that is used again")
        write(created, "2")
        assert run()[0] == "2"


def test_a_module_finds_the_programs_file(preloading, write):
    write("mod.py", "import __main__; value = __main__.__file__")
    program = write("main.py", "import mod; print(mod.value)")
    assert preloading.ok("-np", 1, program).stdout == f"{program}\n"
