"""What is said of a SIGKILL, given what the kernel's files hold."""

import pytest

from pyrun.orted.diagnose import oom
from pyrun.orted.system import procfs

VICTIM = b"3,912,5521,-;Memory cgroup out of memory: Killed process 4242 (solver) total-vm:9kB\n"


@pytest.fixture
def kernel(monkeypatch):
    files, log = {"/proc/vmstat": "pgfault 7\noom_kill 3\nthp_fault 0\n"}, []
    monkeypatch.setattr(procfs, "read", lambda path: files.get(path, ""))
    monkeypatch.setattr(oom, "_kernel_log", lambda: log)
    return files, log


def test_a_killer_that_has_not_struck_is_ruled_out(kernel):
    assert "nor by the kernel's" in oom.explain_sigkill(4242, 3)[0]
    assert oom.explain_sigkill(0, 3) == ("", "")


def test_a_kernel_that_does_not_count_rules_nothing_out(kernel):
    kernel[0].clear()
    assert oom.explain_sigkill(4242, -1) == ("It was not sent by pyrun.", "")


def test_the_count_makes_it_probable_and_the_log_certain(kernel):
    assert oom.explain_sigkill(4242, 2)[0].startswith("It probably ran out of memory")
    kernel[1].append(VICTIM)
    assert oom.explain_sigkill(424, 2)[0].startswith("It probably ran out of memory")
    detail, remedy = oom.explain_sigkill(4242, 2)
    assert detail.startswith("It ran out of memory") and "fewer ranks" in remedy


@pytest.mark.parametrize(
    ("line", "folder", "name", "unlimited"),
    [
        ("0::/job/step", "", "memory.max", "max"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "9223372036854771712"),
    ],
)
def test_the_lowest_limit_of_the_cgroups_is_named(kernel, line, folder, name, unlimited):
    kernel[0].update(
        {
            "/proc/self/cgroup": f"1:cpu:/\n{line}\n",
            f"/sys/fs/cgroup/{folder}/job/{name}": f"{2 << 30}\n",
            f"/sys/fs/cgroup/{folder}/job/step/{name}": f"{unlimited}\n",
        }
    )
    assert "2,048 MiB" in oom.explain_sigkill(4242, 2)[0]
