"""All that the user gets of a running job: its output on the screen and in files, and our news.

A place that can no longer be written ends the job, but the others still get what the ranks print as
they stop. Nothing here speaks to the head. Each optional part is loaded only by a run that asks for
it.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from pyrun.launcher.display.messages import WriteError, say, show_error
from pyrun.launcher.display.output import OutputError, Screen
from pyrun.launcher.display.startup import StartupProgress
from pyrun.launcher.invocation import DisplayOptions
from pyrun.protocol import client, tree
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record
from pyrun.protocol.report import JobResult

if TYPE_CHECKING:
    from pyrun.launcher.display.output_dir import Files
    from pyrun.launcher.display.profile_file import ProfileFile
    from pyrun.launcher.display.progress import ProgressBar
    from pyrun.launcher.display.torchrun_logs import Logs


class JobView:
    def __init__(self, display: DisplayOptions, spec: JobSpec, end_job: Callable[[], None]) -> None:
        """`end_job` is called when output cannot be written."""
        self._display, self._end_job = display, end_job
        self._grace, self._max_restarts = spec.grace, spec.max_restarts
        self._screen = Screen(display, self._lose_output)
        if display.collate:
            from pyrun.launcher.display.collation import CollatingScreen

            self._screen = CollatingScreen(display, self._lose_output)
        self._startup = StartupProgress(display.verbose)
        self._bar: ProgressBar | None = None
        self._files: Files | None = None
        self._logs: Logs | None = None
        self._profile: ProfileFile | None = None
        self._family: dict[int, int] = {}  # Its jobs, numbered from 1 as in Open MPI's tags.
        self._maps: dict[int, JobMap] = {}  # By job.
        self._restarts = 0  # As of the latest launch.
        self._started = True  # The first attempt's ranks did, as far as we know.
        self._attempts_ended = 0
        self._unwritable: set[Files | Logs] = set()
        self.lost_output: OutputError | None = None
        self.lost_profile = False

    def transfer_bar(self) -> "ProgressBar":
        from pyrun.launcher.display.progress import ProgressBar

        self._bar = ProgressBar(self._screen.make_room)
        return self._bar

    def open(self, spec: JobSpec, copy_on: str) -> JobSpec:
        """Returns the request, with what depends on where the output goes.

        `copy_on` is the host of one copy of several, which may share a file system.
        """
        display = self._display
        if (display.output_dir or display.logs) and not spec.output_pty:
            spec = spec.replace(error_terminal=None)  # Or the files would get colours.
        if size := self._screen.beside_prefix(spec.error_terminal):
            spec = spec.replace(error_terminal=size)
        try:
            return spec if spec.dry_run else self._open_files(spec, copy_on)
        except PyrunError:
            self.close_files()
            raise

    def _open_files(self, spec: JobSpec, copy_on: str) -> JobSpec:
        display = self._display
        if display.profile_to is not None:
            from pyrun.launcher.display.profile_file import ProfileFile

            self._profile = ProfileFile(display.profile_to, copy_on)
        if display.logs and spec.torchrun:
            from pyrun.launcher.display.torchrun_logs import Logs

            self._logs = Logs(display.logs, spec.torchrun)
            spec = spec.replace(torchrun=self._logs.torchrun)
        if folder := display.output_dir:
            from pyrun.launcher.display.output_dir import Files

            self._files = Files(os.path.join(folder, copy_on) if copy_on else folder)
        return spec

    def patience(self) -> float | None:
        """Seconds until `flush` is due, if any output is held back."""
        return self._screen.patience()

    def show(self, message: Record | None, doomed: bool) -> None:
        """Any but Finished. An attempt that is `doomed` to be killed at once is not announced."""
        try:
            self._show(message, doomed)
        except (WriteError, BrokenPipeError) as error:
            self._lose_output(error)

    def make_room(self) -> None:
        """Before words of our own: take any bar away, and begin a new line."""
        if self._bar:
            self._bar.erase()
        self._startup.erase()
        self._screen.make_room()

    def flush_and_make_room(self) -> None:
        self._screen.flush()
        self.make_room()

    def finish(self, result: JobResult) -> None:
        """All but the failure, which is to come last and stay on the screen."""
        self._end_attempt(result)
        self.close_files()
        if self._display.summary:
            from pyrun.launcher.display.summary import show_summary

            self.make_room()
            show_summary(result)
        if self._profile and self._family:
            self.make_room()
            try:
                self._profile.finish(started=all(each.kind != "start" for each in result.failures))
            except WriteError as error:
                show_error(error)
                self.lost_profile = True

    def show_failure(self, result: JobResult) -> None:
        from pyrun.launcher.display.failure_report import show_failure

        self.make_room()
        show_failure(result, self._grace)

    def close_files(self) -> None:
        logs, self._logs = self._logs, None
        if logs:
            try:
                logs.close()
            except WriteError as error:
                self.lost_output = self.lost_output or error
            logs.tell_of_folder(self.make_room)
        files, self._files = self._files, None
        if files:
            try:
                files.finish(self._started)
            except WriteError as error:
                self.lost_output = self.lost_output or error
            files.tell_of_repairs(self.make_room)

    def _show(self, message: Record | None, doomed: bool) -> None:
        match message:
            case client.Printed() if self._profile and message.stream == tree.PROFILE:
                host = self._maps[message.job].host_of(message.rank)
                self._profile.add(self._family[message.job], message.rank, host, message.data)
            case client.Printed():
                self._print(message)
            case None:
                self._screen.flush()
            case client.Launched():
                self._launched(message, doomed)
            case client.Mapped():
                from pyrun.launcher.display.mapped import show_mapped

                show_mapped(message, self._display)
            case client.Ready():
                self.make_room()
            case client.Starting():
                self._startup.count(message)
            case client.Step():
                self.make_room()
                self._startup.step(message)
            case client.Queued(_, job, needed, free, ahead):
                from pyrun.protocol.phrases import counted

                behind = f", and {ahead} more ahead of it" if ahead else ""
                ranks, slots = counted(needed, "rank"), counted(free, "slot")
                say(f"Job {job} is waiting: it has {ranks}, with {slots} free{behind}.")
            case Notice(text):
                self.flush_and_make_room()
                say(text)
            case client.Restarting(_, result):
                self._end_attempt(result)
                self.show_failure(result)

    def _print(self, printed: client.Printed) -> None:
        number = self._family[printed.job]
        label: bytes | None = b""
        if files := self._files:
            self._keep(files, lambda: files.write(printed, number))
        if (logs := self._logs) and number == 1:
            self._keep(logs, lambda: logs.write(printed))
            label = logs.prefix_of(printed)
        if label is not None:
            self._screen.write(printed, number, label)

    def _keep(self, place: "Files | Logs", write: Callable[[], None]) -> None:
        if place in self._unwritable:
            return
        try:
            write()
        except WriteError as error:
            self._unwritable.add(place)
            self._lose_output(error)

    def _launched(self, launched: client.Launched, doomed: bool) -> None:
        job_map, node = launched.map, launched.node
        number = self._family.setdefault(launched.job, len(self._family) + 1)
        self._maps[launched.job] = job_map
        self._screen.begin(number, job_map)
        restart = self._announce(launched) if number == 1 and not doomed else ""
        if files := self._files:
            own = job_map.ranks_on(node) if node else range(job_map.size)
            self._keep(files, lambda: files.begin(number, own, restart))
        if (logs := self._logs) and number == 1:
            hosts = [node] if node else job_map.hosts
            self._keep(logs, lambda: logs.begin(launched.attempt, job_map, hosts))

    def _announce(self, launched: client.Launched) -> str:
        """Returns what this attempt is called, unless it is the first."""
        job_map, before = launched.map, self._restarts
        self._restarts = launched.restarts
        if not launched.attempt:
            if not any(map(self._display.shows, range(job_map.size))):
                say(f"--output-ranks hides all output: the last rank is {job_map.size - 1}.")
            return ""
        from pyrun.protocol.phrases import counted, name_hosts

        name = f"Restart {launched.restarts} of {self._max_restarts}"
        # We have joined late, or only the size has changed, which counts as no restart.
        if not self._attempts_ended or launched.restarts == before:
            name = f"Attempt {launched.attempt + 1}"
        say(f"{name}, with {counted(job_map.size, 'rank')} on {name_hosts(job_map.hosts)}.")
        return name

    def _end_attempt(self, result: JobResult) -> None:
        if not self._attempts_ended:
            self._started = not result.failures or result.failures[0].kind != "start"
        self._attempts_ended += 1
        self._screen.finish()
        for note in result.notes:
            from pyrun.protocol.phrases import note_text

            self.make_room()
            say(note_text(note))

    def _lose_output(self, error: OutputError) -> None:
        if not self.lost_output:
            self.lost_output = error
            self._end_job()
