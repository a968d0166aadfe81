"""PMI-2's frames, and a rank's whole stream: bytes in, requests out, and the frames that answer.

A stream begins as PMI-1. After `cmd=init pmi_version=2`, and until `finalize`, a request is six
characters of length and then `cmd=kvs-get;key=X;`. MPICH pads the length on the left, and Slurm's
client on the right. A `;` in a value is doubled.
"""

import re

from pyrun.orted.wireup.pmi import wire
from pyrun.orted.wireup.pmi.wire import PmiCommand, Request, SpawnCommand, SpawnedProgram
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.text import decode, encode

MAX_FRAME = 1 << 17  # Clients build a request in 64 KiB.
_LENGTH_SIZE = 6
_FIELD = re.compile(r"([^=;]+)=((?:[^;]++|;;)*+);")


class Pmi2Command(PmiCommand):
    spawn: SpawnCommand | None = None  # Its fields repeat for each program, so they are here.


class FrameParser:
    def __init__(self) -> None:
        self._partial = b""
        self._aborted = False
        self.rest: bytes | None = None  # What followed `finalize`.

    def feed(self, data: bytes) -> list[Request]:
        requests: list[Request] = []
        data, at = self._partial + data, 0
        while not self._aborted and len(data) >= (start := at + _LENGTH_SIZE):
            if len(data) < (end := start + _length(data[at:start])):
                break
            requests.append(request := _command(decode(data[start:end])))
            at, self._aborted = end, request.name == "abort"
            if request.name == "finalize":
                self.rest = data[at:]
                break
        self._partial = b"" if self._aborted else data[at:]
        return requests


class StreamParser:
    """Reads one rank's stream, of either version. After a ProtocolError it is of no more use."""

    def __init__(self) -> None:
        self._parser: wire.Parser | FrameParser = wire.Parser()

    def feed(self, data: bytes) -> list[Request]:
        requests = self._parser.feed(data)
        while (rest := self._parser.rest) is not None:
            self._parser = FrameParser() if isinstance(self._parser, wire.Parser) else wire.Parser()
            requests += self._parser.feed(rest)
        return requests


def answer(request: PmiCommand, fields: dict[str, object] | None = None, error: str = "") -> bytes:
    """A threaded client knows by `thrid` which of its requests this answers."""
    told: dict[str, object] = {"cmd": f"{request.name}-response"}
    if "thrid" in request.fields:
        told["thrid"] = request.fields["thrid"]
    told |= {"rc": 1, "errmsg": error} if error else {"rc": 0}
    told |= fields or {}
    body = encode("".join(f"{key}={_escaped(value)};" for key, value in told.items()))
    return b"%*d%s" % (_LENGTH_SIZE, len(body), body)


def _escaped(value: object) -> str:
    return str(value).upper() if isinstance(value, bool) else str(value).replace(";", ";;")


def _length(text: bytes) -> int:
    if not text.strip(b" ").isdigit():
        raise ProtocolError(f"{decode(text)!r} is not the length of a PMI-2 request.")
    if int(text) > MAX_FRAME:
        raise ProtocolError(f"A PMI request is longer than {MAX_FRAME} bytes.")
    return int(text)


def _command(text: str) -> Pmi2Command:
    pairs, at = [], 0
    while field := _FIELD.match(text, at):
        pairs.append((field[1], field[2].replace(";;", ";")))
        at = field.end()
    # MPICH's own client does not double a `;`, and an abort's message may have one.
    if not pairs or pairs[0][0] != "cmd" or (at < len(text) and pairs[0][1] != "abort"):
        raise ProtocolError(f"{text[:60]!r} is not a PMI-2 request.")
    (_, name), *fields = pairs
    return Pmi2Command(name, dict(fields), _spawn(fields) if name == "spawn" else None)


def _spawn(fields: list[tuple[str, str]]) -> SpawnCommand:
    """The job's fields come first, and each `subcmd` begins those of a program."""
    blocks: list[dict[str, str]] = [{}]
    for key, value in fields:
        if key == "subcmd":
            blocks.append({})
        blocks[-1][key] = value
    job, *programs = (PmiCommand("spawn", block) for block in blocks)
    if job.number("ncmds") != len(programs):
        raise ProtocolError("A PMI spawn request does not have as many programs as it says.")
    return SpawnCommand(list(map(_program, programs)), _pairs(job, "preputcount", "pp"))


def _program(block: PmiCommand) -> SpawnedProgram:
    first = 0 if "argv0" in block.fields else 1  # Slurm's client, or MPICH's.
    arguments = [block.text(f"argv{first + i}") for i in range(block.number("argc"))]
    info = _pairs(block, "infokeycount", "info")
    return SpawnedProgram([block.text("subcmd"), *arguments], block.number("maxprocs"), info)


def _pairs(block: PmiCommand, counter: str, kind: str) -> dict[str, str]:
    count = block.number(counter) if counter in block.fields else 0
    return {block.text(f"{kind}key{i}"): block.text(f"{kind}val{i}") for i in range(count)}
