"""`pyorted registry` and `names`: what jobs have stored and published at a head."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from pyrun.launcher.pyorted import documents, universes
from pyrun.launcher.pyorted.display import (
    cell,
    json_option,
    screen_width,
    show,
    show_json,
    size,
    table,
)
from pyrun.protocol.errors import DisconnectedError, UsageError
from pyrun.protocol.job import portable
from pyrun.rank.compound import Entry
from pyrun.rank.link import BlockingRpc
from pyrun.rank.names import Names, value_in
from pyrun.rank.registry import Dump, Registry

_tokens_argument = click.argument("tokens", metavar="[TOKEN]...", nargs=-1, type=portable)
_keys_option = click.option(
    "-k", "--key", "keys", metavar="KEY", type=portable, multiple=True, help="Only this key."
)


@contextmanager
def _rpc(universe: str | None) -> Iterator[BlockingRpc]:
    with universes.watched(universe) as head:
        yield BlockingRpc(lambda: head)


def plain(value: Any) -> Any:
    """A stored value as strict JSON can hold it."""
    match value:
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case float() if not math.isfinite(value):
            return str(value)
        case dict():
            return {key if type(key) is str else repr(key): plain(v) for key, v in value.items()}
        case list() | tuple():
            return list(map(plain, value))
        case None | int() | float() | str():
            return value
    return repr(value)


def _documents(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    return [{"tokens": entry.tokens, "values": plain(entry.values)} for entry in entries]


def _entry_table(entries: Iterable[Entry]) -> list[str]:
    rows = [
        [" ".join(entry.tokens), key, repr(value)]
        for entry in entries
        for key, value in entry.values.items()
    ]
    return table("TOKENS KEY VALUE", rows, elastic=["TOKENS", "KEY", "VALUE"], width=screen_width())


@click.group()
def registry() -> None:
    """Read, write and watch a universe's registry."""


@registry.command()
@click.argument("segment", required=False, type=portable)
@universes.universe_option
@json_option
def dump(segment: str | None, universe: str | None, as_json: bool) -> None:
    """Show the entries, triggers and subscriptions of one segment, or of all."""
    with _rpc(universe) as line:
        found = Registry(line).dump(segment)
    if as_json:
        segments = [
            documents.segment(each, _documents(found.entries[each.name])) for each in found.segments
        ]
        document = {
            "size": found.size,
            "limit": found.limit,
            "segments": segments,
            "triggers": list(map(documents.trigger, found.triggers)),
            "subscriptions": list(map(documents.subscription, found.subscriptions)),
        }
        show_json(document)
    else:
        show(*_dump_lines(found))


def _dump_lines(found: Dump) -> list[str]:
    lines, width = (
        [f"The registry holds {size(found.size)} of {size(found.limit)}."],
        screen_width(),
    )
    for segment in found.segments:
        lines += ["", cell(f"Segment {segment.name} ({size(segment.size)})")]
        lines += _entry_table(found.entries[segment.name])
    if found.triggers:
        rows = [
            [each.name, each.segment, " ".join(map(cell, each.counts)), each.fired, each.job]
            for each in found.triggers
        ]
        heads = "TRIGGER SEGMENT COUNTS FIRED JOB"
        lines += ["", *table(heads, rows, elastic=heads.split()[:3], width=width)]
    if found.subscriptions:
        rows = [
            [s.id, s.segment, s.job, s.rank, size(s.backlog), s.trigger or "; ".join(s.queries)]
            for s in found.subscriptions
        ]
        heads = "SUBSCRIPTION SEGMENT JOB RANK BACKLOG WATCHES"
        lines += ["", *table(heads, rows, elastic=["SEGMENT", "WATCHES"], width=width)]
    return lines


@registry.command()
@click.argument("segment", type=portable)
@_tokens_argument
@_keys_option
@universes.universe_option
@json_option
def get(
    segment: str,
    tokens: tuple[str, ...],
    keys: tuple[str, ...],
    universe: str | None,
    as_json: bool,
) -> None:
    """Show the entries that have all of these tokens. Tokens and keys may hold * and ?."""
    with _rpc(universe) as line:
        entries = Registry(line).get(segment, tokens, keys=keys or None)
    if as_json:
        show_json({"entries": _documents(entries)})
    else:
        show(*_entry_table(entries))


@registry.command()
@click.argument("segment", type=portable)
@click.argument("token", type=portable)
@click.argument("settings", metavar="KEY=TEXT|KEY:=JSON...", nargs=-1, required=True, type=portable)
@click.option(
    "-t",
    "--token",
    "further",
    metavar="TOKEN",
    type=portable,
    multiple=True,
    help="A further token of the entry.",
)
@click.option("--no-overwrite", is_flag=True, help="Refuse if one of the keys is set.")
@universes.universe_option
@json_option
def put(
    segment: str,
    token: str,
    settings: tuple[str, ...],
    further: tuple[str, ...],
    no_overwrite: bool,
    universe: str | None,
    as_json: bool,
) -> None:
    """Set keys of an entry, which stays as long as the universe.

    \b
    Example:
      pyorted registry put config solver method=cg steps:=500
    """
    entry = Entry(sorted({token, *further}), dict(map(_setting, settings)))
    with _rpc(universe) as line:
        Registry(line).put(segment, *entry, overwrite=not no_overwrite, lifetime="universe")
    if as_json:
        show_json({"entries": _documents([entry])})


def _setting(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals:
        raise UsageError(
            f"{word!r} sets no key.", "Write KEY=TEXT or KEY:=JSON, and further tokens after -t."
        )
    if not key.endswith(":"):
        return key, text
    try:
        return key[:-1], json.loads(text)
    except (ValueError, RecursionError):
        raise UsageError(
            f"The value of {key[:-1]!r} is not JSON.", f"For text, write {key[:-1]}=TEXT."
        ) from None


@registry.command()
@click.argument("segment", type=portable)
@_tokens_argument
@_keys_option
@click.option("--existing", is_flag=True, help="Begin with the entries that are there.")
@click.option("-n", "--count", metavar="N", type=click.IntRange(1), help="Exit after N events.")
@universes.universe_option
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each event.")
def watch(
    segment: str,
    tokens: tuple[str, ...],
    keys: tuple[str, ...],
    existing: bool,
    count: int | None,
    universe: str | None,
    as_json: bool,
) -> None:
    """Print a line whenever an entry is added, changed or deleted, until the universe ends."""
    with _rpc(universe) as line:
        events = Registry(line).subscribe(segment, tokens, keys=keys or None, existing=existing)
        try:
            for seen, event in enumerate(events, 1):
                if as_json:
                    what = {
                        "kind": event.kind,
                        "tokens": event.tokens,
                        "values": plain(event.values),
                    }
                    show_json(what | {"job": event.job, "rank": event.rank}, indent=None)
                else:
                    values = " ".join(f"{key}={value!r}" for key, value in event.values.items())
                    show(cell(f"{event.kind:<7}  {' '.join(event.tokens)}  {values}"))
                if seen == count:
                    return
        except DisconnectedError:
            if count:
                raise


@click.command()
@universes.universe_argument
@json_option
def names(universe: str | None, as_json: bool) -> None:
    """List the names that are published in a universe, or at a name server."""
    with _rpc(universe) as line:
        found = Names(line).names()
    if as_json:
        show_json({"names": [documents.name(each, plain(value_in(each))) for each in found]})
    else:
        rows = [[n.name, n.scope, n.run, n.job, n.rank, repr(value_in(n))] for n in found]
        heads, elastic = "NAME SCOPE UNIVERSE JOB RANK VALUE", ["NAME", "UNIVERSE", "VALUE"]
        show(*table(heads, rows, right=["JOB", "RANK"], elastic=elastic, width=screen_width()))
