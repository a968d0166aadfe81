"""Every option of `pyrun`."""

from pyrun.launcher.options.daemon_flags import DAEMON_FLAGS
from pyrun.launcher.options.job_flags import JOB_FLAGS
from pyrun.launcher.options.placement_flags import PLACEMENT_FLAGS

FLAGS = [*PLACEMENT_FLAGS, *JOB_FLAGS, *DAEMON_FLAGS]
