"""Every option of `pyrun`, and every other launcher's style."""

from pyrun.launcher.options.copies import COPY_FLAGS
from pyrun.launcher.options.daemon_flags import DAEMON_FLAGS
from pyrun.launcher.options.debugging_flags import DEBUGGING_FLAGS
from pyrun.launcher.options.hydra import HYDRA
from pyrun.launcher.options.job_flags import JOB_FLAGS
from pyrun.launcher.options.pals import PALS
from pyrun.launcher.options.placement_flags import PLACEMENT_FLAGS
from pyrun.launcher.options.sweep_flags import SWEEP_FLAGS
from pyrun.launcher.options.torch_programs import USE_ENV
from pyrun.launcher.options.torchrun import TORCHRUN

STYLES = [TORCHRUN, PALS, HYDRA]
FLAGS = [
    *PLACEMENT_FLAGS,
    *JOB_FLAGS,
    *DAEMON_FLAGS,
    *COPY_FLAGS,
    *SWEEP_FLAGS,
    *DEBUGGING_FLAGS,
    USE_ENV,
    *(flag for style in STYLES for flag in style.flags),
]
