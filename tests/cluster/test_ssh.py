"""Jobs on real hosts over ssh, at sites of many kinds."""

import hashlib
import os
import random
import shlex
import signal
import sys
from pathlib import Path

import pytest

from support import processes
from support.needs import need_hwloc, need_program
from support.programs import EXAMPLES, REPORT_AND_WAIT, python, script, send_modes_output, shell

WHERE = shell('echo "$PYRUN_RANK $PYRUN_NODE $(hostname)"')


def check_ranks_run_on_their_hosts(pyrun, count, **options):
    result = pyrun.ok(WHERE, **options)
    assert result.lines == [f"{rank} node{rank + 1:02} node{rank + 1:02}" for rank in range(count)]
    assert result.stderr == ""


def test_the_mpich_example_runs_on_4_hosts(cluster, mpich):
    result = cluster.one_rank_each(4).ok(mpich.compile(EXAMPLES / "send_modes.c"))
    assert result.stdout == send_modes_output(4)


def test_the_mpich_example_runs_on_32_hosts_with_a_fanout_of_4(make_cluster, mpich):
    pyrun = make_cluster(32).one_rank_each(32, "--fanout", 4, "--start-timeout", 200)
    result = pyrun.ok(mpich.compile(EXAMPLES / "send_modes.c"), timeout=240)
    assert result.stdout == send_modes_output(32)


def test_the_heads_own_host_needs_no_ssh(cluster):
    assert cluster.pyrun.ok("--ssh-command", "false", "-H", "head:1", WHERE).lines == [
        "0 head head"
    ]
    assert cluster.pyrun.ok("-H", "node01:1,head:1", WHERE).lines == [
        "0 node01 node01",
        "1 head head",
    ]


def test_each_daemon_starts_its_own_children(cluster, tmp_path):
    ssh = script(tmp_path / "ssh", f'hostname >>{tmp_path}/callers; exec ssh "$@"')
    check_ranks_run_on_their_hosts(cluster.one_rank_each(4, "--fanout", 2, "--ssh-command", ssh), 4)
    assert sorted((tmp_path / "callers").read_text().split()) == [
        "head",
        "head",
        "node01",
        "node03",
    ]


def test_stdin_output_signals_and_exits_travel_along_a_chain(cluster):
    data = random.Random(3).randbytes(5_000_000)
    program = python("""
        import hashlib
        signal.signal(signal.SIGUSR1, lambda *_: say(rank, "got SIGUSR1"))
        say(rank, hashlib.sha1(sys.stdin.buffer.read()).hexdigest())
        for number in range(20000): print("line", rank, number, file=sys.stderr)
        report()
        wait()
    """)
    job = cluster.one_rank_each(4, "--fanout", 1).start("--stdin", 3, program, input=data)
    pids = job.until_ranks_report(4)
    assert f"3 {hashlib.sha1(data).hexdigest()}" in job.stdout
    job.send_signal(signal.SIGUSR1)
    job.until_output("got SIGUSR1", 4)
    os.kill(pids[3], signal.SIGKILL)
    lines = job.finished().expect(137, "rank 3", "node04", "SIGKILL").stderr.splitlines()
    for rank in range(4):
        own = [line for line in lines if line.startswith(f"line {rank} ")]
        assert own[:20000] == [f"line {rank} {number}" for number in range(20000)]


def test_directory_environment_and_arguments_go_as_data(cluster, tmp_path):
    text = os.fsdecode(b'it\'s "$(exit 1)" `x` \\ !\n\xff')
    (tmp_path / text).mkdir()
    program = python("""
        print(ascii([os.path.basename(os.getcwd()), os.environ["odd.name"], sys.argv[1]]))
    """)
    result = cluster.one_rank_each(2).ok(program, text, cwd=tmp_path / text, env={"odd.name": text})
    assert result.lines == [ascii([text] * 3)] * 2


def test_variables_that_describe_our_own_host_stay_behind(cluster):
    program = shell('echo "${HOSTNAME-} ${SSH_AUTH_SOCK-}"')
    result = cluster.one_rank_each(1).ok(program, env={"HOSTNAME": "head", "SSH_AUTH_SOCK": "/a"})
    assert not {"head", "/a"} & set(result.stdout.split())


def test_what_a_hosts_login_sets_reaches_its_ranks_unless_the_caller_sets_it_too(cluster):
    cluster.write("node01", "bashrc", "export NCCL_SOCKET_IFNAME=ib0 CHOICE=hosts\n")
    program = shell('echo "$(hostname) ${NCCL_SOCKET_IFNAME-none} $CHOICE"')
    result = cluster.one_rank_each(2, "--fanout", 1).ok(program, env={"CHOICE": "callers"})
    assert result.lines == ["node01 ib0 callers", "node02 none callers"]


def test_check_looks_for_modules_where_a_hosts_login_points(cluster, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/of_the_host.py").touch()
    cluster.write("node01", "bashrc", f"export PYTHONPATH={tmp_path}/site OMP_NUM_THREADS=9999\n")
    pyrun, program = cluster.one_rank_each(1), ("-m", "of_the_host")
    pyrun.ok(program)
    assert "sets OMP_NUM_THREADS=9999" in pyrun.ok("--check", program).stdout


def test_gpus_that_a_host_does_not_show_count_if_its_login_lists_them(cluster):
    pyrun = cluster.one_rank_each(1, "--gpus-per-rank", 1)
    program, env = shell("echo $CUDA_VISIBLE_DEVICES"), {"CUDA_VISIBLE_DEVICES": 3}
    pyrun(program, env=env).expect(125, "in its own login")
    cluster.write("node01", "bashrc", "export CUDA_VISIBLE_DEVICES=2,3\n")
    assert pyrun.ok(program, env=env).stdout == "3\n"


def test_check_tells_of_a_logins_variables_and_of_a_grant_that_stays_behind(cluster):
    need_hwloc()
    gpus = Path(__file__).parents[1] / "mappers/gpus.xml"
    cluster.write("node01", "bashrc", f"export UCX_TLS=rc FI_PROVIDER=verbs HWLOC_XMLFILE={gpus}\n")
    env = {"UCX_TLS": "tcp", "LSB_JOBID": 7, "CUDA_VISIBLE_DEVICES": 0}
    shown = cluster.one_rank_each(1).ok("--check", "true", env=env).stdout
    facts = "adds FI_PROVIDER", "sets UCX_TLS otherwise", "-x CUDA_VISIBLE", "reached by ssh"
    assert [fact for fact in facts if fact not in " ".join(shown.split())] == []


def test_user_and_port_come_from_the_host_file(cluster, tmp_path):
    second_sshd = cluster.pyrun.under(cluster.enter("node02")).spawn(
        "/usr/sbin/sshd", "-De", "-p", 2222, "-o", "PidFile=none"
    )
    second_sshd.until_output("listening", stream="stderr")
    (tmp_path / "hosts").write_text("root@node01 slots=1\nnode02 slots=1 user=root port=2222\n")
    (tmp_path / "config").write_text("User nobody\nInclude /etc/ssh/ssh_config\n")
    flags = "--hostfile", "hosts", "--ssh-args", f"-F {tmp_path}/config"
    check_ranks_run_on_their_hosts(cluster.pyrun.using(flags), 2)
    second_sshd.until_output("Accepted publickey for root", stream="stderr")


@pytest.mark.parametrize("ending", ["{argv}", "sh -c {command}"])
def test_a_command_template_starts_daemons_without_ssh(cluster, ending):
    template = " ".join([*cluster.enter("{host}"), ending])
    check_ranks_run_on_their_hosts(cluster.one_rank_each(2, "--ssh-command", template), 2)


def test_a_wrapper_around_ssh_can_open_its_streams_by_name(cluster, tmp_path):
    wrapper = script(tmp_path / "login", 'set -e; echo in >/dev/stderr; ssh "$@" </dev/stdin')
    check_ranks_run_on_their_hosts(cluster.one_rank_each(2, "--ssh-command", wrapper), 2)


def test_remote_python_is_what_runs_the_daemons_and_scripts(cluster, tmp_path):
    wrapper = script(tmp_path / "python", f'echo "$(hostname)" >>{tmp_path}/ran; exec "$@"')
    pyrun = cluster.one_rank_each(2, "--remote-python", f"{wrapper} {sys.executable}")
    assert len(pyrun.ok(EXAMPLES / "hello.py").lines) == 2
    assert sorted((tmp_path / "ran").read_text().split()) == ["node01"] * 2 + ["node02"] * 2


def test_ship_sends_a_program_and_its_input_down_the_tree(cluster):
    cluster.clear_tmp()
    cluster.change(
        "head",
        "mkdir /run/own; cd /run/own; echo 42 >input; "
        "printf '#!/bin/sh\\necho $(hostname) $(cat $1)\\n' >solver; chmod +x solver",
        undo="rm -r /run/own",
    )
    pyrun = cluster.one_rank_each(3, "--fanout", 1).under("env", "-C", "/run/own")
    result = pyrun.ok("--ship", "solver", "--ship", "input", "./solver", "input")
    assert result.lines == ["node01 42", "node02 42", "node03 42"]
    cluster.until_empty()
    assert [cluster.run(node, "ls", "-A", "/run/tmp") for node in cluster.nodes] == [""] * 4


def test_login_noise_and_a_login_script_that_reads_stdin_do_no_harm(cluster):
    cluster.write("node01", "bashrc", "echo Welcome; printf 'no newline'; echo warning >&2\n")
    cluster.write("node02", "bashrc", "read -t 0.2 answer; seq 30000; printf '\\377\\0'; cd /\n")
    check_ranks_run_on_their_hosts(cluster.one_rank_each(2), 2)


@pytest.mark.parametrize("name", ["tcsh", "fish"])
def test_the_login_shell_may_be(cluster, tmp_path, name):
    others = [line for line in Path("/etc/passwd").read_text().splitlines() if line[:5] != "root:"]
    root = f"root:x:0:0:root:{tmp_path}:{need_program(name)}"
    (tmp_path / "passwd").write_text("\n".join([root, *others, ""]))
    for node in cluster.nodes[:2]:
        cluster.change(
            node, f"mount -n --bind {tmp_path}/passwd /etc/passwd", "umount -nl /etc/passwd"
        )
    assert cluster.run("head", "ssh", "node01", "echo $SHELL").strip().endswith(name)
    awkward = script(tmp_path / "py thon's!\\", f'exec {sys.executable} "$@"')
    pyrun = cluster.one_rank_each(2, "--fanout", 1, "--remote-python", shlex.quote(str(awkward)))
    check_ranks_run_on_their_hosts(pyrun, 2)


def test_hosts_whose_own_names_resolve_to_127_0_1_1_work(cluster):
    table = (cluster.folder / "hosts").read_text()
    for host in "head", "node01":
        cluster.write(host, "hosts", table.replace(cluster.address(host) + " ", "127.0.1.1 "))
    check_ranks_run_on_their_hosts(cluster.one_rank_each(2, "--fanout", 1), 2)


def test_a_head_with_several_addresses_of_which_some_are_dead_works(cluster):
    cluster.change(
        "head", "ip address add 10.77.0.253/24 dev eth0", "ip address del 10.77.0.253/24 dev eth0"
    )
    cluster.change(
        "head",
        "ip link add docker0 up type bridge; ip address add 10.78.0.1/24 dev docker0",
        undo="ip link del docker0",
    )
    # The address that every guess would pick is the one that never answers.
    cluster.firewall("head", f"ip daddr {cluster.address('head')} drop")
    check_ranks_run_on_their_hosts(cluster.one_rank_each(2), 2)


def test_port_range_gets_through_a_firewall(cluster):
    for host in "head", "node01":
        cluster.firewall(host, "tcp dport != 50000-50003 drop")
    pyrun = cluster.one_rank_each(2, "--fanout", 1, "--port-range", "50000-50003")
    first = pyrun.start(REPORT_AND_WAIT)
    first.until_ranks_report(2)
    check_ranks_run_on_their_hosts(pyrun, 2)  # Beside a job that holds a port of the range.


def test_a_port_range_that_is_used_up_is_named(cluster):
    pyrun = cluster.one_rank_each(1, "--port-range", "50000-50000")
    holder = (
        "import socket, time; s = socket.create_server(('', 50000)); print('up'); time.sleep(600)"
    )
    cluster.pyrun.spawn(sys.executable, "-uc", holder).until_output("up")
    pyrun("true").expect(125, "--port-range", "head")


@pytest.mark.parametrize("choice", ["eth0:1", "10.77.0.248/30"])
def test_interface_chooses_the_network(cluster, choice):
    address = "10.77.0.250/24 dev eth0"
    cluster.change("head", f"ip address add {address} label eth0:1", f"ip address del {address}")
    job = cluster.one_rank_each(1, "--interface", choice).start(REPORT_AND_WAIT)
    job.until_ranks_report(1)
    links = cluster.run("node01", "ss", "-Htn", "state", "established", "sport != :22")
    assert [line.split()[-1].rpartition(":")[0] for line in links.splitlines()] == ["10.77.0.250"]
    assert all("10.77.0.250" in address for address, _ in cluster.listening("head"))


def test_an_interface_that_does_not_exist_is_named_beside_those_that_do(cluster):
    cluster.one_rank_each(1, "--interface", "ib7")("true").expect(125, "ib7", "eth0")


def test_a_daemon_outlives_the_ssh_that_started_it(cluster):
    job = cluster.one_rank_each(2).start(python("report(); wait_for('go')"))
    job.until_ranks_report(2)
    processes.kill(pid for _, pid, command in cluster.processes("head") if command[:4] == "ssh ")
    job.until(lambda: "sshd" not in str(cluster.processes("node01")), "the login to end")
    (cluster.pyrun.cwd / "go").touch()
    job.finished().expect(0)


def test_each_node_binds_by_its_own_topology(cluster, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    choose = f"case $(hostname) in node01) cpu={cpus[-1]};; *) cpu={cpus[0]};; esac"
    wrapper = script(tmp_path / "python", f'{choose}; exec taskset -c $cpu {sys.executable} "$@"')
    pyrun = cluster.one_rank_each(3, "--fanout", 1, "--remote-python", wrapper)
    result = pyrun.ok("--bind-to", "hwthread", python("say(rank, *os.sched_getaffinity(0))"))
    assert result.lines == [f"0 {cpus[-1]}", f"1 {cpus[0]}", f"2 {cpus[0]}"]
