"""The few facts that we need of programs, libraries and core files: 64-bit, little-endian ELF.

These are the user's files, so all here is for threads. One that is damaged gives no answer.
"""

import os
import struct
from contextlib import suppress
from typing import BinaryIO, NamedTuple

_ET_EXEC, _ET_CORE = 2, 4
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE = 1, 2, 4
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29
_SHT_DYNSYM = 11
_NT_PRPSINFO, _NT_AUXV, _NT_FILE = 3, 6, 0x46494C45
_AT_ENTRY = 9
_LARGEST_PART = 1 << 25
_UNREADABLE = OSError, ValueError, LookupError, OverflowError, struct.error
_PAGE = 1 << 12
_START_SIZE = 0x100  # Bytes of code in _start, at most.


class Core(NamedTuple):
    pid: int
    group: int
    program: str


class _File:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.header = self.read(0, 64)
        if not self.header.startswith(b"\x7fELF\2\1"):
            raise ValueError
        self.kind, self.entry = struct.unpack_from("<H6xQ", self.header, 16)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, min(size, _LARGEST_PART), offset)

    def segments(self, kind: int) -> list[tuple[int, int, int]]:
        """The offset, address and size of each."""
        offset, count = struct.unpack_from("<Q16xH", self.header, 32)
        found = struct.iter_unpack("<I4xQQ8xQ16x", self.read(offset, 56 * count))
        return [each[1:] for each in found if each[0] == kind]


def open_regular(path: str) -> BinaryIO:
    """A rank's output may name any path, and to open a pipe or a device could hang."""
    if not os.path.isfile(path):
        raise FileNotFoundError(path)
    return open(path, "rb", buffering=0)


def dynamic_section(path: str) -> tuple[list[str], list[str]]:
    """The libraries that a file needs, and the folders that it names for them."""
    with suppress(*_UNREADABLE), open_regular(path) as opened:
        file = _File(opened.fileno())
        table = b"".join(file.read(at, size) for at, _, size in file.segments(_PT_DYNAMIC))
        entries = list(struct.iter_unpack("<qQ", table))
        address = dict(entries).get(_DT_STRTAB, -1)
        strings = sum(
            at + address - start
            for at, start, size in file.segments(_PT_LOAD)
            if start <= address < start + size
        )

        def texts(*tags: int) -> list[str]:
            found = (file.read(strings + at, 1 << 13) for tag, at in entries if tag in tags)
            return [os.fsdecode(each.partition(b"\0")[0]) for each in found]

        origin = os.path.dirname(path)
        listed = ":".join(texts(_DT_RPATH, _DT_RUNPATH))
        listed = listed.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)
        return texts(_DT_NEEDED), list(filter(None, listed.split(":")))
    return [], []


def symbol_addresses(path: str, names: set[str]) -> dict[str, int]:
    """Of those among them that the file exports."""
    wanted, found = set(map(os.fsencode, names)), {}
    with suppress(*_UNREADABLE), open_regular(path) as opened:
        file = _File(opened.fileno())
        offset, count = struct.unpack_from("<Q12xH", file.header, 40)
        sections = list(struct.iter_unpack("<4xI16xQQI20x", file.read(offset, 64 * count)))
        for kind, at, size, link in sections:
            if kind == _SHT_DYNSYM:
                strings = file.read(*sections[link][1:3])
                for start, address in struct.iter_unpack("<I4xQ8x", file.read(at, size)):
                    if address and (name := strings[start : strings.find(0, start)]) in wanted:
                        found[os.fsdecode(name)] = address
    return found


def loaded_at(path: str, outermost: list[int]) -> tuple[int, range]:
    """By how much a program was moved in memory, and the addresses that it had there.

    A position-independent one is moved by whole pages, and its outermost frame is in _start, just
    behind its entry point. The range is empty if none of these addresses fits that.
    """
    with suppress(*_UNREADABLE), open_regular(path) as opened:
        file = _File(opened.fileno())
        loads = file.segments(_PT_LOAD)
        shifts = [0] if file.kind == _ET_EXEC else [each - file.entry for each in outermost]
        for shift in shifts:
            if shift % _PAGE < _START_SIZE:
                shift -= shift % _PAGE
                return shift, range(shift + loads[0][1], shift + sum(loads[-1][1:]))
    return 0, range(0)


def read_core(descriptor: int) -> Core | None:
    with suppress(*_UNREADABLE):
        file = _File(descriptor)
        offset, _, size = file.segments(_PT_NOTE)[0]
        notes = _notes(file.read(offset, size))
        pid, group = struct.unpack_from("<24xi4xi", notes[_NT_PRPSINFO])
        entry = dict(struct.iter_unpack("<QQ", notes[_NT_AUXV]))[_AT_ENTRY]
        table = notes.get(_NT_FILE, bytes(16))
        end = 16 + 24 * int.from_bytes(table[:8], "little")
        mapped = zip(
            struct.iter_unpack("<QQ8x", table[16:end]), table[end:].split(b"\0"), strict=False
        )
        program = next((name for (low, high), name in mapped if low <= entry < high), b"")
        return Core(pid, group, os.fsdecode(program)) if file.kind == _ET_CORE else None
    return None


def _notes(data: bytes) -> dict[int, bytes]:
    notes, at = {}, 0
    while at + 12 <= len(data):
        name_size, size, kind = struct.unpack_from("<III", data, at)
        at += 12 + (name_size + 3 & ~3)
        notes[kind] = data[at : at + size]
        at += size + 3 & ~3
    return notes
