"""ssh as sites set it up, under Debian's OpenSSH and conda-forge's: client and gateway alike."""

import os
import shutil
from pathlib import Path

import pytest

from support.needs import need
from support.programs import python, shell

NEWEST = Path(__file__).parents[2] / "build/conda/openssh/bin"
GATEWAY = "node04"
JUMP = f"ProxyJump {GATEWAY}:2222"
PROXY = f"ProxyCommand ssh -F config -p 2222 -W %h:%p {GATEWAY}"


class Site:
    def __init__(self, cluster, ssh, sshd):
        self.cluster, self._sshd = cluster, sshd
        self.pyrun = cluster.one_rank_each(3, "--ssh-args", "-F config", "--start-timeout", 200)
        self.pyrun.env["PATH"] = f"{os.path.dirname(ssh)}:{self.pyrun.env['PATH']}"

    def configure(self, everywhere="", for_nodes=""):
        (self.pyrun.cwd / "config").write_text(
            f"{everywhere}\nGlobalKnownHostsFile /etc/ssh/ssh_known_hosts\n"
            f"Include /etc/ssh/ssh_config\nHost node01 node02 node03\n{for_nodes}\n"
        )

    def gateway(self, *options, host=GATEWAY):
        words = [word for option in ("PidFile=none", *options) for word in ("-o", option)]
        sshd = self.pyrun.under(self.cluster.enter(host)).spawn(
            self._sshd, "-Def", "/etc/ssh/sshd_config", "-p", 2222, words
        )
        sshd.until_output("listening", stream="stderr")
        return sshd

    def ssh(self, *words):
        return self.pyrun.spawn("ssh", "-F", "config", words)


@pytest.fixture(params=["debian", "newest"])
def site(request, cluster):
    if request.param == "debian":
        return Site(cluster, shutil.which("ssh"), "/usr/sbin/sshd")
    need(NEWEST.exists(), f"`micromamba create -c conda-forge -p {NEWEST.parent} openssh` first")
    os.makedirs("/var/empty", exist_ok=True)  # Where that sshd confines a login.
    return Site(cluster, NEWEST / "ssh", NEWEST / "sshd")


@pytest.mark.parametrize(
    ("everywhere", "for_nodes"),
    [("", JUMP), ("LogLevel QUIET", JUMP), ("LogLevel QUIET", PROXY)],
    ids=["jump", "quiet jump", "quiet proxy"],
)
def test_hosts_behind_a_gateway_that_takes_one_login_at_a_time(site, everywhere, for_nodes):
    gateway = site.gateway("MaxStartups=1", "LogLevel=VERBOSE")
    site.configure(everywhere, for_nodes)
    result = site.pyrun.ok("hostname")
    assert (result.lines, result.stderr) == (site.cluster.nodes[:3], "")
    assert gateway.stderr.count("Accepted publickey") == 3


def test_a_host_that_others_keep_busy_is_tried_until_it_has_room(site):
    sshd = site.gateway("MaxStartups=1", "LogLevel=VERBOSE", host="node01")
    site.configure("LogLevel QUIET", "Port 2222")
    hold = "exec 3<>/dev/tcp/node01/2222; head -1 <&3; until [ -e go ]; do sleep 0.05; done"
    site.pyrun.spawn("bash", "-c", hold).until_output("SSH-2.0")
    job = site.cluster.one_rank_each(1, "--ssh-args", "-F config").start("hostname")
    sshd.until_output("drop connection", 2, stream="stderr")
    (site.pyrun.cwd / "go").touch()
    assert job.finished().expect(0).lines == ["node01"]


@pytest.mark.parametrize(
    ("everywhere", "for_nodes", "cause"),
    [
        ("", JUMP, "Permission denied"),
        ("LogLevel QUIET", JUMP, "Permission denied"),
        ("LogLevel QUIET", PROXY, "closed before a login"),
    ],
    ids=["jump", "quiet jump", "quiet proxy"],
)
def test_a_login_that_the_gateway_rejects_is_not_repeated(site, everywhere, for_nodes, cause):
    gateway = site.gateway("AuthorizedKeysFile=none", "LogLevel=VERBOSE")
    site.configure(everywhere, for_nodes)
    result = site.pyrun("true").expect(125, "node[01-03]", cause)
    assert "debug1" not in result.stderr
    assert gateway.stderr.count("Connection from") == 3


def test_a_host_that_the_gateway_cannot_reach_is_named_at_once(site):
    gateway = site.gateway()
    site.configure("LogLevel QUIET", f"{JUMP}\nPort 5")
    site.pyrun("true").expect(125, "node[01-03]", "Connection refused")
    assert gateway.stderr.count("Accepted publickey") == 3


def test_text_before_a_servers_version_does_not_get_a_failed_command_repeated(site):
    gateway = site.gateway()
    inner = PROXY.removeprefix("ProxyCommand ")
    site.configure(for_nodes=f"ProxyCommand sh -c 'echo Authorized use only; exec {inner}'")
    site.pyrun("--remote-python", "/no/such/python", "true").expect(125, "/no/such/python")
    assert gateway.stderr.count("Accepted publickey") == 3


def test_a_remote_command_needs_no_flag(site):
    site.configure("RemoteCommand tmux\nRequestTTY force")
    assert site.pyrun.ok("hostname").lines == site.cluster.nodes[:3]


SHARED = "ControlMaster auto\nControlPath /run/tmp/master-%h"
UNTIL_DONE = "echo in; until [ -e {}/done ]; do sleep 0.05; done; echo whole"


def check_a_session_outlasts_a_job(site, host):
    cwd = site.pyrun.cwd
    job = site.pyrun.start(python("report(); wait_for('go')"))
    job.until_ranks_report(3)
    session = site.ssh(host, UNTIL_DONE.format(cwd))
    session.until_output("in")
    (cwd / "go").touch()
    job.finished().expect(0)
    (cwd / "done").touch()
    assert session.finished().expect(0).stdout == "in\nwhole\n"


def test_a_session_that_begins_during_a_job_outlasts_it(site):
    site.configure(SHARED)
    check_a_session_outlasts_a_job(site, "node01")


def test_a_gateways_persistent_master_outlasts_the_job_that_opened_it(site):
    site.configure(f"{SHARED}\nControlPersist 60", f"ProxyJump {GATEWAY}")
    check_a_session_outlasts_a_job(site, GATEWAY)
    site.ssh("-O", "exit", GATEWAY).finished().expect(0)


def test_the_users_master_is_used_and_left_open(site):
    """With a second factor, that is the only way in."""
    sshd = site.gateway(host="node01")
    site.configure(SHARED, "Port 2222")
    session = site.ssh("node01", UNTIL_DONE.format(site.pyrun.cwd))
    session.until_output("in")
    site.cluster.one_rank_each(1, "--ssh-args", "-F config").ok(shell("true"))
    (site.pyrun.cwd / "done").touch()
    assert session.finished().expect(0).stdout == "in\nwhole\n"
    assert sshd.stderr.count("Accepted publickey") == 1
