"""The JSON that users' programs read. A key may be added, here too; none may go or change its type.

The files in release-0.1.0/ were written by that release. The key in its contact file is of a
universe that is long gone, and nothing may listen with it.
"""

import json
import ssl
from contextlib import suppress
from pathlib import Path

import pytest

from pyrun.protocol import tls
from pyrun.protocol.contact import read_contact
from support.hangs import SOLVER, until_stacks
from support.programs import python, shell
from support.universes import new_name, pretend, resident

STORED = Path(__file__).with_name("release-0.1.0")


def keys(kind, names):
    return dict.fromkeys(names.split(), kind)


FRAME = keys(str, "function file source") | {"line": int}
GROUP = keys([str], "hosts states") | keys(str, "program note") | {"tool": str | None}
GROUP |= {"ranks": [int], "pid": int, "frames": [FRAME], "threads": [[FRAME]]}
WAIT = {"place": str, "absent": [int], "hosts": [str], "exact": bool}
STACKS = keys(int, "job size") | {"groups": [GROUP], "waits": [WAIT], "silent": [str]}

FAILURE = keys(str, "kind detail remedy tail") | keys(int, "status job") | {"time": float}
FAILURE |= {"ranks": [int], "hosts": [str], "pid": int | None, "signal": str | None}
FAILURE |= keys(dict | None, "crash reason")  # test_crashes.py has their keys.
OUTCOME = keys(int, "job rank") | keys(str, "host state") | keys(float | None, "started ended")
OUTCOME |= keys(int | None, "pid returncode peak_memory")
ATTEMPT = keys(int, "status size") | keys([OUTCOME], "ranks spawned") | {"stacks": [STACKS]}
ATTEMPT |= {"started": float | None, "ended": float, "failures": [FAILURE]}
ATTEMPT |= {"notes": [{"text": str, "hosts": [str]}]}
TIMES = keys(float | None, "working in_mpi no_cpu asleep")
OUTLIERS = keys(str, "kind text") | {"ranks": [int]}
TIMELINE = {"step": float} | keys([float], "working in_mpi") | keys([int], "memory largest")
FIGURES = keys(int, "rank peak_memory") | {"host": str, "cpu": float} | TIMES
JOB_USAGE = {"job": int, "ranks": [FIGURES], "outliers": [OUTLIERS], "warnings": [str]}
ATTEMPT |= {"usage": [JOB_USAGE | {"timeline": TIMELINE, "sampling_cpu": float}]}
REPORT = keys(int, "format job restarts") | ATTEMPT | {"earlier_attempts": [ATTEMPT]}

NODE = keys(str, "name state used_cpus used_gpus reason") | keys(int, "slots used cores pid")
UNIVERSE = keys(str, "name state host release") | keys(int, "pid running queued")
UNIVERSE |= keys(float, "started now") | keys(str | None, "contact_file log")
UNIVERSE |= {"resident": bool, "standby": bool, "nodes": [NODE]}
JOB = keys(int, "job restarts") | keys(str, "title state hosts") | keys(int | None, "size parent")
JOB |= {"submitted": float, "launched": float | None}
RANK = keys(str, "host state") | keys(int, "rank memory") | keys(int | None, "pid returncode")
RANK |= {"cpu": float}
USAGE = keys(int | None, "cpu_percent memory")

OWNER = keys(int | None, "job rank")
ENTRY = {"tokens": [str], "values": dict}
COUNTER = {"tokens": [str], "key": str} | keys(int | None, "at_least at_most")
TRIGGER = keys(str, "segment name") | {"counters": [COUNTER], "counts": [int | None]} | OWNER
TRIGGER |= {"once": bool, "fired": int}
SUBSCRIPTION = keys(int, "id backlog") | {"segment": str, "trigger": str | None} | OWNER
SUBSCRIPTION |= {"queries": [str]}


def check(value, shape, where="the document"):
    if isinstance(shape, dict):
        assert sorted(value) == sorted(shape), where
        for key in shape:
            check(value[key], shape[key], f"{where}.{key}")
    elif isinstance(shape, list):
        assert isinstance(value, list), where
        for item in value:
            check(item, shape[0], f"{where}[]")
    else:
        assert isinstance(value, shape), where
    return value


def paths(value, where=""):
    """Where a document has values, and of which types."""
    if isinstance(value, dict):
        return {path for key in value for path in paths(value[key], f"{where}.{key}")}
    if isinstance(value, list):
        return {where} | {path for item in value for path in paths(item, f"{where}[]")}
    return {f"{where}: {type(value).__name__}"}


CRASH = shell('[ "$PYRUN_RANK" = 0 ] && exec sleep 600; echo oops >&2; kill -SEGV $$')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ("report-of-a-crash.json", ["--max-restarts", 1, CRASH]),
        ("report-of-a-hang.json", ["--stall-timeout", 3, python("report(); wait()")]),
    ],
    ids=["crash", "hang"],
)
def test_a_program_that_reads_the_first_releases_report_reads_todays(
    pyrun, tmp_path, stored, words
):
    old = json.loads((STORED / stored).read_text())
    pyrun(pretend("a,b"), "-n", 2, "--report", "report", words).expect(old["status"])
    new = check(json.loads((tmp_path / "report").read_text()), REPORT)
    assert new["format"] == old["format"] == 1
    assert not paths(old) - paths(new)


def test_the_notes_of_a_report(pyrun, tmp_path):
    (tmp_path / "input").touch()
    words = pretend("a"), "--wdir", "/no/such/folder", "--ship", "input", "touch", "result"
    pyrun.ok("-n", 1, "--report", "report", words)
    assert check(json.loads((tmp_path / "report").read_text()), REPORT)["notes"]


def test_the_first_releases_contact_file_opens_and_is_written_alike():
    stored = STORED / "contact.json"
    contact = read_contact(str(stored))
    assert json.loads(contact.to_json()) == json.loads(stored.read_text())
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = tls.context(contact.key, server=False).wrap_bio(down, up)
    server = tls.context(contact.key, server=True).wrap_bio(up, down, server_side=True)
    for end in client, server, client:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    server.do_handshake()
    assert server.version() == "TLSv1.3"


def test_a_dry_run_and_a_check(pyrun):
    rank = keys(int, "rank app") | {"host": str, "cpus": list | None}
    shape = {"size": int, "style": str, "hosts": [str], "ranks": [rank]}
    dry = pyrun.using("--dry-run", "--json", "-n", 1)
    assert check(json.loads(dry.ok("true").stdout), shape)["ranks"][0]["cpus"] is None
    bound = dry.ok(
        "--bind-to", "core", "--gpus-per-rank", 1, "true", env={"CUDA_VISIBLE_DEVICES": 0}
    )
    assert check(json.loads(bound.stdout), shape | {"ranks": [rank | keys([int], "cpus gpus")]})
    finding = keys(str, "topic verdict text remedy") | {"hosts": [str]}
    checked = pyrun.ok("--check", "--json", "-n", 1, "true")
    assert check(json.loads(checked.stdout), {"findings": [finding]})["findings"]


def test_stacks(pyrun, tmp_path):
    (tmp_path / "solver.py").write_text(SOLVER)
    job = pyrun.start("-np", 3, "solver.py")
    stacks = check(until_stacks(pyrun, job, absent=[2]), STACKS)
    assert stacks["groups"][0]["frames"]
    (tmp_path / "go").touch()
    job.finished().expect(0)


def test_starting_stopping_and_info(pyrun):
    def printed(*words):
        return json.loads(pyrun.pyorted(words, "--json").expect(0).stdout)

    name = new_name()
    try:
        assert check(printed("start", name), UNIVERSE)["nodes"]
        assert check(printed("status"), {"universes": [UNIVERSE]})["universes"]
    finally:
        assert printed("stop", name) == {"universe": name, "state": "stopped"}
    components = keys(
        [keys(str, "name package summary")], "mappers allocations platforms launchers"
    )
    assert all(
        check(
            printed("info"), keys(str, "release python") | {"protocol": int} | components
        ).values()
    )


USES_THE_REGISTRY = python("""
    import pyrun
    me = pyrun.init()
    me.publish("port", 5000)
    me.registry.put("results", "progress", {"done": 1})
    me.registry.add_trigger("results", "all", pyrun.Counter("progress", "done", at_least=2))
    with me.registry.subscribe("results"):
        report()
        wait()
""")


@pytest.mark.slow
def test_the_tools(pyrun):
    with resident(pyrun, pretend("a:1")) as universe:
        universe.running(USES_THE_REGISTRY)
        universe.queued("-np", 1, "true")
        top = {"nodes": [NODE | USAGE | {"load": float, "memory_available": int}]}
        dump = keys(int, "size limit") | {"triggers": [TRIGGER], "subscriptions": [SUBSCRIPTION]}
        dump |= {"segments": [{"name": str, "size": int, "entries": [ENTRY]}]}
        by_rank = {"ranks": [RANK | TIMES | {"cpu_percent": int | None}], "outliers": [OUTLIERS]}
        for line, shape in {
            "top --ranks": UNIVERSE | top | {"jobs": [JOB | USAGE | by_rank]},
            "status": UNIVERSE,
            "ps": {"jobs": [JOB | {"universe": str, "ranks": [RANK]}]},
            "top": UNIVERSE | top | {"jobs": [JOB | USAGE]},
            "names": {"names": [keys(str, "name form scope run") | {"value": int} | OWNER]},
            "registry put results note text=hello": {"entries": [ENTRY]},
            "registry get results": {"entries": [ENTRY]},
            "registry dump": dump,
            "registry watch results --existing -n 1": ENTRY | OWNER | {"kind": str},
            "kill 1 2": {"jobs": [int], "signal": int, "ended": bool},
        }.items():
            assert [] not in check(universe.json(line.split()), shape, line).values(), line


def test_results_and_detached_jobs(pyrun):
    case = keys(str, "case hosts") | keys(dict, "values result") | keys(float, "seconds ended")
    case |= keys(int, "status peak_memory restarts") | {"cause": str | None}
    job = keys(int, "job attempts status") | keys(str, "title state") | {"cause": str | None}
    job |= keys(float, "submitted ended")
    with resident(pyrun, pretend("a:1")) as universe:
        universe.pyrun.ok("--detach", "--journal", "j", "--sweep", "i=1", "true")
        assert check(universe.json("wait", 1), {"jobs": [job]})["jobs"]
        assert check(universe.json("ps", "--history"), {"jobs": [job | {"universe": str}]})["jobs"]
    printed = pyrun.pyorted("results", "j", "--json").expect(0).stdout
    assert check(json.loads(printed), {"cases": [case]})["cases"]
