"""The CPU quota of this process's cgroup: Kubernetes' CPU limit, `docker --cpus`, CPUQuota=.

A quota leaves every CPU in the affinity mask. A group that has spent it stands still until the
next period, so more busy processes than it has CPUs are slower than fewer.
"""


def cpu_quota(root: str = "") -> int:
    """In CPUs, rounded up; 0 if there is none. The lowest of our group's and those above it."""
    quotas = []
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may have its own group at the top of the mount, whatever the path says.
        folder = f"{root}/sys/fs/cgroup{'/cpu' if controllers else ''}"
        for step in group.rstrip("/").split("/"):
            folder += f"{step}/"
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in files for word in _read(folder + name).split()]
            if len(words) == 2 and all(map(str.isdecimal, words)):  # No limit is -1, or max.
                quotas.append(-(-int(words[0]) // int(words[1])))
    return min(quotas, default=0)


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="surrogateescape")
    except OSError:
        return ""
