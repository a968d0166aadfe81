"""One copy's life: meet the others, run this node's ranks, and meet again if the head is lost.

To its client the copy is a head. To the real head it is a node, and one of the job's owners.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pyrun.orted.head.copies.endpoint import Endpoint, Unreachable
from pyrun.orted.head.copies.own_ranks import MakeRanks, OwnRanks, shared_part
from pyrun.orted.head.copies.rendezvous import Rendezvous
from pyrun.orted.head.head import NO_NODE, Head, head_of
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.local_job import LocalJob
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.tree.exchange import CallSession
from pyrun.protocol import client
from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.calls import Call, Cancel, Refusal, Reply
from pyrun.protocol.copies import IF_A_TASK_DIED, Arrive, History, Meet, Seated, Wait
from pyrun.protocol.errors import REFUSED, TIMED_OUT, DisconnectedError, PyrunError
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.link import Link, MemoryLink
from pyrun.protocol.notices import Notice
from pyrun.protocol.phrases import signal_name
from pyrun.protocol.record import Record
from pyrun.protocol.report import Failure, JobResult
from pyrun.protocol.version import RELEASE

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0  # Seconds between tries to reach the head.
_FIRST_NOTICE, _NEXT_NOTICE = 3.0, 60.0  # Seconds until we say that we wait, and between repeats.
_LOOK_FOR_RIVAL = 2.0
_TO_FLUSH = 1.0

Detached = asyncio.Future[str | None]  # Why the head was lost; None if we were sent away.


class Copy:
    def __init__(
        self,
        meet: Meet,
        submit: client.Submit,
        client_link: Link,
        endpoint: Endpoint,
        shepherds: ShepherdPool,
        host: str,
        on_head: Callable[[Head], None],
        make_ranks: MakeRanks = LocalJob,
    ) -> None:
        """A simulation gives its own `endpoint`, and stand-ins for the ranks."""
        self._meet, self._meeting = meet, meet.meeting
        self._ticket, self._spec = submit.ticket, submit.spec
        self._client, self._endpoint, self._shepherds = client_link, endpoint, shepherds
        self._on_head = on_head
        self._now = asyncio.get_running_loop().time
        self._identity = os.urandom(8).hex()
        self._calls: CallSession | None = None  # The client's, for its own ranks' consoles.
        self._ranks = OwnRanks(submit, self._tell, make_ranks)
        self._daemons = [self._new_daemon(host)]  # The last one serves.
        self._link: Link | None = None  # To the head.
        self._hosting: tuple[Rendezvous, Daemon, Callable[[], None]] | None = None
        self._history = History()
        self._began: float | None = None
        self._launched: client.Launched | None = None  # The attempt that is under way.
        self._job = 0
        self._leaving: Failure | None = None
        self._meeting_task: asyncio.Task[Detached] | None = None
        self._told_result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        client_link.on_message = self._from_client
        client_link.on_close = self._client_gone

    @property
    def daemon(self) -> Daemon:
        return self._daemons[-1]

    @property
    def _finished(self) -> bool:
        return self._told_result.done()

    async def run(self) -> None:
        """Return when the client has its result, and nothing of the job is left here."""
        try:
            await self._ranks.place(self.daemon)
            if (refusal := self._ranks.refusal) and self._spec.elastic:
                raise refusal.error()
            if refusal:  # The others are to hear of it too.
                self._tell(Notice(f"{refusal.error()} Waiting to tell the other copies."))
            while not self._finished and not self._leaving:
                await self._take_part()
        except PyrunError as error:
            cause = Failure("refused", REFUSED, time.time(), self._job, detail=error.message)
            self._finish(cause.replace(remedy=error.remedy), Refusal.of(error))
        finally:
            if self._leaving:
                self._finish(self._leaving)
            await self._shut_down()

    async def _take_part(self) -> None:
        """Under one head."""
        self._meeting_task = meeting = asyncio.create_task(self._meet_in_time())
        await asyncio.wait([meeting])
        self._meeting_task = None
        if meeting.cancelled():
            return
        detached = meeting.result()
        rival = asyncio.create_task(self._look_for_rival())
        news: list[asyncio.Future[Any]] = [detached, rival, self._told_result]
        await asyncio.wait(news, return_when=asyncio.FIRST_COMPLETED)
        if not rival.cancel():
            rival.result()
        if self._finished:
            return
        lost_at = self.daemon.now()
        await self._ranks.stop()
        self.daemon.abandon_jobs()
        if not self._leaving:
            self._lose_head(detached.result() or "It was stopped.", lost_at)

    # Meeting.

    async def _meet_in_time(self) -> Detached:
        meeting, began, spec = self._meeting, self._now(), self._spec
        end = self._began + spec.timeout if spec.timeout and self._began is not None else None
        pause, next_word = _FIRST_PAUSE, began + _FIRST_NOTICE
        while True:
            try:
                return await self._try_to_meet()
            except Unreachable as error:
                [why] = error.args
            told = f" It is the head according to {meeting.source}." * bool(meeting.source)
            told += f" {IF_A_TASK_DIED}" * meeting.complete
            if end and self._now() > end:
                detail = f"The job passed its time limit of {spec.timeout:g} s, without its head."
                self._leave(Failure("timeout", TIMED_OUT, time.time(), self._job, detail=detail))
            elif self._now() > began + meeting.patience:
                raise DisconnectedError(
                    f"Gave up after {meeting.patience:g} s: there is no head at "
                    f"{meeting.endpoint} ({why}).{told}",
                    "Start a copy on that host, and let the others reach that port. If the address "
                    "only leads there, as a proxy's does, give that copy --rdzv-conf is_host=1.",
                )
            elif self._now() > next_word:
                next_word = self._now() + _NEXT_NOTICE
                self._tell(Notice(f"Waiting for the head at {meeting.endpoint} ({why}).{told}"))
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)

    async def _try_to_meet(self) -> Detached:
        serves = self._meeting.serves
        if serves or (serves is None and await self._endpoint.is_ours()):
            if link := self._host():
                return await self._arrive(link)
            connect = partial(self._endpoint.connect, here=True)
        else:
            connect = partial(self._endpoint.connect, here=False)
        give_up = None
        while True:
            try:
                return await self._arrive(await connect())
            except _ToldToWait as told:
                wait: Wait = told.args[0]
                give_up = give_up or self._now() + wait.seconds
                if self._now() > give_up:
                    raise wait.refusal.error() from None
                await asyncio.sleep(_LONGEST_PAUSE)

    def _host(self) -> Link | None:
        """Become the head, unless the port is taken. Returns our own link to it."""
        if not (close := self._endpoint.listen(lambda *visit: rendezvous.admit(*visit))):
            return None
        root = Daemon(NO_NODE, self._shepherds, root=True, clock=time.time)
        settings = self._meet.settings.replace(launcher=None)
        head = head_of(root, client.Create(self._meet.name, [], settings, recovering=True))
        rendezvous = Rendezvous(head, root, self._arrival(""), close, self._endpoint.turned_away)
        self._hosting = rendezvous, root, close
        self._on_head(head)
        ours, theirs = MemoryLink.pair()
        theirs.on_message = partial(rendezvous.admit, theirs)
        return ours

    def _arrival(self, address: str) -> Arrive:
        elapsed = 0 if self._began is None else self._now() - self._began
        return Arrive(
            *(self._identity, RELEASE, self._meeting),
            self.daemon.info(self._meeting.address or address),
            *(shared_part(self._spec), self._ranks.layout, self._ranks.refusal),
            self._history.replace(elapsed=elapsed),
        )

    async def _ask(self, link: Link, on_seated: Callable[[Seated], object]) -> object:
        """Arrive, and return what `on_seated` does. Further messages may follow at once."""
        answer: asyncio.Future[object] = asyncio.get_running_loop().create_future()

        def answered(message: object) -> None:
            if not answer.done():
                answer.set_result(on_seated(message) if isinstance(message, Seated) else message)

        link.on_message = link.on_close = answered
        link.send(self._arrival(link.local_address))
        try:
            async with asyncio.timeout(self._meet.settings.heartbeat_timeout):
                outcome = await answer
        except TimeoutError:
            outcome = "no answer"
        finally:
            if link is not self._link:
                link.close()
        if isinstance(outcome, Refusal):
            raise outcome.error()
        if isinstance(outcome, Wait):
            raise _ToldToWait(outcome)
        if isinstance(outcome, str):
            raise Unreachable(outcome.rstrip(".").lower())
        return outcome

    async def _arrive(self, link: Link) -> Detached:
        detached = await self._ask(link, partial(self._attach, link))
        assert isinstance(detached, asyncio.Future)
        return detached

    def _attach(self, link: Link, seated: Seated) -> Detached:
        if seated.name != self.daemon.name:
            self._daemons.append(self._new_daemon(seated.name))
        self._link, detached = link, self.daemon.attach(link, seated.settings)
        link.on_message = partial(self._from_head, link.on_message)
        if self._meeting_task and self._leaving:
            self.daemon.terminate()
        return detached

    async def _look_for_rival(self) -> None:
        """Each copy that is told node rank 0 serves. Only one of them is at the endpoint.

        This ends only by raising the refusal of that one.
        """
        if self._hosting and not await self._endpoint.is_ours():
            while self._began is None:
                with suppress(Unreachable, _ToldToWait):
                    await self._ask(await self._endpoint.connect(), lambda _: None)
                await asyncio.sleep(_LOOK_FOR_RIVAL)
        await asyncio.Event().wait()

    def _new_daemon(self, name: str) -> Daemon:
        return Daemon(name, self._shepherds, make_local_job=self._ranks.make, clock=time.time)

    # Between the head and the client.

    def _from_head(self, to_daemon: Callable[[Record], None], message: Record) -> None:
        match message:
            case client.Launched(parent=None):
                self._note_launch(message)
            case client.Restarting(_, result, restarts):
                if not self._launched:  # It came too late for that attempt.
                    self._history = self._history.replace(seat=None)
                self._launched = None
                self._history = self._history.replace(
                    attempt=result.restarts + 1, restarts=restarts
                )
                if self._leaving:
                    return
                self._ranks.restart()
            case client.TicketMessage() | client.Step() | Notice():
                pass
            case _:
                to_daemon(message)
                return
        self._tell(message)

    def _note_launch(self, launched: client.Launched) -> None:
        self._launched, self._job, job_map = launched, launched.job, launched.map
        self._began = self._now() if self._began is None else self._began
        seat = job_map.index_of(self.daemon.name)
        self._history = History(
            launched.attempt + 1, launched.restarts, 0, len(job_map.hosts), seat
        )
        if self._hosting:  # Our own link has no address by which to tell the ranks' interface.
            addresses = self._hosting[1].services.link_addresses
            outward = (each for each in addresses if each and not is_loopback(each))
            self.daemon.services.link_address = next(outward, "")
        if self._spec.want_map:
            self._tell(self._ranks.mapped(job_map, self.daemon.name))

    def _tell(self, message: Record) -> None:
        if self._finished:
            return
        if isinstance(message, client.Launched):
            message = message.replace(node=self.daemon.name)
        if isinstance(message, client.TicketMessage):
            message = message.replace(ticket=self._ticket)
        if isinstance(message, client.Finished):
            self._told_result.set_result(None)
        self._client.send(message)

    def _from_client(self, message: Record) -> None:
        match message:
            case client.Interrupt(_, number, why):
                self.interrupt(number, why)
            case client.Forward(_, number):
                self._ranks.signal(number)
                if self._link:
                    self._link.send(message)
            case Call(id=0) | Cancel() | Call(request=Record(_tag="consoles.Attach")):
                self._calls = self._calls or self.daemon.exchange.session(self._client.send)
                self._calls.receive(message)
            case Call():  # The watchdog's.
                self._client.send(Reply(message.id, None, None, False))
            case _:
                self._ranks.receive(message)

    def _client_gone(self, _reason: str) -> None:
        self._ranks.orphan()
        self.interrupt(signal.SIGTERM, "was killed")

    # Endings.

    def interrupt(self, number: int, why: str = "") -> None:
        """That ends the job; or, if the job can start again, only this node's part in it."""
        number, link = int(number), self._link
        if self._finished:
            return
        if link and not link.closed and not self._spec.may_restart:
            link.send(client.Interrupt(self._ticket, number, why))
            return
        cause = Failure("interrupt", 128 + number, time.time(), self._job, signal=number)
        detail = "That holds only for this node, which has left. The others go on if they can."
        why = why or f"got {signal_name(number)}"
        self._leave(cause.replace(detail=detail * self._spec.may_restart), f"Its copy {why}.")
        if number == signal.SIGKILL:
            self._ranks.kill()

    def _leave(self, cause: Failure, why: str = "") -> None:
        self._leaving = self._leaving or cause
        if self._hosting:
            self._hosting[0].close()
        if self._link and not self._link.closed:
            self.daemon.terminate(cause.signal or signal.SIGTERM, why)
        elif self._meeting_task:
            self._meeting_task.cancel()

    def _lose_head(self, reason: str, when: float) -> None:
        spec, launched, self._launched = self._spec, self._launched, None
        detail = f"The link to the head at {self._meeting.endpoint} was lost. {reason}"
        if not launched:
            self._tell(Notice(f"{detail} Waiting for it to come back."))
            return
        cause = Failure("head", REFUSED, when, self._job, detail=detail)
        restarts = self._history.restarts + (not spec.elastic)
        if restarts > spec.max_restarts:
            self._finish(cause.replace(remedy="The output of the copy on that host may say why."))
            return
        self._history = self._history.replace(restarts=restarts)
        self._ranks.restart()
        self._tell(client.Restarting(self._ticket, self._result(cause, launched.map), restarts))

    def _result(self, cause: Failure, job_map: JobMap | None) -> JobResult:
        size, now = job_map.size if job_map else 0, time.time()
        started = 0 if self._began is None else now - (self._now() - self._began)
        result = JobResult(self._job, cause.status, size, [cause], [], started, now)
        return result.replace(restarts=max(self._history.attempt - 1, 0))

    def _finish(self, cause: Failure, refusal: Refusal | None = None) -> None:
        result = self._result(cause, self._launched.map if self._launched else None)
        self._tell(client.Finished(self._ticket, result, refusal))

    async def _shut_down(self) -> None:
        for daemon in reversed(self._daemons):
            await daemon.leave(for_good=False)
        if self._link:
            self._link.close()
        links = [self._client, *filter(None, [self._link])]
        if self._hosting:
            rendezvous, root, close = self._hosting
            close()
            links += [child.link for child in root.children.all]
            await root.leave(for_good=rendezvous.finished)
        self._client.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(JobSpec.grace):  # The client may be slow to read.
                await self._client.flushed()
            async with asyncio.timeout(_TO_FLUSH):
                await asyncio.gather(*(link.flushed() for link in links))


class _ToldToWait(Exception):
    """Its argument is the head's `Wait`."""
