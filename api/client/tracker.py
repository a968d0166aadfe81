"""A client's side of one submission: its attempts, the credit for its output, and its input.

Messages in, replies out. There is no I/O here and no lock: threads that share a tracker must
also send its replies in the order in which they took them.

    tracker.feed(message)
    while tracker.wants_input:
        tracker.give_input(piece_at(tracker.input_position))
    channel.send(*tracker.take_replies())
"""

from typing import TYPE_CHECKING

from pyrun.protocol import client
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.record import Record
from pyrun.protocol.report import JobResult
from pyrun.protocol.tree import CREDIT_STEP, OUTPUT_COST

if TYPE_CHECKING:
    from pyrun.protocol.outcome import Attempt


class JobTracker:
    def __init__(self, ticket: int) -> None:
        self.ticket = ticket
        self.attempts: list[Attempt] = []  # Those that have ended.
        self.maps: dict[int, JobMap] = {}  # Of the present attempt: the job, then its children.
        self.input_position = 0  # Bytes that the present attempt has had.
        self._input_requests = 0
        self._owed: dict[int, int] = {}  # Credit, by job.
        self._replies: list[Record] = []

    @property
    def wants_input(self) -> bool:
        return self._input_requests > 0

    def feed(self, message: Record | None) -> None:
        """Take in what the head says. Most messages are only to be shown, and change nothing."""
        if isinstance(message, client.Printed):
            job = message.job
            self._owed[job] = owed = self._owed.get(job, 0) + len(message.data) + OUTPUT_COST
            if owed >= CREDIT_STEP:
                self._replies.append(client.Written(self.ticket, job, self._owed.pop(job)))
        elif isinstance(message, client.Launched):
            self.maps[message.job] = message.map
        elif isinstance(message, client.InputWanted):
            self._input_requests += 1
        elif isinstance(message, client.Restarting):
            while self.wants_input:
                self.give_input(b"")  # The head counts its answers, and drops this one.
            self.input_position = 0
            self.end_attempt(message.result)
        elif isinstance(message, client.Finished):
            self._input_requests = 0
            self.end_attempt(message.result)

    def give_input(self, piece: bytes) -> None:
        """Answer one request, with what begins at `input_position`. An empty piece is the end."""
        self._input_requests -= 1
        self.input_position += len(piece)
        self._replies.append(client.Input(self.ticket, piece))

    def end_attempt(self, result: JobResult) -> None:
        self.attempts.append((result, self.maps))
        self.maps = {}

    def take_replies(self) -> list[Record]:
        replies, self._replies = self._replies, []
        return replies
