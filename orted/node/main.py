"""A node daemon's process: it joins a parent, serves it, and then leaves or rejoins."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import Any, NoReturn

from pyrun.orted import running
from pyrun.orted.early import EarlyShepherd
from pyrun.orted.inside.signals import FOR_RANKS
from pyrun.orted.node.daemon import Daemon
from pyrun.orted.node.environment import step_variables
from pyrun.orted.node.shepherds import ShepherdPool
from pyrun.orted.running import log
from pyrun.protocol.calls import Refusal
from pyrun.protocol.contact import Contact, read_contact
from pyrun.protocol.dial import NobodyListensError, dial
from pyrun.protocol.errors import DisconnectedError, PyrunError
from pyrun.protocol.hello import Hello, check_hello
from pyrun.protocol.job import initial_environment
from pyrun.protocol.membership import Adopt, Join, Joined, Redirect, StartFailure
from pyrun.protocol.record import Record

_REJOIN_TIMEOUT = 10.0  # For each try.
_FIRST_DELAY = 0.2
_LONGEST_DELAY = 5.0


def run_started(start: dict[str, Any], shepherd: EarlyShepherd) -> NoReturn:
    running.run(_serve_started(start, shepherd), b"pyrun-node")


async def _serve_started(start: dict[str, Any], shepherd: EarlyShepherd) -> None:
    """A daemon that a launcher started lasts as long as its head."""
    check_hello(Hello(*start["hello"]), "the head")
    name = os.environ[start["name_variable"]] if start["name_variable"] else start["name"]

    async def live(node: NodeMembership) -> None:
        await node.serve(Contact(*start["contact"]), start["time_left"])
        while node.may_rejoin():
            assert node.terms and node.terms.head
            give_up = asyncio.get_running_loop().time() + node.terms.patience
            await node.keep_trying(node.terms.head.replace, give_up)

    node = NodeMembership(name, None, shepherd, lambda: None)
    if node.daemon.services.in_step and start["given"]:
        node.daemon.services.step_variables = step_variables(start["given"], initial_environment())
    await _run(node, live)


async def serve_joined(
    contact_file: str,
    name: str,
    slots: int | None,
    shepherd: EarlyShepherd | None,
    on_joined: Callable[[], None],
) -> None:
    """A daemon that runs as a service lasts until it is told to stop, and outlives any head."""

    async def live(node: NodeMembership) -> None:
        while not node.daemon.leaving:
            # A new head may have written another file.
            await node.keep_trying(lambda: read_contact(contact_file), None)

    await _run(NodeMembership(name, slots, shepherd, on_joined), live)


async def _run(node: "NodeMembership", live: Callable[["NodeMembership"], Any]) -> None:
    living = asyncio.ensure_future(live(node))
    running.on_termination(lambda: node.daemon.terminate() if node.attached else living.cancel())
    for number in FOR_RANKS - {signal.SIGTERM} if node.daemon.services.in_step else ():
        asyncio.get_running_loop().add_signal_handler(number, node.daemon.pass_on, number)
    try:
        await asyncio.wait([living])
    finally:
        await node.daemon.leave(for_good=node.dismissed)
        await node.hang_up()
    if not living.cancelled():
        living.result()


class NodeMembership:
    """A daemon's membership of a universe."""

    def __init__(
        self,
        name: str,
        slots: int | None,
        shepherd: EarlyShepherd | None,
        on_joined: Callable[[], None],
    ) -> None:
        self.daemon = Daemon(name, ShepherdPool(shepherd))
        self.terms: Adopt | None = None
        self.attached = False
        self.dismissed = False  # By the parent, rather than cut off from it.
        self._slots = slots
        self._on_joined = on_joined
        self._given_up = False

    def may_rejoin(self) -> bool:
        over = self.dismissed or self.daemon.leaving or self._given_up
        return bool(not over and self.terms and self.terms.head)

    async def keep_trying(self, contact: Callable[[], Contact], give_up: float | None) -> None:
        """Join with back-off, and serve. With a time to `give_up`, a closed port ends it too."""
        delay, said = _FIRST_DELAY, ""
        while True:
            try:
                await self.serve(contact(), _REJOIN_TIMEOUT)
                return
            except PyrunError as error:
                late = give_up is not None and asyncio.get_running_loop().time() > give_up
                if late or (give_up is not None and isinstance(error, NobodyListensError)):
                    self._given_up = True
                    return
                if str(error) != said:
                    log(f"{(said := str(error))} Trying again.")
            await asyncio.sleep(delay * (0.5 + os.urandom(1)[0] / 512))
            delay = min(2 * delay, _LONGEST_DELAY)

    async def serve(self, contact: Contact, timeout: float) -> None:
        """Join, and return when the parent is lost or has sent us away."""
        daemon = self.daemon
        await self.hang_up()
        terms, detached = await self._join(contact, timeout)
        self.terms, self.attached, self.dismissed = terms, True, False
        log(f"Joined the universe {terms.universe} as {daemon.name}.")
        reporting = running.background(self._report(terms, contact.key))
        try:
            reason = await detached
            if reason and daemon.services.in_step:
                await daemon.outlast_parent()
        finally:
            self.attached = False
            reporting.cancel()
        self.dismissed = reason is None and not daemon.leaving
        log(f"Lost the head. {reason}" if reason else "Left the universe.")
        daemon.abandon_jobs()
        if not self.dismissed:
            daemon.children.drop_all()  # Each of them rejoins or leaves by itself.

    async def hang_up(self) -> None:
        """Last of all: the parent takes this to mean that nothing is left here."""
        if self.terms:
            self.daemon.parent.close()
            await asyncio.wait([running.background(self.daemon.parent.flushed())], timeout=1)

    async def _join(
        self, contact: Contact, timeout: float
    ) -> tuple[Adopt, "asyncio.Future[str | None]"]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        link = await dial(contact, "its parent", timeout)
        first: asyncio.Future[tuple[Any, Any]] = loop.create_future()

        def answered(answer: Record | None) -> None:
            if first.done():
                return
            # Attach now: the next message may be in the same packet.
            adopted = isinstance(answer, Adopt) and self.daemon.attach(link, answer.settings)
            first.set_result((answer, adopted))

        link.on_message = answered
        link.on_close = lambda _: answered(None)
        link.send(Join(self.daemon.name))
        try:
            async with asyncio.timeout_at(deadline):
                answer, detached = await first
        except TimeoutError:
            answer = None
        if isinstance(answer, Adopt):
            if answer.head and answer.head.port == contact.port and link.peer_address:
                # Of the head's addresses we know the one that works: see NobodyListensError.
                known = [each for each in answer.head.addresses if each == link.peer_address]
                head = answer.head.replace(addresses=known or answer.head.addresses)
                answer = answer.replace(head=head)
            return answer, detached
        link.close()
        if isinstance(answer, Redirect):
            parent = contact.replace(addresses=answer.addresses, port=answer.port)
            return await self._join(parent, deadline - loop.time())
        if isinstance(answer, Refusal):
            raise answer.error()
        raise DisconnectedError(f"The daemon at {contact.where()} did not take this one in.")

    async def _report(self, terms: Adopt, key: str) -> None:
        daemon, below = self.daemon, Joined([])
        if terms.below:
            from pyrun.orted.tree.bootstrap import Bootstrap
            from pyrun.orted.tree.listener import Listener

            try:
                daemon.bootstrap = bootstrap = Bootstrap(daemon, Listener(terms.settings), terms)
                bootstrap.open(key)
                bootstrap.start()
                below = await bootstrap.gather()
            except PyrunError as error:
                below = Joined([], [StartFailure([daemon.name], "listen", "", str(error))])
        own = daemon.info(daemon.parent.local_address, self._slots)
        daemon.parent.send(below.replace(nodes=[own, *below.nodes]))
        self._on_joined()
