"""PMI-1's text: bytes in, requests out, and the lines that answer them.

A request is one line, `cmd=get kvsname=K key=X`. Only a spawn is longer: for each program, a block
from `mcmd=spawn` to `endcmd` with one field a line. Bytes that are not UTF-8 survive both ways.

An abort ends the stream. MPICH 4.1 to 4.3.0 put their error stack into its message, newlines and
all, and nothing marks the end of that.
"""

import re
from contextlib import suppress

from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.record import Record
from pyrun.protocol.text import decode, encode

MAX_LINE = 1 << 17  # The kernel's limit for one argument, which a spawn has on one line.
MAX_SPAWN = 1 << 22

# Clients quote nothing, so a space ends a value only if a field follows it.
_BETWEEN_FIELDS = re.compile(r" +(?=[\w-]+=)")


class PmiCommand(Record):
    name: str
    fields: dict[str, str]

    def text(self, key: str) -> str:
        return _text(self.fields, key)

    def number(self, key: str) -> int:
        return _number(self.fields, key)

    @property
    def starts_pmi_2(self) -> bool:
        return self.name == "init" and self.fields.get("pmi_version") == "2"


class SpawnedProgram(Record):
    argv: list[str]
    count: int
    info: dict[str, str]


class SpawnCommand(Record):
    programs: list[SpawnedProgram]
    preput: dict[str, str]  # What the new job's store starts with.


Request = PmiCommand | SpawnCommand


class Parser:
    """Reads one rank's stream. After a ProtocolError the stream is of no more use."""

    def __init__(self) -> None:
        self._partial = b""
        self._block: dict[str, str] | None = None
        self._spawn = SpawnCommand([], {})
        self._spawn_size = 0
        self._aborted = False
        self.rest: bytes | None = None  # What followed a request for PMI-2: see wire2.py.

    def feed(self, data: bytes) -> list[Request]:
        if self._aborted:
            return []
        *lines, self._partial = (self._partial + data).split(b"\n")
        requests = []
        for number, line in enumerate(lines, 1):
            if (request := self._take(decode(_bounded(line)))) is not None:
                requests.append(request)
            if isinstance(request, PmiCommand) and request.name == "abort":
                self._aborted = True
                return requests
            if isinstance(request, PmiCommand) and request.starts_pmi_2:
                self.rest = b"\n".join([*lines[number:], self._partial])
                return requests
        _bounded(self._partial)
        return requests

    def _take(self, line: str) -> Request | None:
        if self._block is not None:
            return self._continue_block(self._block, line)
        if line.strip() == "mcmd=spawn":
            self._block = {}
            return None
        return _command(line) if line.strip() else None

    def _continue_block(self, block: dict[str, str], line: str) -> SpawnCommand | None:
        self._spawn_size += len(line) + 1
        if self._spawn_size > MAX_SPAWN:
            raise ProtocolError(f"A PMI spawn request is longer than {MAX_SPAWN} bytes.")
        if line.strip() != "endcmd":
            key, _, value = line.partition("=")
            block[key] = value
            return None
        self._block = None
        spawn = self._spawn = SpawnCommand(
            [*self._spawn.programs, _program(block)], self._spawn.preput | _pairs(block, "preput")
        )
        if _number(block, "spawnssofar") < _number(block, "totspawns"):
            return None
        self._spawn, self._spawn_size = SpawnCommand([], {}), 0
        return spawn


def answer(name: str, rc: int = 0, **fields: object) -> bytes:
    words = "".join(f" {key}={value}" for key, value in fields.items())
    return encode(f"cmd={name} rc={rc}{words}\n")


def _bounded(line: bytes) -> bytes:
    if len(line) > MAX_LINE:
        raise ProtocolError(f"A PMI request is longer than {MAX_LINE} bytes.")
    return line


def _command(line: str) -> PmiCommand:
    # A stored value, or an abort's message, is the rest of its line, whatever it looks like.
    last = "message" if line.startswith("cmd=abort ") else "value"
    start, has_last, rest = line.partition(f" {last}=")
    words = (word.partition("=") for word in _BETWEEN_FIELDS.split(start.strip(" ")))
    fields = {key: text for key, _, text in words}
    if has_last:
        fields[last] = rest
    if "cmd" not in fields:
        raise ProtocolError(f"{line[:60]!r} is not a PMI request.")
    return PmiCommand(fields.pop("cmd"), fields)


def _program(block: dict[str, str]) -> SpawnedProgram:
    arguments = [_text(block, f"arg{i + 1}") for i in range(_number(block, "argcnt", "0"))]
    argv = [_text(block, "execname"), *arguments]
    return SpawnedProgram(argv, _number(block, "nprocs"), _pairs(block, "info"))


def _pairs(block: dict[str, str], kind: str) -> dict[str, str]:
    count = _number(block, f"{kind}_num", "0")
    return {_text(block, f"{kind}_key_{i}"): _text(block, f"{kind}_val_{i}") for i in range(count)}


def _text(fields: dict[str, str], key: str) -> str:
    if key not in fields:
        raise ProtocolError(f"A PMI request lacks its {key}.")
    return fields[key]


def _number(fields: dict[str, str], key: str, default: str | None = None) -> int:
    text = _text(fields, key) if default is None else fields.get(key, default)
    with suppress(ValueError):
        if abs(number := int(text)) < 1 << 63:  # A larger one could not be sent to the head.
            return number
    raise ProtocolError(f"A PMI request has {text[:60]!r} for its {key}.")
