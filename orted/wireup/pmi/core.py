"""What PMI-1 and PMI-2 share, for one job on one node: the store, and what an engine may ask for.

A put is seen on this node at once, and on the others after the next barrier, with which it
travels. A get is always answered from here and never waits: libraries try keys that nobody puts.
"""

import os
from collections.abc import Callable

from pyrun.orted.wireup.pmi import process_mapping
from pyrun.orted.wireup.pmi.wire import SpawnCommand, SpawnedProgram
from pyrun.orted.wireup.spawn_info import from_pmi
from pyrun.protocol import names
from pyrun.protocol.calls import Reply
from pyrun.protocol.job import App
from pyrun.protocol.record import Record
from pyrun.protocol.services import Spawn
from pyrun.protocol.text import decode, encode
from pyrun.protocol.tree import Launch

MAX_STORED = 1 << 26  # Bytes that one node's ranks may put.
BARRIER = "an MPI barrier"
_MAX_PORT = 960  # As for the process mapping.


class Answer(Record):
    data: bytes
    others: list[tuple[int, bytes]] = []  # For ranks that have waited for this request.


class EnterBarrier(Record):
    kind: str
    data: bytes
    answer: Callable[[bytes], bytes]  # Gets the whole job's data.


class AskHead(Record):
    request: Record
    answer: Callable[[Reply], bytes]


class AbortJob(Record):
    status: int
    message: str


Action = Answer | EnterBarrier | AskHead | AbortJob


class Core:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.initialized: set[int] = set()  # The ranks that are between init and finalize.
        self._store = {encode(key): encode(value) for key, value in launch.preput.items()}
        if mapping := process_mapping.process_mapping(launch.map):
            self._store[encode(process_mapping.KEY)] = encode(mapping)
        self._stored = 0
        self._unshared: list[bytes] = []
        self._last_shared: bytes | None = None

    def get(self, key: str) -> str | None:
        value = self._store.get(encode(key))
        return None if value is None else decode(value)

    def put(self, key: str, value: str) -> str | None:
        """Returns why not, in one word."""
        if refusal := self.reserve(key, value):
            return refusal
        self._store[encode(key)] = encode(value)
        self._unshared.append(encode(f"{key}\0{value}\0"))
        return None

    def reserve(self, key: str, value: str) -> str | None:
        """Count an entry towards the limit. Returns why it cannot be kept, in one word."""
        if "\0" in key or "\0" in value:
            return "not_text"
        if self._stored + (size := len(key) + len(value) + 2) > MAX_STORED:
            return "store_is_full"
        self._stored += size
        return None

    def barrier(self, answer: bytes) -> EnterBarrier:
        def release(shared: bytes) -> bytes:
            if shared is not self._last_shared:  # Each rank here is released with the same data.
                self._last_shared, words = shared, shared.split(b"\0")
                self._store.update(zip(words[::2], words[1::2], strict=False))
            return answer

        data, self._unshared = b"".join(self._unshared), []
        return EnterBarrier(BARRIER, data, release)


def publish(service: str, port: str) -> names.Publish:
    return names.Publish(service, encode(port), lifetime="job")


def port_of(published: names.Published) -> str | None:
    """A rank of another dialect may have published anything, and an answer has to hold it."""
    port = decode(published.value)
    fits = published.form != "msgpack" and port.isprintable() and 0 < len(port) <= _MAX_PORT
    return port if fits else None


def spawn(request: SpawnCommand) -> Spawn:
    programs = request.programs
    return Spawn(
        [App(_argv(program), program.info.get("wdir", "")) for program in programs],
        [program.count for program in programs],
        preput=request.preput,
        keys=[from_pmi(program.info) for program in programs],
        as_hydra=True,
    )


def _argv(program: SpawnedProgram) -> list[str]:
    """MPICH leaves the info key `path`, the program's folder, to its launcher."""
    name, *arguments = program.argv
    return [os.path.join(program.info.get("path", ""), name), *arguments]
