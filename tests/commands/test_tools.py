"""pyorted's tools, on a resident universe and on a one-shot run."""

import json
import re
import signal

import pytest

from pyrun.launcher.pyorted.reference import reference
from support import processes
from support.programs import REPORT, REPORT_AND_WAIT, ROOT, python, shell
from support.runner import BIN
from support.universes import Universe, pretend, resident
from support.waiting import until

HOSTILE = "[bold]x[/] \x1b[2J\nend"


@pytest.fixture
def universe(pyrun):
    with resident(pyrun, pretend("a:2,b:1")) as universe:
        yield universe


def rows(result):
    return [line.split() for line in result.expect(0).stdout.splitlines()]


@pytest.mark.slow
def test_ps_lists_jobs_and_ranks_and_kill_ends_them(universe):
    running, pids = universe.running(shell(f"{REPORT}; exec sleep 600", HOSTILE), ranks=3)
    waiting = universe.queued("-np", 2, "true")

    first, second = universe.json("ps")["jobs"]
    assert (first["job"], first["state"], first["hosts"]) == (1, "running", "a,b")
    assert first["title"].endswith(HOSTILE)
    seats = [(rank["rank"], rank["host"], rank["pid"]) for rank in first["ranks"]]
    assert seats == list(zip(range(3), "aab", pids, strict=True))
    assert (second["state"], second["size"], second["ranks"]) == ("queued", 2, [])

    listing = universe.tool("ps")
    assert [row[:4] for row in rows(listing)[1:]] == [
        ["1", "running", "3", "a,b"],
        ["2", "queued", "2", "-"],
    ]
    assert "[bold]x[/]" in listing.stdout and "\x1b" not in listing.stdout
    assert [int(row[3]) for row in rows(universe.tool("ps", "--ranks"))[1:]] == pids

    universe.tool("kill", 2, "--signal", "USR1").expect(125, "still waiting")
    assert universe.json("kill", 1, 2) == {"jobs": [1, 2], "signal": 15, "ended": True}
    assert not any(map(processes.alive, pids))
    for job in running, waiting:
        job.finished().expect(143, "pyorted kill")
    universe.tool("kill", 1).expect(125, "no job 1", "pyorted ps")
    universe.tool("kill", 1, "-s", "LOUD").expect(125, "LOUD", "kill -l")


def test_a_signal_reaches_the_ranks_and_the_job_goes_on(universe):
    program = shell(f"trap 'echo caught' USR1; {REPORT}; while :; do sleep 1; done")
    job, pids = universe.running(program)
    assert universe.json("kill", 1, "--signal", "usr1")["ended"] is False
    job.until_output("caught")
    universe.tool("kill", 1, "-s", "STOP").expect(0)
    until(lambda: processes.state(pids[0]) == "T")
    assert rows(universe.tool("ps"))[1][1] == "suspended"
    universe.tool("kill", 1, "-s", 9).expect(0)
    job.finished().expect(137)


@pytest.mark.slow
def test_the_registry_can_be_written_read_and_watched(universe):
    put = "registry", "put", "config", "solver"
    universe.tool(put, "method=cg", "steps:=500").expect(0)
    watcher = universe.start_tool("registry", "watch", "config", "--existing", "-n", 2, "--json")
    watcher.until_output("method")
    assert universe.json(put, "steps:=7")["entries"][0]["values"] == {"steps": 7}
    events = map(json.loads, watcher.finished().expect(0).stdout.splitlines())
    assert [event["values"]["steps"] for event in events] == [500, 7]

    entries = [{"tokens": ["solver"], "values": {"method": "cg", "steps": 7}}]
    assert universe.json("registry", "get", "config", "sol*") == {"entries": entries}
    assert rows(universe.tool("registry", "get", "config", "-k", "steps"))[1:] == [
        ["solver", "steps", "7"]
    ]
    segments = universe.json("registry", "dump", "config")["segments"]
    assert [segment["entries"] for segment in segments] == [entries]
    assert ["solver", "method", "'cg'"] in rows(universe.tool("registry", "dump"))
    universe.tool(put, "steps=1", "--no-overwrite").expect(125, "steps")
    universe.tool(put, "steps:=many").expect(125, "not JSON", "steps=TEXT")
    universe.tool(put, f"steps:={1 << 70}").expect(125)


@pytest.mark.slow
def test_the_tools_reach_a_one_shot_run_by_its_pid(pyrun):
    job = pyrun.start(
        "-np",
        1,
        python("""
            import pyrun
            me = pyrun.init()
            me.publish("ocean", "port 7")
            me.registry.put("state", ["mine"], {"raw": b"\\xff", "far": float("inf")})
            report(); wait()
        """),
    )
    pids = job.until_ranks_report(1)
    run = Universe(pyrun, job.pid)
    assert run.json("status")["resident"] is False
    assert [(name["name"], name["value"]) for name in run.json("names")["names"]] == [
        ("ocean", "port 7")
    ]
    assert rows(run.tool("names"))[1][0] == "ocean"
    (entry,) = run.json("registry", "get", "state")["entries"]
    assert entry["values"] == {"raw": {"base64": "/w=="}, "far": "inf"}

    everything = json.loads(pyrun.pyorted("ps", "--json").expect(0).stdout)["jobs"]
    (ours,) = [each for each in everything if each["universe"].startswith(f"{job.pid}.")]
    assert [rank["pid"] for rank in ours["ranks"]] == pids
    run.tool("kill", 1).expect(0)
    job.finished().expect(143)
    run.tool("ps").expect(125, f"pid {job.pid}")


@pytest.mark.slow
def test_top_shows_the_nodes_the_queue_and_what_each_job_uses(universe):
    busy = python("held = b'x' * (64 << 20); report()\nwhile True: os.nice(0)")
    job, _ = universe.running(busy)
    universe.queued("-np", 3, "hostname")

    def measured():
        view = universe.json("top")
        return view["jobs"][0]["cpu_percent"] and view

    view = until(measured, "CPU use")
    job.send_signal(signal.SIGTSTP)
    assert view["jobs"][0]["memory"] > 64 << 20 and view["jobs"][1]["state"] == "queued"
    assert [(node["name"], node["used"]) for node in view["nodes"]] == [("a", 1), ("b", 0)]
    text = universe.tool("top").expect(0).stdout
    assert "1 running, 1 queued" in text and re.search(r"2 +3 +\d+:\d\d +hostname", text)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["q", "stop"])
def test_top_in_a_terminal_is_live_and_gives_the_screen_back(universe, ending):
    top = universe.start_tool("top", "-d", 0.2, terminal=(12, 60))
    top.until_output("0 running")
    universe.running(REPORT_AND_WAIT)
    top.until_output(r"1 +running +1 ")
    if ending == "q":
        top.write("q")
    else:
        universe.tool("stop").expect(0)
    shown, _, after = top.finished().expect(0).stdout.partition("\x1b[?1049l")
    assert "\x1b[?1049h" in shown and "\x1b[?25h" in after
    assert ("has ended" in after) == (ending == "stop")


def complete(pyrun, line):
    words = line.split(" ")
    variables = {"COMP_WORDS": line, "COMP_CWORD": len(words) - 1}
    variables[f"_{words[0].upper()}_COMPLETE"] = "bash_complete"
    answer = pyrun.run(BIN / words[0], env=variables).expect(0).stdout
    return [line.partition(",")[2] for line in answer.split()]


@pytest.mark.slow
def test_both_commands_complete_in_a_shell(pyrun, universe):
    name = universe.address
    universe.running(REPORT_AND_WAIT)
    assert complete(pyrun, "pyorted reg") == ["registry"]
    assert complete(pyrun, f"pyorted stop {name[:-1]}") == [name]
    assert complete(pyrun, f"pyorted kill -u {name} ") == ["1"]
    assert complete(pyrun, "pyorted kill -s us") == ["USR1", "USR2"]
    assert complete(pyrun, "pyrun --univ") == ["--universe"]
    assert complete(pyrun, f"pyrun --universe {name[:-1]}") == [name]


def test_the_reference_page_is_up_to_date():
    assert (ROOT / "docs/pyorted.md").read_text() == reference()


def test_info_lists_the_components(pyrun):
    info = json.loads(pyrun.pyorted("info", "--json").expect(0).stdout)
    assert {"ssh", "slurm", "local"} <= {launcher["name"] for launcher in info["launchers"]}
    assert f"pyrun {info['release']}" in pyrun.pyorted("info").expect(0).stdout
