"""`pyorted stack`: where the ranks of a running job are."""

import click

from pyrun.launcher.pyorted import universes
from pyrun.launcher.pyorted.display import json_option, show, show_json
from pyrun.launcher.pyorted.jobs import complete_job, title
from pyrun.protocol import status
from pyrun.protocol.errors import NotFoundError, UsageError
from pyrun.protocol.hostlist import fold_numbers

_STDOUT = 1


@click.command()
@click.argument("job", type=int, required=False, shell_complete=complete_job)
@universes.universe_option
@json_option
def stack(job: int | None, universe: str | None, as_json: bool) -> None:
    """Show where each rank of a job is, with identical stacks grouped. The job runs on.

    It also names the ranks that have not reached a barrier or MPI_Init that others wait in.
    JOB may be left out if only one is running.
    """
    from pyrun.launcher.display.page import Page
    from pyrun.launcher.display.stack_report import write_stacks
    from pyrun.protocol.outcome import stacks_document
    from pyrun.protocol.phrases import counted
    from pyrun.protocol.stacks import TIME_LIMIT, GetStacks

    if job is not None and not 0 < job < 1 << 63:
        raise UsageError(f"There is no job {job}.", "`pyorted ps` lists the jobs.")
    with universes.connect(universe) as head:
        listed = {each.job: each for each in universes.ask(head, status.ListJobs(0)).jobs}
        job = job or _only_running(listed)
        stacks = universes.ask(head, GetStacks(job), TIME_LIMIT + universes.ANSWER_TIMEOUT)
    if as_json:
        show_json(stacks_document(stacks))
        return
    page = Page(_STDOUT)
    command = f": {title(listed[job])}" if job in listed else ""
    page.line(f"Job {job}, {counted(stacks.size, 'rank')}{command}", style="strong")
    write_stacks(page, stacks, "--json")
    show(str(page).removesuffix("\n"))


def _only_running(jobs: dict[int, status.JobStatus]) -> int:
    running = sorted(job.job for job in jobs.values() if job.state not in ("queued", "ended"))
    if not running:
        raise NotFoundError("No job is running.", "`pyorted ps` lists the universes and jobs.")
    if len(running) > 1:
        raise UsageError(
            f"{len(running)} jobs are running: {fold_numbers(running)}.",
            f"Choose one, as in `pyorted stack {running[0]}`: `pyorted ps` lists them.",
        )
    return running[0]
