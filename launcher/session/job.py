"""One job, as the `pyrun` command lives through it: submit it, then show what comes back."""

import os
import signal
import threading
import time
from typing import TYPE_CHECKING

from pyrun.client.tracker import JobTracker
from pyrun.launcher.display.job_view import JobView
from pyrun.launcher.display.messages import WriteError, say, show_error
from pyrun.launcher.display.output import OutputError
from pyrun.launcher.invocation import Invocation
from pyrun.launcher.session.stdin import StdinPump
from pyrun.launcher.session.steering import TICKET, Steering
from pyrun.protocol import client
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import REFUSED, TIMED_OUT, DisconnectedError, PyrunError
from pyrun.protocol.job import STDIN_NONE
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, FailureKind, JobResult

if TYPE_CHECKING:
    from pyrun.launcher.debugging.turns import Turns
    from pyrun.launcher.session.replay import Replay
    from pyrun.launcher.session.shipping import CommandTransfers

_SAME_SIGNAL = 0.2  # Seconds for a signal that has killed the reader of our output to be passed on.


class JobSession:
    def __init__(self, invocation: Invocation, channel: Channel, head: int | None = None) -> None:
        """`head` is the pid of a head that is ours alone."""
        spec = invocation.spec
        if spec.torchrun and not spec.torchrun.run_id:
            spec = spec.replace(torchrun=spec.torchrun.replace(run_id=_random_id()))
        self._view = JobView(invocation.display, spec, self._end_for_lost_output)
        self._transfers: CommandTransfers | None = None
        if spec.shipping:
            from pyrun.launcher.session import shipping

            self._transfers = shipping.CommandTransfers(spec, invocation, self._view.transfer_bar())
            spec = self._transfers.spec
        self._spec = spec = self._view.open(spec, spec.host if invocation.meeting else "")

        self._channel = channel
        self._steering = Steering(invocation, spec, channel, head)
        self._send = self._steering.send
        self._tracker = JobTracker(TICKET)
        self._tracking = threading.Lock()  # The thread that reads stdin uses the tracker too.
        self.attempts = self._tracker.attempts

        self._caller = invocation.caller.pid if invocation.caller else None
        self._stdin = StdinPump(self._track, self._caller)
        self._replay: Replay | None = None
        if spec.may_restart and spec.stdin != STDIN_NONE:
            from pyrun.launcher.session import replay

            self._replay = replay.Replay(self._stdin)
        self._lost_input: PyrunError | None = None  # Or the gdb that was to take it.
        self._turns: Turns | None = None  # Once a rank has waited for a debugger.
        self._launch: client.Launched | None = None  # The latest, of the job that we submitted.
        self._claim: object = None  # On our first node, for as long as we run.
        self._began = time.time()

    @property
    def leaves_head(self) -> bool:
        """Whether the head still waits for a node, which we are not to wait for too."""
        return self._steering.stuck == "node"

    def run(self) -> int:
        """Returns the exit status, or minus the signal that we are to end by."""
        try:
            return self._steering.signals.interrupts.exit_status(self._follow())
        finally:
            if self._transfers:
                self._transfers.close()
            if self._turns:
                self._turns.close()
            self._view.close_files()

    def _follow(self) -> int:
        steering, view = self._steering, self._view
        steering.submit(client.Submit(TICKET, self._spec))
        while True:
            try:
                message = (self._turns or self._channel).receive(view.patience())
            except DisconnectedError as error:
                steering.watchdog.writing(True)
                view.flush_and_make_room()
                if steering.stuck:
                    return self._give_up()
                raise DisconnectedError(
                    f"{error.message} It was stopped, was killed or has crashed, which ends the "
                    "job. Some output may be missing."
                ) from None
            steering.heard(message)
            self._track(message)
            if self._transfers:
                self._transfers.feed(message, self._send)
            steering.watchdog.writing(True)
            if isinstance(message, client.Finished):
                return self._finish(message)
            view.show(message, doomed=self._lost_input is not None)
            self._act_on(message)
            steering.watchdog.writing(False)

    def _track(self, message: Record | None = None) -> None:
        """Take in the head's message, if there is one, and send what the head is owed."""
        with self._tracking:
            self._tracker.feed(message)
            try:
                if self._replay and isinstance(message, client.Restarting):
                    self._replay.check()
                self._give_input()
            except PyrunError as error:  # The attempt is killed, and never sees the input end.
                self._lost_input = self._lost_input or error
                self._send(client.Interrupt(TICKET, int(signal.SIGKILL)))
            for reply in self._tracker.take_replies():
                self._send(reply)

    def _give_input(self) -> None:
        while self._tracker.wants_input and not self._lost_input:
            position = self._tracker.input_position
            piece = self._replay.piece_at(position) if self._replay else self._stdin.take()
            if piece is None:
                return
            self._tracker.give_input(piece)

    def _act_on(self, message: Record | None) -> None:
        match message:
            case client.Ready(refusal) if refusal:
                raise refusal.error()
            case client.Launched():
                self._launched(message)
            # By its tag, so that a run without a debugger does not load the consoles.
            case Record(_tag="consoles.Paused") if self._launch:
                from pyrun.launcher.debugging.turns import Turns

                acts = self._send, self._view.flush_and_make_room, self._leave_gdb
                self._turns = Turns(self._channel, self._spec, self._launch, self._caller, *acts)
                self._turns.take(message)

    def _launched(self, launched: client.Launched) -> None:
        self._steering.watchdog.launched()
        if launched.parent:
            return
        self._launch = launched
        if not self.attempts and (granted := self._spec.placement.granted):
            from pyrun.launcher.session.neighbours import claim_first_node

            self._claim = claim_first_node(granted, launched.map, self._spec.env)
            if isinstance(self._claim, str):
                say(self._claim)

    def _leave_gdb(self, error: PyrunError | None) -> None:
        """It was quit, or could not start."""
        self._lost_input = self._lost_input or error
        self._send(client.Interrupt(TICKET, int(signal.SIGTERM), "quit gdb"))

    def _end_for_lost_output(self) -> None:
        time.sleep(_SAME_SIGNAL)  # Ranks that save on SIGINT must not get our SIGTERM in its place.
        if not self._steering.signals.first:
            self._send(client.Interrupt(TICKET, int(signal.SIGTERM), "could not write its output"))

    def _finish(self, finished: client.Finished) -> int:
        view = self._view
        view.finish(finished.result)
        lost = view.lost_output
        if isinstance(lost, BrokenPipeError) and self._steering.signals.first:
            lost = None  # Ctrl-C and schedulers signal a whole pipeline, and that is the cause.
        result = self._with_our_failures(finished.result, lost)
        self.attempts[-1] = result, self.attempts[-1][1]
        if isinstance(lost, BrokenPipeError):
            return 128 + signal.SIGPIPE  # As with any program before `| head`.
        if error := lost or self._lost_input:
            view.make_room()
            show_error(error)
            return REFUSED
        if finished.refusal:
            view.make_room()
            show_error(finished.refusal.error())
        elif result.failures:
            view.show_failure(result)
        return result.status or REFUSED * view.lost_profile

    def _with_our_failures(self, result: JobResult, error: OutputError | None) -> JobResult:
        """The head takes it for an interrupt when we end the job for lack of input or output."""
        if self._lost_input:
            cause = _failure("refused", self._lost_input, result.ended, result.job)
            return result.replace(status=REFUSED, failures=[cause])
        if not error:
            return result
        status, signalled = REFUSED, self._steering.signals.first
        if isinstance(error, BrokenPipeError):
            status, error = 128 + signal.SIGPIPE, WriteError("The reader of the output is gone.")
        cause = _failure("output", error, result.ended, result.job).replace(status=status)
        others = []
        for each in result.failures:
            if each.kind == "interrupt" and not (signalled or each.detail or each.hosts):
                cause = cause.replace(time=each.time)
            else:
                others.append(each)
        return result.replace(status=status, failures=[cause, *others])

    def _give_up(self) -> int:
        """End with a result of our own, since the head's will not come."""
        now, maps, job = time.time(), self._tracker.maps, self._launch.job if self._launch else 0
        if number := self._steering.signals.first:
            cause = Failure("interrupt", 128 + number, now, job, signal=number)
        else:
            detail = f"The job passed its time limit of {self._spec.timeout:g} s."
            cause = Failure("timeout", TIMED_OUT, now, job, detail=detail)
        error = self._steering.why_stuck()
        hosts = list(dict.fromkeys(host for each in maps.values() for host in each.hosts))
        loss = _failure("node", error, now, job).replace(hosts=hosts)
        size = maps[job].size if job in maps else 0
        self._tracker.end_attempt(
            JobResult(job, cause.status, size, [cause, loss], started=self._began, ended=now)
        )
        say(f"{cause.detail} {error.message}\n{error.remedy}".strip())
        return cause.status


def _failure(kind: FailureKind, error: PyrunError, when: float, job: int) -> Failure:
    return Failure(kind, REFUSED, when, job, detail=error.message, remedy=error.remedy)


def _random_id() -> str:
    """In the form of a UUID, whose module takes long to import."""
    return "-".join(os.urandom(size).hex() for size in (4, 2, 2, 2, 6))
