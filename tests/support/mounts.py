"""Runners whose commands see made-up files of the kernel's."""

import os

from .needs import need

_QUOTA = """
    mount -n -t tmpfs tmpfs /sys/fs/cgroup; mkdir /sys/fs/cgroup/cpu
    echo 50000 100000 >/sys/fs/cgroup/cpu.max
    echo 50000 >/sys/fs/cgroup/cpu/cpu.cfs_quota_us
    echo 100000 >/sys/fs/cgroup/cpu/cpu.cfs_period_us
"""


def with_mounts(pyrun, script):
    need(os.geteuid() == 0, "a mount namespace needs root")
    return pyrun.under("unshare", "--mount", "sh", "-ec", f'{script}\nexec "$@"', "sh")


def with_quota_of_one_cpu(pyrun):
    need(len(os.sched_getaffinity(0)) > 1, "a quota of one CPU means nothing on one")
    return with_mounts(pyrun, _QUOTA)
