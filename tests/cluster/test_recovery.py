"""Across real hosts: failure reports, less noise, and restarts after a host is lost."""

import json

from support.programs import EXAMPLES, REPORT, python, shell

WAITS_AT_FIRST = shell(f"""
    [ $PYRUN_RESTART_COUNT = 0 ] && {{ {REPORT}; exec sleep 600; }}
    echo "again on $PYRUN_NODE"
""")


def crash(cluster, host):
    cluster.cut(host)  # Or the order in which its processes die would show.
    cluster.crash(host)
    cluster.heal(host)


def second_attempt(result):
    return [line.removeprefix("again on ") for line in result.lines if line.startswith("again")]


def test_an_exception_on_another_host_ends_an_mpi_job_and_is_reported(cluster, mpich, tmp_path):
    code = """
        from mpi4py import MPI
        say("ready")
        MPI.COMM_WORLD.barrier()
        if rank == 2: raise ValueError("no mesh")
        MPI.COMM_WORLD.barrier()
    """
    pyrun = cluster.one_rank_each(3, "--fanout", 1, "--grace", 600, "--report", "out.json")
    result = pyrun("--collate", "--output-ranks", "0-1", "-v", python(code, mpich.python))
    result.expect(1, "rank 2 on node03", "| ValueError: no mesh", "by ssh", "3 daemons are up")
    result.expect(1, "stopped ranks 0-1 on node[01-02]")
    assert result.stdout == "--- ranks 0-1 on node[01-02] ---\nready\n"
    ranks = json.loads((tmp_path / "out.json").read_text())["ranks"]
    assert [(each["host"], each["state"]) for each in ranks] == [
        ("node01", "stopped"),
        ("node02", "stopped"),
        ("node03", "failed"),
    ]


def test_the_cause_is_what_happened_first_though_its_news_comes_last(cluster, tmp_path):
    program = shell(f"""
        {REPORT}; until [ -e go$PYRUN_RANK ]; do sleep 0.02; done
        exit $((PYRUN_RANK + 10))
    """)
    job = cluster.one_rank_each(2, "-v", "--heartbeat-timeout", 600).start(program)
    pids = job.until_ranks_report(2)
    cluster.cut("node02")
    (tmp_path / "go1").touch()
    job.until(lambda: pids[1] not in [pid for _, pid, _ in cluster.processes("node02")])
    (tmp_path / "go0").touch()
    job.until_output("node01 tells of a failure", stream="stderr")
    cluster.heal("node02")
    job.finished().expect(11, "pyrun: rank 1 on node02", "later, rank 0 on node01")


def test_the_checkpointing_example_survives_a_crashed_host(cluster, tmp_path):
    pyrun = cluster.one_rank_each(3, "-np", 2, "--max-restarts", 1, "--report", "out.json")
    job = pyrun.start(EXAMPLES / "checkpoint.py", "state.json")
    job.until((tmp_path / "state.json").exists)
    crash(cluster, "node01")
    result = job.finished().expect(0, "lost node01, with rank 0", "2 ranks on node[02-03]")
    first, second, answer = result.stdout.splitlines()
    assert first.startswith("Attempt 0 starts at 0 ")
    assert second.startswith("Attempt 1") and " at 0 " not in second
    assert answer == "There are 78498 primes below 1000000"
    [earlier] = json.loads((tmp_path / "out.json").read_text())["earlier_attempts"]
    assert earlier["ranks"][0]["state"] == "lost"


def test_without_a_count_the_job_shrinks_to_the_hosts_that_are_left(cluster):
    # node04 is reached through node03, and has to find its own way back to the head.
    job = cluster.one_rank_each(4, "--fanout", 2, "--max-restarts", 1).start(WAITS_AT_FIRST)
    job.until_ranks_report(4)
    crash(cluster, "node03")
    assert second_attempt(job.finished().expect(0)) == ["node01", "node02", "node04"]


def test_a_job_that_no_longer_fits_says_why(cluster):
    job = cluster.pyrun.start(
        "-H", "node01:1,node02:1", "-np", 2, "--max-restarts", 1, WAITS_AT_FIRST
    )
    job.until_ranks_report(2)
    crash(cluster, "node02")
    job.finished().expect(125, "lost node02", "cannot restart without node02", "slot")


def test_a_silently_cut_host_is_replaced_by_a_spare(cluster):
    pyrun = cluster.one_rank_each(3, "-np", 2, "--max-restarts", 1, "--heartbeat-timeout", 4)
    job = pyrun.start(WAITS_AT_FIRST)
    job.until_ranks_report(2)
    cluster.cut("node02")
    assert second_attempt(job.finished().expect(0)) == ["node01", "node03"]
    cluster.crash("node02")  # Its sshd would wait for the lost connection for hours.
