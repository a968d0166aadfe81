"""`pyrun.sweep`: one job for each case, with the results as they come."""

import hashlib
import json
import os
import signal
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, Protocol, Unpack, runtime_checkable

from pyrun.client import arguments, heads, tables
from pyrun.client.children import reap_head
from pyrun.client.settings import MAX_NUMBER, read_settings
from pyrun.client.sweeps import build_sweep, own_hosts
from pyrun.launching import keywords
from pyrun.launching.keywords import CallKeywords, Command, Path
from pyrun.launching.submission import say
from pyrun.protocol import client, sweeps
from pyrun.protocol.channel import Channel
from pyrun.protocol.errors import DisconnectedError, PyrunError, UsageError
from pyrun.protocol.job import portable
from pyrun.protocol.notices import Notice
from pyrun.protocol.record import Record


@runtime_checkable
class _DataFrame(Protocol):
    """That of pandas, which we do not import. To iterate over one gives its names."""

    @property
    def columns(self) -> Any: ...
    def to_dict(self, orient: Any) -> Any: ...


Cases = Path | Mapping[str, Iterable[object]] | Iterable[Mapping[str, object]] | _DataFrame

_KINDS_OF_CASES = "Give a dict for each case, one dict of lists, a DataFrame, or a table's path."
_NEVER_BEGUN = "A sweep did not run. Loop over pyrun.sweep(...), or put list() around it."
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class CaseResult(Record):
    """How one case of a sweep ended."""

    case: str
    values: dict[str, str]
    returncode: int
    seconds: float
    peak_memory: int
    result: dict[str, Any]  # What it wrote to the file in PYRUN_RESULT.
    cause: str  # Why it failed, if it did.
    output_dir: str  # It exists if the case printed anything.


def sweep(
    command: Command,
    cases: Cases,
    *,
    journal: Path | None = None,
    resume: bool = False,
    retry_failed: bool = False,
    max_failures: int | None = None,
    output_dir: Path | None = None,
    universe: Path | None = None,
    **options: Unpack[CallKeywords],
) -> Iterator[CaseResult]:
    """Run `command` once for each case, and yield each result once it is in the journal.

    `cases` is a table's file, a DataFrame, a dict for each case, or one dict of lists that are
    multiplied. Nothing runs before the loop begins, and leaving it early ends the running cases.
    """
    given = keywords.checked(options, keywords.JobKeywords if universe else CallKeywords)
    count = given.pop("np") if isinstance(given.get("np"), str) else ""
    settings = read_settings(given, os.environ)
    argv = arguments.command_words(command)
    spec = keywords.job_spec(argv, given, settings.remote_python, in_universe=bool(universe))
    if isinstance(cases, str | bytes | os.PathLike):
        sources = [arguments.path("table", cases)]
        read = [tables.read_table(sources[0])]
    else:
        read = _tables(cases)
        sources = [hashlib.sha256(repr(each).encode()).hexdigest() for each in read]
    request = build_sweep(
        *(spec, read, os.environ),
        sources=sources,
        own_universe=not universe,
        journal=arguments.path("journal", journal or ""),
        count=count,
        output_dir=arguments.path("output folder", output_dir or ""),
        resume=bool(resume or retry_failed),
        retry_failed=bool(retry_failed),
        max_failures=arguments.integer("count max_failures", max_failures or 0, 0, MAX_NUMBER),
        want_lines=True,
    )
    if universe:
        where: str | client.Create = arguments.path("universe", universe)
    else:
        name = f"{os.getpid()}.{os.urandom(2).hex()}"
        where = client.Create(name, own_hosts(spec.placement), settings, resident=True)

    def begin() -> Iterator[CaseResult]:
        unused.detach()
        yield from _follow(request, where)

    results = begin()
    unused = weakref.finalize(results, say, _NEVER_BEGUN)
    return results


def _tables(cases: object) -> list[sweeps.Table]:
    if isinstance(cases, _DataFrame):
        if len(set(cases.columns)) < len(cases.columns):  # Its records would keep only one.
            raise UsageError("Two columns of the DataFrame have one name.", "Rename one of them.")
        cases = cases.to_dict("records")
    if isinstance(cases, Mapping) and cases:
        return [_column(_name(name), values) for name, values in cases.items()]
    if not isinstance(cases, Iterable):
        raise UsageError(f"The cases cannot be {cases!r:.80}.", _KINDS_OF_CASES)
    return [tables.of_mappings(map(_row, cases), "`cases`")]


def _column(name: str, values: object) -> sweeps.Table:
    if isinstance(values, range) and values.step == 1 and values:
        return tables.inline_table(name, f"{values[0]}..{values[-1]}")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UsageError(f"The values of {name} are not a list.", f"Give [{values!r:.40}].")
    if isinstance(values, Mapping):  # As from DataFrame.to_dict(), whose keys are row numbers.
        raise UsageError(
            f"The values of {name} are a dict, of which only the keys would be used.",
            "Give a list. For the rows of a DataFrame, give the DataFrame itself.",
        )
    cells = list(map(_cell, values))
    if isinstance(values, set | frozenset):  # Its order, and so the journal's name, would vary.
        cells.sort()
    return tables.of_rows([name], cells, f"cases[{name!r}]")


def _row(case: Any) -> dict[str, str]:
    try:
        named = dict(case)
    except (TypeError, ValueError):
        raise UsageError(f"A case cannot be {case!r:.80}.", _KINDS_OF_CASES) from None
    return {_name(name): _cell(value) for name, value in named.items()}


def _name(name: object) -> str:
    return arguments.text("name of a column", name)


def _cell(value: object) -> str:
    plain = value if isinstance(value, bytes | os.PathLike) else str(value)
    return portable(arguments.path("value of a case", plain))


def _follow(request: sweeps.Sweep, where: str | client.Create) -> Iterator[CaseResult]:
    channel, head = (heads.connect(where), 0) if isinstance(where, str) else heads.start_head()
    _channels.add(channel)
    try:
        with closing(channel):
            if not isinstance(where, str):
                channel.send(where)
            channel.send(sweeps.Begin(1, request))
            yield from _results(channel, request.max_failures)
    finally:
        if head:
            reap_head(head)


def _results(channel: Channel, max_failures: int) -> Iterator[CaseResult]:
    stopped, failures = "", 0
    try:
        while not isinstance(message := channel.receive(), client.Finished):
            if isinstance(message, sweeps.Recorded):
                line = json.loads(message.line)
                failures += bool(line["status"])
                yield CaseResult(
                    case=line["case"],
                    values=line["values"],
                    returncode=line["status"],
                    seconds=line["seconds"],
                    peak_memory=line["peak_memory"],
                    result=line.get("result", {}),
                    cause=line.get("cause", line.get("bad_result", "")),
                    output_dir=message.folder,
                )
            elif isinstance(message, sweeps.Summary):
                stopped = message.stopped
            elif isinstance(message, Notice):
                say(message.text)
            elif isinstance(message, client.Ready) and message.refusal:
                raise message.refusal.error()
    except (GeneratorExit, KeyboardInterrupt):  # Return when its cases and its lease are gone.
        with suppress(DisconnectedError):
            channel.send(client.Interrupt(1, int(signal.SIGTERM)))
            while not isinstance(channel.receive(), client.Finished):
                pass
        raise
    if message.refusal:
        raise message.refusal.error()
    if stopped and not 0 < max_failures <= failures:
        raise PyrunError(f"The sweep has cases left. {stopped}", "Run them with resume=True.")


def _disown() -> None:
    """A forked child leaves its copy of the loop as it exits, which must not end the sweep."""
    for channel in list(_channels):
        channel.connection.close()


os.register_at_fork(after_in_child=_disown)
