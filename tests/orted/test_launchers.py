import shutil
import subprocess

import pytest

from pyrun.orted.launchers import LaunchRequest
from pyrun.orted.launchers.slurm import Slurm
from pyrun.orted.launchers.slurm_gpus import parse_grants
from pyrun.orted.launchers.ssh import Ssh, quote
from pyrun.protocol.hostlist import expand
from pyrun.protocol.placement import Host
from pyrun.protocol.settings import UniverseSettings
from support.needs import need


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh", "fish"])
def test_every_login_shell_reads_a_quoted_word_back(shell, tmp_path):
    need(shutil.which(shell), f"{shell} is not installed")
    word = '/my env/it\'s $HOME `x` !1 a\\\\b "[0]" ;end\\'
    line = f"exec /usr/bin/printf %s {quote(word)}"
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    assert subprocess.check_output([shell, "-c", line], text=True, env=env) == word


def argv_for(host, **settings):
    request = LaunchRequest([host], UniverseSettings(**settings), {})
    return Ssh().commands(request, ["python", "-c", "x y"])[0].argv


def test_the_hosts_own_login_comes_before_the_users_arguments_and_ours():
    argv = argv_for(Host("fir", user="kim", port=2222), ssh_args=["-p", "22"])
    assert argv[:7] == ["ssh", "-l", "kim", "-p", "2222", "-p", "22"]
    assert argv[-3:] == ["--", "fir", "exec 'python' '-c' 'x y'"]


def test_a_template_takes_the_daemon_as_words_or_as_one_line():
    words = argv_for(Host("pod"), ssh_command=["kubectl", "exec", "-i", "{host}", "--", "{argv}"])
    assert words == ["kubectl", "exec", "-i", "pod", "--", "python", "-c", "x y"]
    line = argv_for(Host("pod"), ssh_command=["run", "--on={host}", "sh", "-c", "{command}"])
    assert line == ["run", "--on=pod", "sh", "-c", "exec 'python' '-c' 'x y'"]


def test_only_our_own_jobs_gpus_are_read_from_scontrol():
    listing = (
        "JobId=7 ArrayJobId=7 NumNodes=3   Nodes=n[1-2] CPU_IDs=0-1 Mem=0 GRES=gpu:a100:2(IDX:0,3)"
        "   Nodes=n3 CPU_IDs=0 Mem=0 GRES=   MinCPUsNode=1\n"
        "JobId=8 ArrayJobId=7   Nodes=n1 CPU_IDs=2 Mem=0 GRES=gpu:1(IDX:1)\n"
        "JobId=9 HetJobId=7   Nodes=n4 CPU_IDs=2 Mem=0 GRES=gpu:1(IDX:1),nic:1(IDX:0)\n"
    )
    assert parse_grants(listing, "7") == {
        "n1": "gpu:a100:2",
        "n2": "gpu:a100:2",
        "n4": "gpu:1,nic:1",
    }


@pytest.mark.parametrize("hosts", ["n[01-16]-ib", "r[1-8]n1", "node[01-16]"])
def test_srun_gets_a_host_list_that_slurm_can_read(hosts, tmp_path):
    need(shutil.which("scontrol"), "Slurm is not installed")
    names = expand(hosts)
    environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": ",".join(names)}
    request = LaunchRequest(list(map(Host, names)), UniverseSettings(), environ)
    [command] = Slurm().commands(request, ["daemon"])
    (tmp_path / "slurm.conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    show = [shutil.which("scontrol"), "show", "hostnames", command.argv[-2]]
    env = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    assert subprocess.check_output(show, text=True, env=env).split() == names
