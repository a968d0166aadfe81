"""A job's shipped files as they arrive on one node, before its ranks start."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pyrun.orted.system.ship import Unpacked, Unpacker, name_of_copy, use_copies
from pyrun.orted.system.threads import in_thread
from pyrun.protocol import tree
from pyrun.protocol.errors import LimitError, PyrunError
from pyrun.protocol.job import App, ShippedFile
from pyrun.protocol.record import Record
from pyrun.protocol.ship import kept_in

_TO_DISCARD = 5.0  # Seconds.


class Shipment:
    def __init__(
        self,
        launch: tree.Launch,
        files: list[ShippedFile],
        node: str,
        up: Callable[[Record], None],
        on_leave: list[Callable[[], Awaitable[object]]],
    ) -> None:
        """`files` came with the launch. The daemon awaits all of `on_leave` before it exits."""
        self._key, self._shipping = (launch.job, launch.attempt), launch.spec.shipping
        self._files, self._node, self._up, self._on_leave = files, node, up, on_leave
        self._caller = launch.spec.host
        self._unpacker = Unpacker(launch, node)
        self._pieces: asyncio.Queue[tree.Files] = asyncio.Queue()  # The client's window bounds it.

    def add(self, piece: tree.Files) -> None:
        self._pieces.put_nowait(piece)

    def holds(self, path: str) -> bool:
        return name_of_copy(path, self._shipping) is not None

    async def unpack(self, apps: list[App], callers: dict[str, str]) -> tuple[Unpacked, list[App]]:
        """Returns the apps as they are to start. If it fails or is cancelled, it leaves nothing."""
        over = asyncio.Event()
        self._on_leave.append(over.wait)
        try:
            await in_thread(self._begin)
            if self._shipping and self._shipping.streamed:
                await self._take_stream()
            return self._unpacker.unpacked, await in_thread(self._use_copies, apps, callers)
        except BaseException:
            with suppress(TimeoutError, LimitError):
                async with asyncio.timeout(_TO_DISCARD):
                    await in_thread(self._unpacker.discard)
            raise
        finally:
            self._on_leave.remove(over.wait)
            over.set()

    def report_kept(self, folder: str) -> list[str]:
        """Ranks have left files there. Returns the notes for the user, if nobody is to fetch."""
        if self._shipping and self._shipping.home:
            self._up(tree.Kept(*self._key, self._node, folder))
            return []
        return [kept_in(folder)]

    def _begin(self) -> None:
        self._unpacker.begin(self._shipping.size if self._shipping else 0)
        self._unpacker.write(self._files)

    def _use_copies(self, apps: list[App], callers: dict[str, str]) -> list[App]:
        folder, _ = self._unpacker.unpacked
        callers_host = self._caller == os.uname().nodename
        return [
            use_copies(app, self._files, folder, self._shipping, callers, callers_host)
            for app in apps
        ]

    async def _take_stream(self) -> None:
        stored, last = 0, False
        while not last:
            self._up(tree.Stored(*self._key, stored))
            pieces = [await self._pieces.get()]
            while not self._pieces.empty():
                pieces.append(self._pieces.get_nowait())
            if problem := pieces[-1].problem:
                raise PyrunError(problem, "Leave the files to ship alone until the ranks start.")
            await in_thread(self._unpacker.write, [f for piece in pieces for f in piece.files])
            stored, last = stored + len(pieces), pieces[-1].last
