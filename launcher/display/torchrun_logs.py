"""torchrun's logs: which of a rank's streams go to files, which are shown, and with what prefix.

    DIR/RUN_ID_xxxxxxxx/attempt_0/LOCAL_RANK/stdout.log, stderr.log, error.json
    DIR/RUN_ID_xxxxxxxx/attempt_0/filtered_stdout.log, filtered_stderr.log

As under torchrun, each node has a folder of its own. We write the logs of all nodes here, where the
user looks for them; a rank writes error.json itself.
"""

import os
from collections.abc import Callable
from string import Template

from pyrun.launcher.display.messages import STREAM_NAMES, WriteError, say, write_all
from pyrun.launcher.invocation import LogOptions
from pyrun.protocol.client import Printed
from pyrun.protocol.job import Torchrun, portable, raw
from pyrun.protocol.jobmap import JobMap

_OPEN_FILES = 256
_LONGEST_LINE = 1 << 20  # The filters see a longer one in pieces.

_Source = tuple[int, int]  # A rank and a stream.


class Logs:
    def __init__(self, options: LogOptions, torchrun: Torchrun) -> None:
        self._options = options
        self._texts = {s: list(map(os.fsencode, each)) for s, each in options.filters.items()}
        self._most_open = min(_OPEN_FILES, os.sysconf("SC_OPEN_MAX") // 4)
        self._open: dict[str, int] = {}
        self._paths: dict[_Source, str] = {}
        self._prefixes: dict[_Source, bytes] = {}  # Of all that are shown.
        self._filtered: dict[_Source, str] = {}
        self._unfinished: dict[_Source, bytes] = {}  # Lines that the filters have yet to see.
        self._top = options.folder
        try:
            if options.folder:
                os.makedirs(options.folder, exist_ok=True)
            elif options.redirects or options.tee:
                import tempfile

                self._top = tempfile.mkdtemp(prefix="torchelastic_")
        except OSError as error:
            raise _error(options.folder or "TMPDIR", error) from None
        name = f"{torchrun.run_id.replace('/', '_')}_{os.urandom(4).hex()}"
        self._layout = torchrun.replace(log_folder=f"{portable(self._top)}/{name}")
        # For the nodes. A temporary folder is private only on this host.
        self.torchrun = self._layout if options.folder else torchrun

    def begin(self, attempt: int, job_map: JobMap, hosts: list[str]) -> None:
        """An attempt is launched. The files of these hosts are there from now on, if only empty."""
        self.close()
        self._paths, self._prefixes, self._filtered = {}, {}, {}
        for host in hosts:
            folder = os.fsdecode(raw(self._layout.attempt_folder(job_map, host, attempt)))
            for local_rank, rank in enumerate(job_map.ranks_on(host)):
                self._route(folder, host, rank, local_rank)
            for stream in self._texts if self._top else ():
                self._append(f"{folder}/filtered_{STREAM_NAMES[stream]}.log", b"")
        for path in self._paths.values():
            self._append(path, b"")

    def write(self, printed: Printed) -> None:
        source = printed.rank, printed.stream
        if path := self._paths.get(source):
            self._append(path, printed.data)
        if source in self._filtered:
            *lines, rest = (self._unfinished.pop(source, b"") + printed.data).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                lines.append(rest)
            elif rest:
                self._unfinished[source] = rest
            self._filter(source, lines)

    def prefix_of(self, printed: Printed) -> bytes | None:
        """What to show this output with, or None if it is not shown."""
        return self._prefixes.get((printed.rank, printed.stream))

    def close(self) -> None:
        while self._unfinished:
            source, line = self._unfinished.popitem()
            self._filter(source, [line])
        while self._open:
            self._close_oldest()

    def tell_of_folder(self, make_room: Callable[[], None]) -> None:
        """Output that is only in a temporary folder could not be found otherwise."""
        if self._options.folder or not self._top:
            return
        if not self._paths:
            from contextlib import suppress

            with suppress(OSError):
                os.rmdir(self._top)
        elif self._options.redirects:
            make_room()
            say(f"The redirected output is in {self._top}. --log-dir chooses another place.")

    def _route(self, folder: str, host: str, rank: int, local_rank: int) -> None:
        options = self._options
        teed = options.tee.get(local_rank, options.tee.get(None, 0))
        kept = teed | options.redirects.get(local_rank, options.redirects.get(None, 0))
        shown = not options.local_ranks or local_rank in options.local_ranks
        for stream, name in STREAM_NAMES.items():  # A stream's number is its bit.
            source = rank, stream
            if kept & stream:
                self._paths[source] = f"{folder}/{local_rank}/{name}.log"
            if shown and teed & stream:
                role = os.fsdecode(raw(self.torchrun.role))
                facts = {"role_name": role, "rank": rank, "local_rank": local_rank}
                prefix = Template(options.prefix).safe_substitute(facts, hostname=host)
                self._prefixes[source] = os.fsencode(prefix)
                if stream in self._texts:
                    self._filtered[source] = f"{folder}/filtered_{name}.log"
            elif shown and not kept & stream:
                self._prefixes[source] = b""

    def _filter(self, source: _Source, lines: list[bytes]) -> None:
        prefix, texts = self._prefixes[source], self._texts[source[1]]
        found = [prefix + line + b"\n" for line in lines if any(text in line for text in texts)]
        if found:
            self._append(self._filtered[source], b"".join(found))

    def _append(self, path: str, data: bytes) -> None:
        try:
            if path not in self._open:
                if len(self._open) >= self._most_open:
                    self._close_oldest()
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._open[path] = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            write_all(self._open[path], data)
        except OSError as error:
            raise _error(path, error) from None

    def _close_oldest(self) -> None:
        path = next(iter(self._open))
        try:
            os.close(self._open.pop(path))  # NFS tells of a full disk only now.
        except OSError as error:
            raise _error(path, error) from None


def _error(path: str, error: OSError) -> WriteError:
    return WriteError(f"Cannot write to {path}: {error.strerror}.", "Choose another --log-dir.")
