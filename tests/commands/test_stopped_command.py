import signal
import time

from pyrun.launcher.session.watchdog import TICK
from support import processes
from support.programs import python


def test_a_job_with_a_time_limit_goes_on_after_its_command_was_stopped(pyrun):
    """As Grid Engine suspends a job."""
    job = pyrun.start("--timeout", 600, "-np", 1, python("report(); wait_for('go')"))
    job.until_ranks_report(1)
    for _ in range(3):
        job.send_signal(signal.SIGSTOP)
        job.until(lambda: processes.state(job.pid) == "T", "the command to stop")
        time.sleep(2 * TICK)  # The stop must outlast the wait that it interrupts.
        job.send_signal(signal.SIGCONT)
        job.until(lambda: processes.state(job.pid) == "S", "the command to go on")
    (pyrun.cwd / "go").touch()
    assert job.finished().expect(0).stderr == ""
