"""The server side of libpmix, as Python methods. Only the host process loads it.

libpmix runs a thread of its own, on which it makes every upcall. The blocking methods here wait
for that thread, so an upcall must not use them.
"""

import ctypes
import itertools
import os
import re
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

from pyrun.orted.wireup.pmix import SERVER_NAMESPACE, abi
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.pmix import Proc

_UPCALL_SLOTS = 64  # More than any version reads.


class Libpmix:
    def __init__(self, path: str) -> None:
        try:
            # Open MPI 4's embedded PMIx loads plug-ins that expect its symbols to be global.
            self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise PyrunError(f"It cannot be loaded: {error}.") from None
        if not hasattr(self._library, "PMIx_server_init"):
            raise PyrunError("It has no PMIx server in it.")
        self._library.PMIx_Get_version.restype = c_char_p
        version = re.search(rb"\d+", self._library.PMIx_Get_version())
        self.major_version = int(version[0]) if version else 0
        # What libpmix may still use, by the number that it hands back when it is done.
        self._held: dict[int, Any] = {}
        self._numbers = itertools.count(1)
        self._release = abi.ReleaseCallback(self._held.pop)
        self._run_held = abi.OpCallback(lambda _, number: self._held.pop(number)())
        self._data_ready = abi.ArrayCallback(
            lambda status, data, size, number: self._held.pop(number)(
                status, abi.read_bytes(data, size)
            )
        )

    def start(self, node: str, folder: str, upcalls: dict[int, Any]) -> None:
        """`upcalls` are C functions, by their slot in pmix_server_module_t."""
        table = (c_void_p * _UPCALL_SLOTS)()
        for slot, function in upcalls.items():
            table[slot] = ctypes.cast(function, c_void_p)
        arena = abi.Arena()
        self._hold((upcalls, table, arena))
        settings: list[abi.Attribute] = [
            ("pmix.fqdn", abi.BOOL, True),  # w.1.lab and w.2.lab are two hosts.
            ("pmix.hname", abi.STRING, node),
            ("pmix.srv.nspace", abi.STRING, SERVER_NAMESPACE),
            ("pmix.srv.rank", abi.PROC_RANK, 0),
            ("pmix.srvr.tmpdir", abi.STRING, folder),
            ("pmix.sys.tmpdir", abi.STRING, folder),
        ]
        self._call("PMIx_server_init", table, *_array(arena, settings))

    def register(self, name: str, attributes: list[abi.Attribute], clients: list[int]) -> None:
        arena = abi.Arena()
        infos = _array(arena, attributes)
        self._call(
            "PMIx_server_register_nspace", abi.namespace(name), len(clients), *infos, None, None
        )
        user = os.geteuid(), os.getegid()
        for rank in clients:
            proc = abi.proc_struct((name, rank))
            self._call("PMIx_server_register_client", byref(proc), *user, None, None, None)

    def deregister(self, name: str) -> None:
        """This also removes the files that the job's ranks asked to have cleaned up."""
        self._library.PMIx_server_deregister_nspace(abi.namespace(name), None, None)

    def register_resources(self, attributes: list[abi.Attribute]) -> None:
        arena = abi.Arena()
        self._call("PMIx_server_register_resources", *_array(arena, attributes), None, None)

    def pack(self, infos: list[abi.InfoStruct]) -> bytes:
        """Whatever the types of their values. An upcall may use this."""
        buffer = abi.DataBufferStruct()
        try:
            for info in infos:
                self._call("PMIx_Data_pack", None, byref(buffer), byref(info), 1, abi.INFO)
            return abi.read_bytes(buffer.base_ptr, buffer.bytes_used)
        finally:
            self._library.PMIx_Data_buffer_destruct(byref(buffer))

    def unpack(self, data: bytes, arena: abi.Arena) -> list[abi.InfoStruct]:
        """What `pack` has made, once or many times. The values last as long as the arena."""
        start, size = arena.bytes(data), len(data)
        buffer = abi.DataBufferStruct(start, start + size, start, size, size)
        infos = []
        while buffer.unpack_ptr < buffer.pack_ptr:
            info, count = abi.InfoStruct(), ctypes.c_int32(1)
            self._call("PMIx_Data_unpack", None, byref(buffer), byref(info), byref(count), abi.INFO)
            weakref.finalize(arena, self._library.PMIx_Info_destruct, byref(info))
            infos.append(info)
        return infos

    def locality(self, cpuset: str) -> str | None:
        """The caches, cores and so on that a CPU set touches. PMIx 3 cannot tell."""
        if not hasattr(self._library, "PMIx_Parse_cpuset_string"):
            return None
        parsed, text = (c_void_p * 2)(), c_char_p()
        writable = ctypes.create_string_buffer(cpuset.encode())
        self._library.PMIx_Parse_cpuset_string(writable, parsed)
        self._library.PMIx_server_generate_locality_string(parsed, byref(text))
        return abi.read_text(text.value) or None

    def fetch(self, proc: Proc, done: Callable[[int, bytes], None]) -> None:
        """Calls `done` with a status and what a client has put, once it has committed that."""
        number = c_void_p(self._hold(done))
        self._call(
            "PMIx_server_dmodex_request", byref(abi.proc_struct(proc)), self._data_ready, number
        )

    def on_its_thread(self, function: Callable[[], object]) -> None:
        """Some completions touch libpmix's state on whichever thread calls them."""
        # Removing a client that was never there does nothing but run the callback on that thread.
        nobody = abi.proc_struct((SERVER_NAMESPACE + "-nobody", 0))
        number = c_void_p(self._hold(function))
        self._library.PMIx_server_deregister_client(byref(nobody), self._run_held, number)

    def lend(self, arena: abi.Arena) -> tuple[Any, int]:
        """The last two arguments of a LoanCallback: the arena lasts until libpmix is done."""
        return self._release, self._hold(arena)

    def _hold(self, thing: object) -> int:
        number = next(self._numbers)
        self._held[number] = thing
        return number

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status not in (abi.SUCCESS, abi.OPERATION_SUCCEEDED):
            raise PyrunError(f"Its {name} failed with status {status}.")


def _array(arena: abi.Arena, attributes: list[abi.Attribute]) -> tuple[c_void_p, c_size_t]:
    return c_void_p(arena.infos(attributes)), c_size_t(len(attributes))
