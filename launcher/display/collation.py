"""--collate: holds output back for a while, so as to show once what many ranks print alike.

Each rank's lines keep their order. What is held goes out as soon as all ranks have printed the
same, and otherwise at a pause in the output, or when it has grown old or large.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby

from pyrun.launcher.display.messages import painted, printable
from pyrun.launcher.display.output import OutputError, Screen
from pyrun.launcher.invocation import DisplayOptions
from pyrun.protocol.client import Printed
from pyrun.protocol.hostlist import fold_numbers
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.phrases import name_hosts, name_ranks

_PAUSE = 2.0  # Seconds without output.
_OLDEST = 10.0
_LARGEST = 8 << 20
_MOST_LINES = 100_000  # Different ones that are compared. Each takes some 300 bytes.
_PIECE = 1 << 16

_Line = tuple[bytes, int]  # With the number of times that its rank has printed it before.


def collate(texts: Mapping[int, bytes]) -> Iterator[tuple[list[int], bytes]]:
    """The texts of ranks as blocks of whole lines, each with all the ranks that printed it."""
    ranks_of: dict[bytes, list[int]] = {}
    for rank, text in sorted(texts.items()):
        ranks_of.setdefault(text.removesuffix(b"\n"), []).append(rank)
    groups = list(ranks_of.values())
    numbered = _numbered(ranks_of) if len(groups) > 1 else None
    if numbered is None:
        for text, ranks in ranks_of.items():
            yield ranks, text + b"\n"
        return
    for sharers, block in groupby(_interleave(numbered), key=lambda each: each[0]):
        ranks = sorted(rank for index in sharers for rank in groups[index])
        yield ranks, b"\n".join(line for _, line in block) + b"\n"


def _numbered(texts: Iterable[bytes]) -> list[list[_Line]] | None:
    """The lines of each text, or None if too many of them differ."""
    known: dict[_Line, _Line] = {}  # Texts share the lines that they have in common.
    numbered = []
    for text in texts:
        if text.count(b"\n") > _MOST_LINES:
            return None
        seen: dict[bytes, int] = {}
        lines = []
        for line in text.split(b"\n"):
            seen[line] = count = seen.get(line, -1) + 1
            lines.append(known.setdefault((line, count), (line, count)))
        if len(known) > _MOST_LINES:
            return None
        numbered.append(lines)
    return numbered


def _in_pieces(text: bytes) -> Iterator[bytes]:
    """Of whole lines: with their prefixes, short ones may take many times the room."""
    start = 0
    while start < len(text):
        end = text.find(b"\n", start + _PIECE) + 1 or len(text)
        yield text[start:end]
        start = end


def _interleave(texts: list[list[_Line]]) -> Iterator[tuple[list[int], bytes]]:
    """Each line with the indexes of the texts that have it, once they have all come to it."""
    owing = Counter(line for text in texts for line in text)
    rests = list(map(iter, texts))
    waiting: dict[_Line, list[int]] = {}
    ready: list[_Line] = []  # A stack: one text goes on for as long as it can.
    moving = list(range(len(texts)))
    while True:
        for index in reversed(moving):
            if line := next(rests[index], None):
                waiting.setdefault(line, []).append(index)
                owing[line] -= 1
                if not owing[line]:
                    ready.append(line)
        if not waiting:
            return
        # With none ready, texts have the same lines in different orders: one is shown twice.
        line = ready.pop() if ready else next(reversed(waiting))
        moving = sorted(waiting.pop(line))
        yield moving, line[0]


class _Batch:
    """What is held of one stream of one job."""

    def __init__(self, when: float) -> None:
        self.time = when
        self.texts: dict[int, bytearray] = {}
        self.size = 0

    def add(self, rank: int, data: bytes) -> None:
        self.texts.setdefault(rank, bytearray()).extend(data)
        self.size += len(data)

    def is_unanimous(self, count: int) -> bool:
        first = next(iter(self.texts.values()))
        if len(self.texts) < count or self.size != count * len(first) or first[-1:] != b"\n":
            return False
        return all(text == first for text in self.texts.values())


class CollatingScreen(Screen):
    def __init__(self, display: DisplayOptions, on_loss: Callable[[OutputError], None]) -> None:
        super().__init__(display, on_loss)
        self._jobs: dict[int, tuple[JobMap, int]] = {}  # With the number of ranks that are shown.
        self._held: dict[tuple[int, int], _Batch] = {}  # By number in the family, and stream.
        self._size = 0
        self._first = self._last = 0.0  # When held output came.
        self._headed: object = None  # What the latest header stands for.

    def begin(self, family_number: int, job_map: JobMap) -> None:
        self._jobs[family_number] = job_map, sum(map(self._display.shows, range(job_map.size)))

    def write(self, printed: Printed, family_number: int, label: bytes = b"") -> None:
        """The label is left out, since it would make all ranks differ."""
        if not self._display.shows(printed.rank):
            return
        self._last = time.monotonic()
        if not self._held:
            self._first = self._last
        key = family_number, printed.stream
        batch = self._held.setdefault(key, _Batch(printed.time))
        batch.add(printed.rank, printed.data)
        self._size += len(printed.data)
        if self._size > _LARGEST or self._last > self._first + _OLDEST:
            self.flush()
        elif batch.is_unanimous(self._jobs[family_number][1]):
            self._release(key)

    def patience(self) -> float | None:
        if not self._held:
            return None
        return min(self._last + _PAUSE, self._first + _OLDEST) - time.monotonic()

    def flush(self) -> None:
        for key in sorted(self._held):
            self._release(key)

    def make_room(self) -> None:
        self._headed = None

    def _release(self, key: tuple[int, int]) -> None:
        family_number, stream = key
        batch = self._held.pop(key)
        self._size -= batch.size
        unwritten = bytearray()
        for ranks, text in collate({rank: bytes(text) for rank, text in batch.texts.items()}):
            if not self._display.prefix and self._headed != (key, ranks):
                self._headed = key, ranks
                unwritten += self._header(family_number, stream, ranks)
            prefix = self._prefix(batch.time, family_number, fold_numbers(ranks), stream)
            for piece in _in_pieces(text):
                unwritten += prefix + piece[:-1].replace(b"\n", b"\n" + prefix) + b"\n"
                if len(unwritten) >= _PIECE:
                    self._put(stream, bytes(unwritten))
                    unwritten.clear()
        self._put(stream, bytes(unwritten))

    def _header(self, family_number: int, stream: int, ranks: list[int]) -> bytes:
        job_map = self._jobs[family_number][0]
        hosts = job_map.hosts if len(ranks) == job_map.size else list(map(job_map.host_of, ranks))
        job = f" of job {family_number}" * (family_number > 1)
        header = printable(f"--- {name_ranks(ranks)}{job} on {name_hosts(hosts)} ---")
        return f"{painted(header, 'heading', stream)}\n".encode()
