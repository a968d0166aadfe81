"""Which variables ranks take from their own host, when the caller is on another."""

import re
from collections.abc import Mapping

from pyrun.mappers.gpu_lists import is_scheduled
from pyrun.orted.system.job_folder import is_jobs_folder

# These describe a host or a login there, so the caller's are no use elsewhere.
_OF_A_HOST = re.compile(
    "HOSTNAME|HOST|DISPLAY|XAUTHORITY|WAYLAND_DISPLAY|TMUX|STY|KRB5CCNAME"
    "|SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY)"
    "|XDG_(RUNTIME_DIR|SESSION_ID)|DBUS_SESSION_BUS_ADDRESS"
    # And so are those that a scheduler sets for each host of a job.
    "|SLURMD_NODENAME|SLURM_(CPUS_ON_NODE|GPUS_ON_NODE|JOB_GPUS|TOPOLOGY_ADDR)"
    "|PBS_(NODENUM|VNODENUM|TASKNUM|MOMPORT)"
    r"|LSB_BIND_\w+|LSB_JOBRES_PID|LS_JOBPID|LSF_PM_TASKID|CUDA_VISIBLE_DEVICES(\d+|_ORIG)"
    r"|SGE_(BINDING|JOB_SPOOL_DIR|ARCH|BINARY_PATH|GPU|HGR_\w+)"
    "|FLUX_(URI|JOB_TMPDIR|TASK_RANK|TASK_LOCAL_ID)"
)
# Likewise, but anybody may use names as plain as these: they count only in that scheduler's job.
_IN_A_JOB = {
    "SLURM_JOB_ID": ("GPU_DEVICE_ORDINAL",),
    "PBS_JOBID": ("NCPUS",),
    "SGE_JOB_SPOOL_DIR": ("ARC", "QUEUE", "JOB_SCRIPT"),
}
_FOLDER_VARIABLES = ("TMPDIR", "TMP")

# They describe the daemon's process, not its host. The locale goes as a whole, and is the caller's.
_OF_THE_DAEMON = re.compile(
    r"PYRUN_\w+|PWD|OLDPWD|SHLVL|_|LANG|LANGUAGE|LC_\w+|QRSH_(COMMAND|PORT)"
    r"|INVOCATION_ID|JOURNAL_STREAM|MANAGERPID|SYSTEMD_EXEC_PID|(LISTEN|WATCHDOG)_(PID|FDS|USEC)"
)


def on_another_host(
    callers: Mapping[str, str], daemons: Mapping[str, str], in_step: bool
) -> dict[str, str]:
    """The caller's variables, over those that the host's login or its scheduler gave the daemon.

    A daemon in a Slurm step has all the variables of whoever started it, which in a resident
    universe was another caller. What the step itself set is known apart.
    """
    plain = {name for sign, names in _IN_A_JOB.items() if sign in callers for name in names}
    if is_scheduled(callers):
        plain.update(name for name in _FOLDER_VARIABLES if is_jobs_folder(callers.get(name, "")))

    def is_local(name: str) -> bool:
        return name in plain or bool(_OF_A_HOST.fullmatch(name))

    own = {
        name: value
        for name, value in daemons.items()
        if is_local(name) or not (in_step or _OF_THE_DAEMON.fullmatch(name))
    }
    return own | {name: value for name, value in callers.items() if not is_local(name)}
