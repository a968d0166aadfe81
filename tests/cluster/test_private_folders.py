"""--ship and --fetch between hosts that share neither the caller's directory nor TMPDIR."""

import signal

import pytest

from support.programs import shell
from support.runner import BIN

HOME = "/run/own"


@pytest.fixture
def small(cluster):
    """`small(host, folder, size)` gives a host a file system of that size."""

    def mount(host, folder, size, options="rw"):
        script = f"mkdir -p {folder}; mount -t tmpfs -o size={size},{options} tmpfs {folder}"
        cluster.change(host, script, undo=f"umount {folder}")

    return mount


def at_home(cluster, size="200m"):
    script = f"mkdir {HOME}; mount -t tmpfs -o size={size} tmpfs {HOME}; echo 42 >{HOME}/input"
    cluster.change("head", script, undo=f"umount {HOME}; rmdir {HOME}")
    cluster.clear_tmp()
    return cluster.pyrun.under("env", "-C", HOME)


def sh(cluster, host, script):
    return cluster.run(host, "sh", "-ec", script).strip()


def test_a_folder_goes_down_a_chain_of_hosts_and_the_results_come_back(cluster):
    pyrun = at_home(cluster).using("-H", cluster.hosts(3), "-ppn", 1, "--fanout", 1)
    sh(cluster, "head", f"mkdir {HOME}/data; head -c 34M /dev/urandom >{HOME}/data/mesh")
    script = "md5sum <data/mesh >sum; mkdir out; head -c 3M data/mesh >out/$(hostname); exit 3"
    pyrun("--keep-going", "--ship", "data", shell(script)).expect(3, "Fetched 6 files")
    for node in cluster.nodes[:3]:
        sh(cluster, "head", f"cd {HOME}; md5sum <data/mesh | cmp - sum.{node}")
        sh(cluster, "head", f"cd {HOME}; head -c 3M data/mesh | cmp - out/{node}")
        assert sh(cluster, node, f"ls -A /run/tmp; ! test -e {HOME}") == ""


def test_with_fetch_a_directory_of_the_same_name_is_not_taken_for_the_callers(cluster):
    pyrun = at_home(cluster).using("-H", "head,node01", "-ppn", 1, "--ship", "input")
    cluster.change("node01", f"mkdir {HOME}", undo=f"rm -r {HOME}")
    assert pyrun.ok("pwd").lines == [HOME, HOME]
    pyrun.ok("--fetch", "*", shell("cp input $(hostname)"))
    assert sh(cluster, "head", f"cd {HOME}; cat head node01").split() == ["42", "42"]


def test_a_full_disk_on_a_host_fails_the_start_and_check_knows(cluster, small):
    pyrun = at_home(cluster).using("-H", cluster.hosts(2), "-ppn", 1, "--ship", ".")
    sh(cluster, "head", f"cd {HOME}; truncate -s 2M mesh; cp /bin/true solver")
    small("node01", "/run/tmp", "9m", "noexec")
    small("node02", "/run/tmp", "1m")
    pyrun("true").expect(125, "node02", "/run/tmp has only 1 MiB free")
    said = pyrun("--check", "./solver").expect(125).stdout
    assert "node01: /run/tmp is mounted noexec" in said and "node02: /run/tmp has only" in said
    assert [sh(cluster, node, "ls -A /run/tmp") for node in cluster.nodes[:2]] == ["", ""]


def test_what_a_rank_wrote_before_its_disk_was_full_comes_back(cluster, small):
    pyrun = at_home(cluster)
    small("node01", "/run/tmp", "1m")
    pyrun("-H", "node01:1", "--fetch", "*", shell("cat /dev/zero >out")).expect(1, "Fetched 1 file")
    assert sh(cluster, "head", f"stat -c %s {HOME}/out") == str(1 << 20)


@pytest.mark.parametrize("lack", ["size=1m", "size=9m,nr_inodes=4"])
def test_with_a_full_disk_at_home_the_files_stay_on_their_host(cluster, lack):
    pyrun = at_home(cluster, lack.removeprefix("size="))
    program = shell("echo 1 >small; head -c 2M /dev/zero >input")
    result = pyrun("-H", "node01:1", "--ship", "input", program)
    result.expect(125, "On node01: Did not fetch 1 file (2 MiB)", "kept in /run/tmp/pyrun-ship-")
    assert sh(cluster, "head", f"cd {HOME}; ls -A; cat *").split() == ["input", "small", "42", "1"]
    assert sh(cluster, "node01", "stat -c %s /run/tmp/pyrun-ship-*/*") == str(2 << 20)


def test_a_host_that_is_cut_off_keeps_its_files_and_the_others_bring_theirs(cluster):
    pyrun = at_home(cluster).using("-H", cluster.hosts(2), "-ppn", 1, "--heartbeat-timeout", 4)
    job = pyrun.start("--ship", "input", shell("cp input $(hostname); echo up; exec sleep 600"))
    job.until_output("up", 2)
    cluster.cut("node02")
    job.finished().expect(125, "On node01: Fetched 1 file")
    [name] = job.until_output(r"On node02: .* kept in \$TMPDIR/(\S+)", stream="stderr")
    cluster.heal("node02")
    cluster.until_empty()
    assert sh(cluster, "head", f"cat {HOME}/node01") == "42"
    assert sh(cluster, "node02", f"cd /run/tmp/{name}; ls; cat *").split() == ["node02", "42"]


@pytest.mark.parametrize("way", ["down", "up"])
def test_ctrl_c_does_not_wait_behind_the_files_on_a_slow_link(cluster, way):
    """At this rate the file would take longer than a test may."""
    pyrun = at_home(cluster).using("-H", "node01:1", "--heartbeat-timeout", 4)
    sender, receiver = ("head", "node01") if way == "down" else ("node01", "head")
    slow = "tc qdisc add dev eth0 root tbf rate 1mbit burst 16k limit 32m"
    cluster.change(sender, slow, undo="tc qdisc delete dev eth0 root")
    sh(cluster, "head", f"truncate -s {30 if way == 'down' else 0}M {HOME}/input")
    job = pyrun.start("--ship", "input", "truncate", "-s", "30M", "result")
    partial = f"find /run/tmp {HOME} -name '.pyrun-partial*' -size +200k 2>/dev/null || true"
    job.until(lambda: sh(cluster, receiver, partial))
    job.send_signal(signal.SIGINT)
    job.finished(15).expect(130)
    assert sh(cluster, "head", f"ls -A {HOME}") == "input"
    left = sh(cluster, "node01", "find /run/tmp -type f -printf '%f %s'")
    assert left == ("" if way == "down" else f"result {30 << 20}")


def test_a_client_on_another_host_than_the_head_ships_and_fetches(cluster, tmp_path):
    pyrun, contact = at_home(cluster), tmp_path / "contact.json"
    sh(cluster, "head", f"truncate -s 1M {HOME}/input")
    serving = cluster.pyrun.under()
    serving.prefix = cluster.enter("node01")
    head = serving.spawn(BIN / "pyorted", "serve", "--contact-file", contact)
    head.until(contact.exists)
    pyrun.ok("--universe", contact, "-n", 1, "--ship", "input", shell("wc -c <input >size"))
    head.send_signal(signal.SIGTERM)
    head.finished()
    assert sh(cluster, "head", f"cat {HOME}/size") == str(1 << 20)


def test_results_come_back_when_slurm_ends_the_step(slurm):
    pyrun = at_home(slurm).under("salloc", "-N2")
    # The trap starts no process, which Slurm's signal could reach too.
    script = """
        trap 'echo 42 >$PYRUN_NODE; exit' TERM; echo up $SLURM_JOB_ID
        while :; do sleep 1 & wait; done
    """
    job = pyrun.start("-ppn", 1, "--ship", "input", shell(script))
    number = job.until_output(r"up (\d+)", 2)[0]
    slurm.run("head", "scancel", "--signal=TERM", number)
    assert "Fetched 2 files" in job.finished().stderr, repr(job.so_far())
    assert sh(slurm, "head", f"cat {HOME}/node01 {HOME}/node02").split() == ["42", "42"]
