"""PMI-1's meaning, for one job on one node: requests in, actions out, and no I/O.

A put is seen on this node at once, and on the others after the next barrier, with which it
travels. A get is always answered from here and never waits: libraries try keys that nobody puts.
"""

import os

from pyrun.orted.wireup.pmi import process_mapping
from pyrun.orted.wireup.pmi.wire import PmiCommand, Request, SpawnCommand, SpawnedProgram, answer
from pyrun.orted.wireup.spawn_info import hosts_named
from pyrun.protocol import names
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.job import App
from pyrun.protocol.record import Record
from pyrun.protocol.services import Spawn
from pyrun.protocol.text import decode, encode
from pyrun.protocol.tree import Launch

MAX_STORED = 1 << 26  # Bytes that one node's ranks may put.
_MAX_PORT = 960  # As for the process mapping.


class SendLine(Record):
    line: bytes


class EnterBarrier(Record):
    """Pass the whole job's data to `release`, and send what that returns."""

    data: bytes


class AskHead(Record):
    """Pass the reply to `answer_from_head`, and send what that returns."""

    request: Record
    answer: str


class AbortJob(Record):
    status: int
    message: str


Action = SendLine | EnterBarrier | AskHead | AbortJob


class Engine:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._store = {encode(key): encode(value) for key, value in launch.preput.items()}
        if mapping := process_mapping.process_mapping(launch.map):
            self._store[encode(process_mapping.KEY)] = encode(mapping)
        self._stored = 0
        self._unshared: list[bytes] = []
        self._last_shared: bytes | None = None
        self.initialized: set[int] = set()  # The ranks that are between init and finalize.

    def handle(self, rank: int, request: Request) -> Action:
        if isinstance(request, SpawnCommand):
            return AskHead(_spawn(request), "spawn_result")
        match request.name:
            case "barrier_in":
                data, self._unshared = b"".join(self._unshared), []
                return EnterBarrier(data)
            case "abort":
                # The stack is on the rank's stderr. From 4.3.1, MPICH's message is only "abort".
                message = request.fields.get("message", "").removesuffix(", error stack:")
                return AbortJob(request.number("exitcode"), "" if message == "abort" else message)
            case "publish_name":
                port = encode(request.text("port"))
                publish = names.Publish(request.text("service"), port, lifetime="job")
                return AskHead(publish, "publish_result")
            case "unpublish_name":
                return AskHead(names.Unpublish(request.text("service")), "unpublish_result")
            case "lookup_name":
                return AskHead(names.Lookup(request.text("service")), "lookup_result")
        return SendLine(self._answer(rank, request))

    def release(self, data: bytes) -> bytes:
        if data is not self._last_shared:  # Each rank here is released with the same data.
            self._last_shared, lines = data, data.split(b"\n")
            self._store.update(zip(lines[::2], lines[1::2], strict=False))
        return answer("barrier_out")

    def _answer(self, rank: int, request: PmiCommand) -> bytes:
        match request.name:
            case "get":
                value = self._store.get(encode(request.text("key")))
                if value is None:
                    return answer("get_result", -1, msg="key_not_found")
                return answer("get_result", msg="success", value=decode(value))
            case "put":
                return self._put(encode(request.text("key")), encode(request.text("value")))
            case "init":
                return self._init(rank, request)
            case "get_maxes":
                return answer("maxes", kvsname_max=256, keylen_max=64, vallen_max=1024)
            case "get_appnum":
                return answer("appnum", appnum=self._launch.map.app_of(rank))
            case "get_my_kvsname":
                return answer("my_kvsname", kvsname=self._launch.name)
            case "get_universe_size":
                return answer("universe_size", size=self._launch.universe_size)
            case "finalize":
                self.initialized.discard(rank)
                return answer("finalize_ack")
        raise ProtocolError(f"{request.name[:60]!r} is not a PMI-1 command.")

    def _init(self, rank: int, request: PmiCommand) -> bytes:
        if (version := request.number("pmi_version")) != 1:
            raise ProtocolError(f"It asked for PMI-{version}, but pyrun serves PMI-1 and PMIx.")
        self.initialized.add(rank)
        return answer("response_to_init", pmi_version=1, pmi_subversion=1)

    def _put(self, key: bytes, value: bytes) -> bytes:
        entry = b"%s\n%s\n" % (key, value)
        if self._stored + len(entry) > MAX_STORED:
            return answer("put_result", -1, msg="store_is_full")
        self._stored += len(entry)
        self._store[key] = value
        self._unshared.append(entry)
        return answer("put_result", msg="success")


def answer_from_head(name: str, reply: Reply) -> bytes:
    if reply.refusal:
        return answer(name, 1, msg=reply.refusal.kind)
    if not isinstance(reply.value, names.Published):
        return answer(name, info="ok", msg="success")
    # A rank of another dialect may have published anything, and a line has to hold it.
    port = decode(reply.value.value)
    if reply.value.form == "msgpack" or not port.isprintable() or not 0 < len(port) <= _MAX_PORT:
        return answer(name, 1, msg="not_a_port_name")
    return answer(name, port=port.replace(" ", "\\ "), info="ok", msg="success")


def _spawn(request: SpawnCommand) -> Spawn:
    programs = request.programs
    return Spawn(
        [App(_argv(program), program.info.get("wdir", "")) for program in programs],
        [program.count for program in programs],
        [hosts_named(each.info.get("host") or each.info.get("hosts", "")) for each in programs],
        request.preput,
    )


def _argv(program: SpawnedProgram) -> list[str]:
    """MPICH leaves the info key `path`, the program's folder, to its launcher."""
    name, *arguments = program.argv
    return [os.path.join(program.info.get("path", ""), name), *arguments]
