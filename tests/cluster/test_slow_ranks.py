"""Finding the slow rank from one terminal of 80 columns, with the ranks on other hosts."""

import re
import signal

from support.batch import Batch
from support.imbalance import IN_C, IN_PYTHON, named, speedscope, usage_in
from support.programs import python
from support.runner import BIN
from support.waiting import until

SCREEN = 24, 80


def plain(text):
    """Without colours, and without the line of progress that was erased."""
    return re.sub(r".*\r\x1b\[K|\x1b\[[\d;]*m|\r", "", text)


def test_the_summary_and_the_profile_name_a_python_rank_and_its_line(cluster, openmpi, tmp_path):
    (tmp_path / "solver.py").write_text(IN_PYTHON)
    tools = "--summary", "--report", "report", "--profile-to", "profile.json"
    done = cluster.one_rank_each(3, *tools).ok(openmpi.python, "solver.py", terminal=SCREEN)
    screen = plain(done.stdout)
    assert max(map(len, screen.splitlines())) <= 80
    assert re.search(r"Slow: +rank 1 on node02 worked", screen)
    assert re.search(r"Working +[▁-█]{40} up to", screen)
    assert re.search(r"\(rank 1\)  solver.py:6 in relax", screen)
    assert "The others seem to wait there for it." in " ".join(screen.split())
    assert named(usage_in(tmp_path / "report"), "work") == [1]
    profiles = speedscope(tmp_path / "profile.json")
    assert profiles["rank 1 on node02"]["relax"] > profiles["rank 2 on node03"].get("relax", 0)


def test_top_shows_the_slow_rank_of_a_c_program_as_it_runs(cluster, mpich):
    job = cluster.one_rank_each(2).start(mpich.compile(IN_C), "works", 10**6, 5)
    job.until_ranks_report(2)
    top = cluster.pyrun.spawn(BIN / "pyorted", "top", "--ranks", job.pid, terminal=SCREEN)
    top.until_output(r"Slow: rank 1 on node02 worked[\s\S]*MPI%[\s\S]* node01 +running")
    top.write("q")
    top.finished().expect(0)
    job.send_signal(signal.SIGTERM)
    job.finished()


def test_a_batch_job_that_is_cancelled_leaves_its_summary_and_its_profile(make_cluster, tmp_path):
    site = make_cluster(4, slurm=True)
    program = python("time.sleep(2); report(); wait()")
    line = site.pyrun.line("--summary", "--profile-to", "profile.json", program)
    batch = Batch(site.pyrun, ["-N2"], f"exec {line}")
    batch.until_output(" pid ", 2)
    site.run("head", "scancel", batch.id)
    log = batch.until_output("The profile is in")
    assert "Summary of 2 ranks" in log and "\x1b" not in log
    assert len(speedscope(tmp_path / "profile.json")) == 3
    until(lambda: not site.run("head", "squeue", "-h"), "an empty queue")
