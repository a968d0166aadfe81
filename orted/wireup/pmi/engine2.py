"""PMI-2's meaning, for one job on one node: requests in, actions out, and no I/O.

It adds two things to PMI-1: attributes that only the ranks of one node see, for which a rank may
wait, and Slurm's ring, in which each rank learns a value of its two neighbours'.
"""

import re
from functools import partial

from pyrun.orted.wireup.pmi import core
from pyrun.orted.wireup.pmi.core import AbortJob, Action, Answer, AskHead, Core, EnterBarrier
from pyrun.orted.wireup.pmi.wire2 import Pmi2Command, answer
from pyrun.protocol import names
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.services import Spawned
from pyrun.protocol.text import decode, encode

MAX_WAITING = 64  # Requests of one rank, which has one for each thread at most.
_SPAWNER = "pyrun-spawner"  # The key under which a spawned job has its parent's name.
# Slurm's client sends no status, but MPICH and MVAPICH spell it out in their message.
_ABORT_CALL = re.compile(r"MPI_Abort\([^,()]*, (-?\d{1,10})\)")


class Engine2:
    def __init__(self, shared: Core) -> None:
        self._core = shared
        self._launch = shared.launch
        self._attributes: dict[str, str] = {}
        self._waiting: dict[int, list[Pmi2Command]] = {}  # For attributes, by rank.
        self._ring: tuple[bytes, dict[int, list[str]]] = b"", {}

    def handle(self, rank: int, request: Pmi2Command) -> Action:
        on_reply = partial(_answer_from_head, request)
        match request.name:
            case "kvs-fence":
                return self._core.barrier(answer(request))
            case "ring":
                return self._enter_ring(rank, request)
            case "info-putnodeattr":
                return self._put_attribute(request)
            case "abort":
                return _abort(request)
            case "spawn" if request.spawn:
                preput = request.spawn.preput | {_SPAWNER: self._launch.name}
                return AskHead(core.spawn(request.spawn.replace(preput=preput)), on_reply)
            case "name-publish":
                return AskHead(core.publish(request.text("name"), request.text("port")), on_reply)
            case "name-unpublish":
                return AskHead(names.Unpublish(request.text("name")), on_reply)
            case "name-lookup":
                return AskHead(names.Lookup(request.text("name")), on_reply)
        return Answer(self._answer(rank, request))

    def _answer(self, rank: int, request: Pmi2Command) -> bytes:
        launch = self._launch
        match request.name:
            case "kvs-get":
                ours = request.fields.get("jobid", "") in ("", launch.name)
                return _found(request, self._core.get(request.text("key")) if ours else None)
            case "kvs-put":
                refusal = self._core.put(request.text("key"), request.text("value"))
                return answer(request, error=refusal or "")
            case "info-getnodeattr":
                return self._get_attribute(rank, request)
            case "info-getjobattr":
                if (key := request.text("key")) == "universeSize":
                    return _found(request, str(launch.universe_size))
                return _found(request, self._core.get(key))
            case "fullinit":
                return self._init(rank, request)
            case "job-getid":
                return answer(request, {"jobid": launch.name})
            case "job-connect" | "job-disconnect":
                return answer(request, error="another job's keys cannot be read")
            case "finalize":
                self._core.initialized.discard(rank)
                self._waiting.pop(rank, None)
                return answer(request)
        raise ProtocolError(f"{request.name[:60]!r} is not a PMI-2 command.")

    def _init(self, rank: int, request: Pmi2Command) -> bytes:
        launch = self._launch
        self._core.initialized.add(rank)
        told: dict[str, object] = {"pmi-version": 2, "pmi-subversion": 0, "rank": rank}
        told |= {"size": launch.map.size, "appnum": launch.map.app_of(rank)}
        if launch.preput:  # As for PMI_SPAWNED: a job that `me.spawn` starts has no MPI parent.
            told["spawner-jobid"] = launch.preput.get(_SPAWNER, launch.parent)
        return answer(request, told | {"debugged": False, "pmiverbose": False})

    def _put_attribute(self, request: Pmi2Command) -> Answer:
        key, value = request.text("key"), request.text("value")
        if refusal := self._core.reserve(key, value):
            return Answer(answer(request, error=refusal))
        self._attributes[key] = value
        woken = []
        for rank, waiting in self._waiting.items():
            woken += [(rank, _found(each, value)) for each in waiting if each.text("key") == key]
            waiting[:] = [each for each in waiting if each.text("key") != key]
        return Answer(answer(request), woken)

    def _get_attribute(self, rank: int, request: Pmi2Command) -> bytes:
        value = self._attributes.get(request.text("key"))
        if value is not None or request.fields.get("wait", "").upper() != "TRUE":
            return _found(request, value)
        waiting = self._waiting.setdefault(rank, [])
        if len(waiting) == MAX_WAITING:
            raise ProtocolError(f"It waits for more than {MAX_WAITING} PMI attributes at once.")
        waiting.append(request)
        return b""

    def _enter_ring(self, rank: int, request: Pmi2Command) -> Action:
        """The ring is in the order of the ranks."""
        left, right = request.text("ring-left"), request.text("ring-right")
        if refusal := self._core.reserve(left, right):
            return Answer(answer(request, error=refusal))

        def release(shared: bytes) -> bytes:
            if shared is not self._ring[0]:  # Each rank here is released with the same data.
                words = decode(shared).split("\0")[:-1]
                sides = {int(words[i]): words[i + 1 : i + 3] for i in range(0, len(words), 3)}
                self._ring = shared, sides
            sides, size = self._ring[1], self._launch.map.size
            before, after = sides[(rank - 1) % size][1], sides[(rank + 1) % size][0]
            return answer(request, {"ring-count": rank, "ring-left": before, "ring-right": after})

        return EnterBarrier("a PMI ring", encode(f"{rank}\0{left}\0{right}\0"), release)


def _found(request: Pmi2Command, value: str | None) -> bytes:
    return answer(request, {"found": False} if value is None else {"found": True, "value": value})


def _abort(request: Pmi2Command) -> AbortJob:
    text = request.fields.get("msg") or request.fields.get("message", "")
    message = text.partition("\n")[0].removesuffix(", error stack:")  # The rest is on its stderr.
    if "exitcode" in request.fields:
        return AbortJob(request.number("exitcode"), message)
    call = _ABORT_CALL.search(message)
    return AbortJob(int(call[1]) if call else 1, message)


def _answer_from_head(request: Pmi2Command, reply: Reply) -> bytes:
    if reply.refusal:
        return answer(request, error=reply.refusal.kind)
    if isinstance(reply.value, Spawned):
        return answer(request, {"jobid": reply.value.name})
    if not isinstance(reply.value, names.Published):
        return answer(request)
    if (port := core.port_of(reply.value)) is None:
        return answer(request, error="not_a_port_name")
    # Slurm's client reads `value`, and MPICH's `port`.
    return answer(request, {"found": True, "value": port, "port": port})
