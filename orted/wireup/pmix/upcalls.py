"""What libpmix asks of its host, translated into calls to the node daemon.

An upcall runs on libpmix's thread. It copies its arguments, sends a call and returns; the reply
then completes it, back on that thread. The signatures are those of pmix_server.h.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import partial
from typing import Any, Protocol

from pyrun.orted.wireup.pmix import SERVER_NAMESPACE, abi, groups, requests
from pyrun.orted.wireup.pmix.libpmix import Libpmix
from pyrun.protocol import names, pmix
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.pmix import WILDCARD, Proc
from pyrun.protocol.record import Record
from pyrun.protocol.services import Spawned
from pyrun.protocol.text import encode

Callback = Callable[..., None]

_ARRAY = (c_void_p, c_size_t)
_OP = (abi.OpCallback, c_void_p)
_LOAN = (abi.LoanCallback, c_void_p)
# By slot in pmix_server_module_t: the method, and its arguments.
_UPCALLS: dict[int, tuple[str, tuple[Any, ...]]] = {
    0: ("client_connected", (c_void_p, c_void_p, *_OP)),
    1: ("client_finalized", (c_void_p, c_void_p, *_OP)),
    2: ("abort", (c_void_p, c_void_p, c_int, c_char_p, *_ARRAY, *_OP)),
    3: ("fence", (*_ARRAY, *_ARRAY, *_ARRAY, *_LOAN)),
    4: ("direct_modex", (c_void_p, *_ARRAY, *_LOAN)),
    5: ("publish", (c_void_p, *_ARRAY, *_OP)),
    6: ("lookup", (c_void_p, c_void_p, *_ARRAY, abi.ArrayCallback, c_void_p)),
    7: ("unpublish", (c_void_p, c_void_p, *_ARRAY, *_OP)),
    8: ("spawn", (c_void_p, *_ARRAY, *_ARRAY, abi.SpawnCallback, c_void_p)),
    9: ("connect", (*_ARRAY, *_ARRAY, *_OP)),
    10: ("disconnect", (*_ARRAY, *_ARRAY, *_OP)),
    15: ("query", (c_void_p, *_ARRAY, *_LOAN)),
    17: ("log", (c_void_p, *_ARRAY, *_ARRAY, *_OP)),
    19: ("job_control", (c_void_p, *_ARRAY, *_ARRAY, *_LOAN)),
    25: ("group", (c_int, c_char_p, *_ARRAY, *_ARRAY, *_LOAN)),
}

# The only process sets are those that MPI defines itself.
_ANSWERS: dict[str, tuple[int, Any]] = {
    "pmix.qry.psetnum": (abi.SIZE, 0),
    "pmix.qry.psets": (abi.STRING, ""),
}
_FOREIGN_PORT = pmix.Log(f"pyrun: cannot connect. The port is another run's. {pmix.ONE_UNIVERSE}")


class UpcallHost(Protocol):
    node: str
    library: Libpmix
    local: dict[str, pmix.Namespace]
    known: dict[str, pmix.Namespace]

    def call(
        self, caller: Proc, request: Record, on_reply: Callable[[Reply], None] | None = None
    ) -> None: ...

    def learn(self, jobs: list[pmix.Namespace]) -> None: ...


class Upcalls:
    def __init__(self, host: UpcallHost) -> None:
        self._host = host
        self._library = host.library
        self._foreign: set[bytes] = set()  # What lookups found of other universes: their ports.

    def table(self) -> dict[int, Any]:
        return {
            slot: ctypes.CFUNCTYPE(c_int, *types)(_guarded(getattr(self, name)))
            for slot, (name, types) in _UPCALLS.items()
        }

    def client_connected(self, proc: int, *_: object) -> int:
        self._host.call(abi.read_proc(proc), pmix.Connected())
        return abi.OPERATION_SUCCEEDED

    def client_finalized(self, proc: int, _: int, done: Callback, token: int) -> None:
        # The rank waits for this, so the daemon hears of its finalizing before its exit.
        self._perform(abi.read_proc(proc), [pmix.Finalized()], done, token)

    def abort(self, proc: int, _: int, status: int, message: bytes | None, *rest: Any) -> None:
        *_procs, done, token = rest  # MPI has no way to end only some ranks.
        self._perform(
            abi.read_proc(proc), [pmix.Abort(status, abi.read_text(message))], done, token
        )

    def log(self, proc: int, infos: int, count: int, *rest: Any) -> None:
        *_directives, done, token = rest
        values = abi.read_values(infos, count)
        texts = (values.get("pmix.log.stderr"), values.get("pmix.log.stdout"))
        logs = [pmix.Log(text) for text in texts if isinstance(text, str)]
        self._perform(abi.read_proc(proc), logs, done, token)

    def job_control(self, *_: object) -> int:
        # libpmix keeps the list of files to clean up itself, but only if this upcall exists.
        return abi.ERR_NOT_SUPPORTED

    def query(self, _: int, queries: int, count: int, done: Callback, token: int) -> int | None:
        asked = abi.read_array(abi.QueryStruct, queries, count)
        keys = [key for query in asked for key in abi.read_strings(query.keys)]
        found = [(key, *_ANSWERS[key]) for key in keys if key in _ANSWERS]
        if not found:
            return abi.ERR_NOT_FOUND
        self._library.on_its_thread(
            lambda: self._lend_infos(done, token, abi.SUCCESS, found, abi.Arena())
        )
        return None

    # Data.

    def fence(
        self, procs: int, count: int, _: int, __: int, data: int, size: int, *completion: Any
    ) -> None:
        participants, blob = abi.read_procs(procs, count), abi.read_bytes(data, size)
        finish = self._data_giver(*completion)
        if len(participants) == 1 and participants[0][1] == WILDCARD:
            self._ask(participants[0], pmix.Fence(blob), finish)
        else:
            self._gather("fence", participants, blob, finish)

    def direct_modex(self, proc: int, _: int, __: int, done: Callback, token: int) -> int | None:
        name, rank = abi.read_proc(proc)
        owner = self._host.known.get(name)
        if owner is None or rank >= owner.map.size:
            return abi.ERR_NOT_FOUND
        request = pmix.FetchData(owner.map.host_of(rank), (name, rank))
        self._ask((name, WILDCARD), request, self._data_giver(done, token))
        return None

    # Ranks of several jobs.

    def connect(self, procs: int, count: int, _: int, __: int, done: Callback, token: int) -> None:
        participants = abi.read_procs(procs, count)
        self._gather("connect", participants, b"", lambda status, _: done(status, token))

    def disconnect(
        self, procs: int, count: int, _: int, __: int, done: Callback, token: int
    ) -> None:
        participants = abi.read_procs(procs, count)
        self._gather("disconnect", participants, b"", lambda status, _: done(status, token))

    def group(self, operation: int, name: bytes, procs: int, count: int, *rest: Any) -> int | None:
        infos, info_count, done, token = rest
        if operation != abi.GROUP_CONSTRUCT:
            return abi.OPERATION_SUCCEEDED  # libpmix 5 repeats a destruction that is left pending.
        members = abi.read_procs(procs, count)

        def prepare(status: int, gathered: pmix.Gathered | None) -> Callable[[], None]:
            arena = abi.Arena()
            results = groups.results(self._library, arena, members, gathered) if gathered else []
            return lambda: self._lend_infos(done, token, status, results, arena)

        share = groups.local_share(self._library, infos, info_count)
        self._gather_and_prepare(f"group {abi.read_text(name)}", members, share, prepare)
        return None

    def spawn(
        self, proc: int, infos: int, info_count: int, apps: int, count: int, *completion: Any
    ) -> None:
        done, token = completion
        caller = abi.read_proc(proc)
        listed = abi.read_array(abi.AppStruct, apps, count)

        def finish(status: int, spawned: Spawned | None) -> None:
            done(status, abi.namespace(spawned.name if spawned else ""), token)

        self._ask(caller, requests.spawn(abi.read_values(infos, info_count), listed), finish)

    # Names.

    def publish(self, proc: int, infos: int, count: int, done: Callback, token: int) -> None:
        caller, publishes = abi.read_proc(proc), requests.publish(abi.read_values(infos, count))
        if self._foreign.isdisjoint(requests.ports_visited(publishes)):
            self._perform(caller, publishes, done, token)
        else:  # Any later refusal would abort the port's owner too, and leave this rank waiting.
            self._ask_all(caller, [_FOREIGN_PORT], lambda _: done(abi.ERR_UNREACH, token))

    def unpublish(self, proc: int, keys: int, infos: int, count: int, *completion: Any) -> None:
        unpublishes = requests.unpublish(abi.read_strings(keys), abi.read_values(infos, count))
        self._perform(abi.read_proc(proc), unpublishes, *completion)

    def lookup(self, proc: int, keys: int, infos: int, count: int, *completion: Any) -> None:
        done, token = completion
        lookups = requests.lookup(abi.read_strings(keys), abi.read_values(infos, count))

        def finish(replies: list[Reply]) -> None:
            found = [each.value for each in replies if isinstance(each.value, names.Published)]
            self._foreign.update(published.value for published in found if published.run)
            arena, entries = abi.Arena(), (abi.PdataStruct * len(found))()
            for entry, published in zip(entries, found, strict=True):
                entry.key = encode(published.name)
                entry.proc = abi.proc_struct(self._publisher(published))
                arena.store(entry.value, *requests.published_value(published))
            status = abi.SUCCESS if found else requests.status(replies)
            done(status, ctypes.addressof(entries) if found else None, len(found), token)

        self._ask_all(abi.read_proc(proc), lookups, finish)

    def _publisher(self, published: names.Published) -> Proc:
        for namespace in list(self._host.known.values()):
            if namespace.job == published.job and not published.run:
                return namespace.name, published.rank or 0
        return SERVER_NAMESPACE, 0

    # From upcall to completion.

    def _gather(
        self, operation: str, participants: list[Proc], data: bytes, finish: Callback
    ) -> None:
        self._gather_and_prepare(
            operation, participants, data, lambda *outcome: partial(finish, *outcome)
        )

    def _gather_and_prepare(
        self,
        operation: str,
        participants: list[Proc],
        data: bytes,
        prepare: Callable[..., Callable[[], object]],
    ) -> None:
        """`prepare(status, value)` runs on the host's thread, and its result on libpmix's."""
        shares = requests.shares(participants, list(self._host.local.values()), self._host.node)
        if not shares:
            raise PyrunError("The participants' job has ended.")

        def on_reply(reply: Reply) -> None:
            if isinstance(reply.value, pmix.Gathered):
                self._host.learn(reply.value.jobs)
            self._library.on_its_thread(prepare(requests.status([reply]), reply.value))

        request = pmix.Gather(operation, participants, shares, data)
        self._host.call((shares[0][0].name, WILDCARD), request, on_reply)

    def _ask(self, caller: Proc, request: Record, finish: Callback) -> None:
        """Then `finish(status, value)`."""
        self._ask_all(
            caller, [request], lambda replies: finish(requests.status(replies), replies[0].value)
        )

    def _perform(self, caller: Proc, calls: list[Any], done: Callback | None, token: int) -> None:
        self._ask_all(caller, calls, lambda replies: done and done(requests.status(replies), token))

    def _ask_all(
        self, caller: Proc, calls: list[Any], finish: Callable[[list[Reply]], object]
    ) -> None:
        replies: list[Reply] = []

        def on_reply(reply: Reply) -> None:
            replies.append(reply)
            if len(replies) == len(calls):
                self._library.on_its_thread(lambda: finish(replies))

        for request in calls:
            self._host.call(caller, request, on_reply)
        if not calls:
            self._library.on_its_thread(lambda: finish(replies))

    def _data_giver(self, done: Callback, token: int) -> Callback:
        def finish(status: int, answer: pmix.Data | pmix.Gathered | None) -> None:
            arena, data = abi.Arena(), answer.data if answer else b""
            address = arena.bytes(data) if data else None
            done(status, address, len(data), token, *self._library.lend(arena))

        return finish

    def _lend_infos(
        self, done: Callback, token: int, status: int, infos: list[abi.Attribute], arena: abi.Arena
    ) -> None:
        address = arena.infos(infos) if infos else None
        done(status, address, len(infos), token, *self._library.lend(arena))


def _guarded(method: Callable[..., int | None]) -> Callable[..., int]:
    def upcall(*arguments: object) -> int:
        try:
            return method(*arguments) or abi.SUCCESS
        except PyrunError:
            return abi.ERR_BAD_PARAM
        except BaseException:  # ctypes would swallow it, and the job would hang.
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    return upcall
