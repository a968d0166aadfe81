"""Debuggers and progress bars on other hosts, from one terminal."""

import re

from support import copies
from support.programs import python
from support.terminals import GDB, PDB, SIZE, attach, enter, native_program, screen
from support.waiting import until

STOPS = python("""
    import socket
    if rank: breakpoint()
    say("done", rank)
""")


def test_ranks_on_a_chain_of_hosts_take_turns(cluster):
    job = cluster.one_rank_each(3, "--fanout", 1).start(STOPS, terminal=SIZE)
    for turn in 1, 2:
        rank, host = job.until_output(r"Rank (\d) on (\S+) is at a breakpoint", turn)[-1]
        job.until_output(rf"\[rank {rank}\] " + PDB)
        enter(job, "p socket.gethostname()\r", f"'{host}'")
        job.write("c\r")
    assert job.finished().expect(0).stdout.count("done ") == 3


def test_post_mortem_on_another_host(cluster):
    program = python("1 / (rank - 1); wait()")
    job = cluster.one_rank_each(2).start("--post-mortem", program, terminal=SIZE)
    job.until_output(r"\[rank 1\] " + PDB)
    job.write("q\r")
    assert "rank 1 on node02" in job.finished().expect(1).stdout


def test_a_host_that_is_lost_gives_the_terminal_back(cluster):
    job = cluster.one_rank_each(2).start(STOPS, terminal=SIZE)
    job.until_output(PDB)
    copies.crash(cluster, "node02")
    assert "lost node02" in job.finished().expect(125).stdout


def test_each_copy_has_the_breakpoints_of_its_own_ranks(cluster):
    flags = "--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "node01", "--master-port", 29511
    first, second = (
        copies.on(cluster, host).start(
            flags, "--node-rank", number, "--no-python", STOPS, terminal=SIZE, env=copies.SECRET
        )
        for number, host in enumerate(["node01", "node02"])
    )
    second.until_output(PDB)
    second.write("c\r")
    assert "done 1" in second.finished().expect(0).stdout
    assert "Pdb" not in first.finished().expect(0).stdout


def test_gdb_on_several_hosts(cluster, tmp_path):
    job = cluster.one_rank_each(2).start("--gdb", native_program(tmp_path), terminal=SIZE)
    job.until_output(GDB)
    enter(job, "break compute\rrun\r", r"\[0-1\]\s+Breakpoint \d, compute")
    enter(job, "shell hostname\r", r"\[0\] node01\s+\[1\] node02")
    (tmp_path / "go").touch()
    job.write("continue\r")
    job.finished().expect(0)


def test_attach_to_a_rank_on_another_host(cluster, tmp_path):
    job = cluster.one_rank_each(2).start(native_program(tmp_path))
    job.until_ranks_report(2)
    [universe] = re.findall(r"\b\d+\.[0-9a-f]{4}\b", cluster.pyrun.pyorted("ps").stdout)[:1]
    gdb = attach(cluster.pyrun, universe, 1)
    gdb.until_output(r"node02[\s\S]*" + GDB)
    enter(gdb, "continue\r", "Continuing")
    enter(gdb, "\x03", "SIGINT, Interrupt")
    enter(gdb, "quit\r", "Quit anyway")
    gdb.write("y\r")
    gdb.finished().expect(0)
    (tmp_path / "go").touch()
    job.finished().expect(0)


def test_bars_of_several_hosts(cluster):
    program = python("""
        from tqdm import trange
        for _ in trange(5, desc=f"rank {rank}", position=rank): time.sleep(0.11)
    """)
    result = cluster.one_rank_each(3).start(program, terminal=SIZE).finished().expect(0)
    bars = sorted(line for line in screen(result.stdout_bytes) if "%" in line)
    assert [(line[:12], len(line)) for line in bars] == [(f"rank {r}: 100%", 79) for r in range(3)]


def test_a_batch_job_says_how_to_attach_from_the_login_node(slurm, tmp_path):
    line = slurm.pyrun.line(STOPS)
    slurm.pyrun.run("sbatch", "-N2", "-n2", "-o", "log", "--wrap", line).expect(0)
    log = tmp_path / "log"
    command = until(
        lambda: log.exists() and re.search(r"pyorted attach --slurm-job .*", log.read_text()),
        "the way to attach",
    )[0]
    pdb = slurm.pyrun.spawn(command.split(), terminal=SIZE)
    pdb.until_output(r"\[rank 1\] " + PDB)
    pdb.write("c\r")
    pdb.finished().expect(0)
    until(lambda: "done 1" in log.read_text(), "the rank to go on")
    slurm.until_empty()
