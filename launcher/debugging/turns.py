"""Whose turn it is at the `pyrun` command's terminal: the job's output, a pdb, or gdb.

From a job's first pause on, the session gets its messages through `Turns.receive`.
"""

import time
from collections import deque
from collections.abc import Callable

from pyrun.launcher.debugging.attachment import TICK, Attachment, next_message
from pyrun.launcher.debugging.gdb_prompt import GdbPrompt
from pyrun.launcher.debugging.terminal import Terminal
from pyrun.protocol import client, consoles
from pyrun.protocol.calls import Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError, PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.phrases import name_ranks
from pyrun.protocol.record import Record

_NEWS = {
    "breakpoint": "is at a breakpoint",
    "step": "has stopped again",
    "exception": "raised an uncaught exception, and has pdb until you quit it",
    "gdb": "waits in gdb for `run`. Ctrl-C interrupts it, and `quit` ends the job",
}


class Turns:
    def __init__(
        self,
        channel: Channel,
        spec: JobSpec,
        launched: client.Launched,
        caller: int | None,
        send: Callable[[Record], None],
        make_room: Callable[[], None],
        end_job: Callable[[PyrunError | None], None],
    ) -> None:
        """`make_room` writes the output that is held back, and finishes its line."""
        self._channel, self._spec, self._launched = channel, spec, launched
        self._send, self._make_room, self._end_job = send, make_room, end_job
        self._terminal = Terminal.find(caller)
        self._waiting: deque[consoles.Paused] = deque()
        self._turn: Attachment | None = None
        self._reason: consoles.Reason = "breakpoint"  # For that turn.
        self._gdbs: GdbPrompt | None = None
        self._held: deque[Record] = deque()  # The job's credit bounds it.
        self._ending = False

    def receive(self, timeout: float | None) -> Record | None:
        """As Channel.receive, less what is for debuggers. Other ranks' output waits for a pdb."""
        try:
            return self._receive(timeout)
        except DisconnectedError:
            self.close()
            if not self._held:
                raise
            return self._held.popleft()

    def _receive(self, timeout: float | None) -> Record | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self._held and not self._turn:
                return self._before_showing(self._held.popleft())
            self._attend()
            listening = self._gdbs or (self._turn and self._turn.opened)
            if self._waiting or listening or self._turn:
                message = next_message(self._channel, self._terminal if listening else None, TICK)
            else:
                message = self._channel.receive(deadline and deadline - time.monotonic())
            if message and not self.take(message):
                return self._before_showing(message)
            if deadline and time.monotonic() >= deadline:
                return self._before_showing(None)

    def take(self, message: Record) -> bool:
        """Returns whether the message has been dealt with, or is held."""
        match message:
            case consoles.Paused():
                # Each of several copies has a terminal, for the ranks of its own node.
                if self._terminal and self._launched.node in ("", message.host):
                    self._waiting.append(message)
                    self._mention(message)
            case Reply(id=call) if self._turn and call == self._turn.call:
                self._hear(self._turn, message)
            case Reply(id=call) if call > 1:
                if self._gdbs:
                    self._gdbs.receive(message)
            case client.Printed(job=job, rank=rank) if self._turn and self._turn.opened:
                own = (job, rank) == (self._turn.job, self._turn.rank)
                if own or self._reason == "gdb":
                    return False
                self._held.append(message)
            case client.Launched(parent=None):
                self._launched = message
                return False
            case client.Finished() | client.Restarting():
                self.close()
                self._ending = False
                self._held.append(message)
            case _:
                return False
        return True

    def close(self) -> None:
        if self._gdbs:
            self._gdbs.finish()
        self._turn = self._gdbs = None
        self._waiting.clear()
        if self._terminal:
            self._terminal.give_back()

    def _mention(self, paused: consoles.Paused) -> None:
        """gdb keeps the terminal, and the rank would seem to hang."""
        in_gdb = self._gdbs or (self._turn and self._reason == "gdb")
        if self._terminal and in_gdb and paused.reason != "gdb":
            self._before_showing(paused)
            self._terminal.say(f"Rank {paused.rank} waits in pdb. Its turn comes after `detach`.")

    def _before_showing(self, message: Record | None) -> Record | None:
        if self._gdbs and not isinstance(message, Reply):
            self._gdbs.hide()
        return message

    def _attend(self) -> None:
        if not (terminal := self._terminal):
            return
        if self._ending:
            self._waiting.clear()
        if self._gdbs:
            self._serve_gdbs(self._gdbs)
        if self._turn:
            self._turn.serve(terminal)
            if self._turn.outcome:
                self._end_turn(self._turn)
        elif self._waiting and not self._gdbs and terminal.available:
            self._begin_turn(terminal)
        elif not self._gdbs:
            terminal.give_back()

    def _begin_turn(self, terminal: Terminal) -> None:
        paused = next((each for each in self._waiting if each.reason == "gdb"), self._waiting[0])
        job_map, node = self._launched.map, self._launched.node
        own = job_map.ranks_on(node) if node else range(job_map.size)
        ranks = list(filter(self._spec.debugs, own)) if paused.reason == "gdb" else []
        terminal.take()
        if len(ranks) > 1:
            self._gdbs = GdbPrompt(terminal, self._send, self._make_room, paused.job, ranks)
        else:
            self._waiting.remove(paused)
            self._reason = paused.reason
            self._turn = Attachment(self._send, paused.job, paused.rank, terminal.size, True)

    def _serve_gdbs(self, gdbs: GdbPrompt) -> None:
        for paused in [each for each in self._waiting if each.reason == "gdb"]:
            self._waiting.remove(paused)
            gdbs.add(paused.rank)
        gdbs.serve()
        if outcome := gdbs.outcome:
            gdbs.finish()
            self._gdbs = None
            self._after_gdb(outcome)

    def _hear(self, turn: Attachment, reply: Reply) -> None:
        assert self._terminal
        shown = turn.receive(reply)
        if shown or isinstance(reply.value, consoles.Opened):
            self._make_room()
        if isinstance(opened := reply.value, consoles.Opened):
            self._announce(turn, opened)
        self._terminal.write(shown)
        if turn.outcome:
            self._end_turn(turn)

    def _announce(self, turn: Attachment, opened: consoles.Opened) -> None:
        assert self._terminal
        of_job = f" of job {turn.job}" * (turn.job != self._launched.job)
        others = {each.rank for each in self._waiting if each.job == turn.job} - {turn.rank}
        after = f" Next in turn: {name_ranks(others)}." if others else ""
        self._terminal.say(
            f"Rank {turn.rank}{of_job} on {opened.host} {_NEWS[self._reason]}.{after}"
        )

    def _end_turn(self, turn: Attachment) -> None:
        assert self._terminal and turn.outcome
        self._turn = None
        self._terminal.end_turn()
        if self._reason == "gdb":
            self._after_gdb(turn.outcome)
        elif self._reason == "exception" and turn.opened and not self._spec.keep_going:
            self._ending = True  # The job ends with this failure.

    def _after_gdb(self, outcome: consoles.Closed | PyrunError) -> None:
        assert self._terminal
        if isinstance(outcome, DisconnectedError):
            return  # The job's report tells of the lost node.
        if isinstance(outcome, PyrunError):
            self._end_job(outcome)
        elif outcome.how == "quit":
            self._terminal.say("gdb has been quit, which ends the job. `detach` lets it run on.")
            self._end_job(None)
