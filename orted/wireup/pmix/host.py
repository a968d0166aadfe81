"""The process that hosts libpmix for one job, and for those that it spawns, on one node.

It is a child of the node daemon, so that a crash in libpmix costs those jobs and nothing else. Its
stdin is a socket to the daemon, and it lives as long as that is open. This thread reads from it;
libpmix's thread runs the upcalls.
"""

import itertools
import os
import socket
import sys
from collections.abc import Callable

from pyrun.orted.inside import cleanup
from pyrun.orted.wireup.pmix import abi, private_socket
from pyrun.orted.wireup.pmix.attributes import job_attributes, job_folder, local_attributes
from pyrun.orted.wireup.pmix.libpmix import Libpmix
from pyrun.orted.wireup.pmix.upcalls import Upcalls
from pyrun.protocol import pmix
from pyrun.protocol.calls import Call, Refusal, Reply
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError, NotFoundError, PyrunError
from pyrun.protocol.record import Record

_SETTINGS = {
    "PMIX_MCA_gds": "hash",  # The others keep a job's data in shared memory, and leak it.
    # Looking for devices would take most of the time that libpmix needs to start.
    "HWLOC_COMPONENTS": "-pci,-linuxio,-opencl,-gl,-x86",
    "HWLOC_PLUGINS_PATH": "/nonexistent",
    **private_socket.EVENT_SETTINGS,
}


class PmixHost:
    def __init__(self, channel: Channel, serve: pmix.Serve) -> None:
        self._channel = channel
        self._folder = serve.folder
        self._copy = serve.copy
        self.node = serve.node
        self.library = Libpmix(serve.library)
        self.local: dict[str, pmix.Namespace] = {}  # The jobs whose ranks here are our clients.
        self.known: dict[str, pmix.Namespace] = {}  # Also past ones, and those connected to.
        self._node_ranks: dict[str, int] = {}  # For each local job, the first after its own.
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Callable[[Reply], None]] = {}

    def start(self, jobs: list[pmix.Namespace]) -> None:
        self.library.start(self.node, self._folder, Upcalls(self).table())
        cleanup.remove(self._copy)  # All its plug-ins are loaded now.
        descriptor = private_socket.replace_listeners(self._folder)
        for namespace in jobs:
            self._add(namespace)
        self._channel.send(pmix.Serving(descriptor))

    def receive(self, message: Record | None) -> None:
        match message:
            case Reply():
                self._waiting.pop(message.id)(message)
            case pmix.AddJob(namespace):
                self._add(namespace)
            case pmix.DropJob(name):
                self.drop(name)
            case Call(number, pmix.FetchData(_, proc)):
                self.library.fetch(proc, lambda status, data: self._fetched(number, status, data))

    def call(
        self, caller: pmix.Proc, request: Record, on_reply: Callable[[Reply], None] | None = None
    ) -> None:
        """From either thread; `on_reply` runs on this one."""
        number = next(self._numbers) if on_reply else 0
        if on_reply:
            self._waiting[number] = on_reply
        rank = None if caller[1] == pmix.WILDCARD else caller[1]
        self._send(Call(number, request, self.known[caller[0]].job, rank))

    def learn(self, jobs: list[pmix.Namespace]) -> None:
        """Make other servers' jobs known, so that our clients can ask about their ranks."""
        for namespace in jobs:
            if namespace.name not in self.known:
                self.known[namespace.name] = namespace
                self.library.register(namespace.name, job_attributes(namespace), [])

    def drop(self, name: str) -> None:
        del self.local[name], self._node_ranks[name]
        self.library.deregister(name)
        cleanup.remove(job_folder(self._folder, self.known[name].job))

    def _add(self, namespace: pmix.Namespace) -> None:
        name, clients = namespace.name, namespace.map.ranks_on(self.node)
        first = max(self._node_ranks.values(), default=0)
        self._node_ranks[name] = first + len(clients)
        self.local[name] = self.known[name] = namespace
        os.mkdir(job_folder(self._folder, namespace.job))
        local = local_attributes(namespace, self.node, self._folder, first, self.library.locality)
        self.library.register(name, job_attributes(namespace) + local, clients)

    def _fetched(self, number: int, status: int, data: bytes) -> None:
        if status == abi.SUCCESS:
            self._send(Reply(number, pmix.Data(data)))
        else:
            self._send(Reply(number, refusal=Refusal.of(NotFoundError("The rank put nothing."))))

    def _send(self, message: Record) -> None:
        try:
            self._channel.send(message)
        except DisconnectedError:
            pass  # The reading thread sees it too, and leaves.


def _serve(channel: Channel, serve: pmix.Serve) -> None:
    os.mkdir(serve.folder, 0o700)
    os.environ.update(_SETTINGS)
    host = PmixHost(channel, serve)
    try:
        host.start(serve.jobs)
        while host.local:
            host.receive(channel.receive())
    except DisconnectedError:
        for name in list(host.local):
            host.drop(name)


def main() -> None:
    channel = Channel(socket.socket(fileno=0), "the node daemon")
    try:
        serve = channel.receive()
    except DisconnectedError:  # It was kept ready, and its daemon has been killed.
        os._exit(0)
    assert isinstance(serve, pmix.Serve)
    try:
        _serve(channel, serve)
    except PyrunError as error:
        print(error, file=sys.stderr)
    except Exception:
        sys.excepthook(*sys.exc_info())
    cleanup.remove(serve.copy)
    cleanup.remove(serve.folder)
    os._exit(0)  # libpmix's thread must never call into an interpreter that is shutting down.


if __name__ == "__main__":
    main()
