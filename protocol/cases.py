"""A sweep's cases: their names, which follow from their values, and the job of each.

A name must never change between releases, since journals know their cases by it.
"""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import excerpt, natural
from pyrun.protocol.job import JobSpec, raw
from pyrun.protocol.placement import MAX_RANKS
from pyrun.protocol.record import Record
from pyrun.protocol.sweeps import Sweep, Table

FIELD = re.compile(r"(?<!\$)\{(\w+)\}")  # ${NAME} is a shell's.
_PLAIN = re.compile(r"[A-Za-z0-9.+-]{1,32}").fullmatch
_UNFIT = re.compile(r"[^A-Za-z0-9.+-]+")
_LONGEST_NAME = 80
_CACHED_ROWS = 1 << 14
_PIECE = 1 << 16

# The part of the name, the count among equal rows, and the cells.
_Row = tuple[str, int, list[str]]


class Case(Record):
    name: str
    values: dict[str, str]


def count_cases(tables: Iterable[Table]) -> int:
    return math.prod(table.count for table in tables)


def cells_of(table: Table) -> Iterator[list[str]]:
    if not table.data:
        numbers = range(table.first, table.first + table.count)
        yield from ([f"{number:0{table.digits}}"] for number in numbers)
        return
    data, width, start, cells = table.data, len(table.columns), 0, list[str]()
    while start < len(data):
        end = data.index(b"\0", min(start + _PIECE, len(data) - 1)) + 1
        cells += data[start : end - 1].decode("utf-8", "surrogateescape").split("\0")
        whole = len(cells) - len(cells) % width
        yield from (cells[at : at + width] for at in range(0, whole, width))
        start, cells = end, cells[whole:]


def expand(tables: list[Table]) -> Iterator[tuple[str, Callable[[], Case]]]:
    """Each case's name, and what makes the case. The last table varies fastest."""
    columns = [column for table in tables for column in table.columns]
    order = sorted(range(len(tables)), key=lambda index: min(tables[index].columns))
    small = [list(_rows(table)) if table.count <= _CACHED_ROWS else None for table in tables]

    def product(chosen: tuple[_Row, ...]) -> Iterator[tuple[_Row, ...]]:
        rows = small[len(chosen)] or _rows(tables[len(chosen)])
        if len(chosen) + 1 == len(tables):
            return ((*chosen, row) for row in rows)
        return (each for row in rows for each in product((*chosen, row)))

    def make(name: str, rows: tuple[_Row, ...]) -> Case:
        cells = (cell for row in rows for cell in row[2])
        return Case(name, dict(zip(columns, cells, strict=True)))

    repeated = any(table.repeats for table in tables)
    for rows in product(()):
        name = "_".join([rows[index][0] for index in order])
        if len(name) > _LONGEST_NAME:
            name = f"{name[: _LONGEST_NAME - 13]}_{_digest(name)}"
        if repeated and any(row[1] > 1 for row in rows):
            name += "_" + ".".join(str(rows[index][1]) for index in order)
        yield name, partial(make, name, rows)


def _rows(table: Table) -> Iterator[_Row]:
    """A name has no _ within a value, so different values never give the same one."""
    labels = sorted((f"{column}-", index) for index, column in enumerate(table.columns))
    for number, cells in enumerate(cells_of(table)):
        parts = [
            label + (cells[i] if _PLAIN(cells[i]) else _short(cells[i])) for label, i in labels
        ]
        yield "_".join(parts), table.repeats.get(number, 1), cells


def _short(value: str) -> str:
    readable = _UNFIT.sub("-", os.path.basename(value.rstrip("/"))).strip("-.")[:20]
    return f"{readable}@{_digest(value)[:10]}"


def _digest(text: str) -> str:
    return hashlib.sha256(raw(text)).hexdigest()[:12]


def fill(text: str, case: Case) -> str:
    """In one pass, so that braces in a value stay as they are."""
    if "{" not in text:
        return text
    values = {"case": case.name, **case.values}
    return FIELD.sub(lambda found: values.get(found[1], found[0]), text)


def fill_path(text: str, case: Case, flag: str) -> str:
    for name in FIELD.findall(text):
        check_path_value(name, case.values.get(name, "fits"), flag)
    path = fill(text, case)
    if path.split("/").count("..") > text.split("/").count(".."):
        raise UsageError(f"{flag} would be {excerpt(path)}, outside its folder.", _PATH_REMEDY)
    return path


_PATH_REMEDY = "Change the value, or name the folder by {case}."


def check_path_value(name: str, value: str, flag: str) -> None:
    if value in ("", ".") or value.startswith("/") or ".." in value.split("/"):
        raise UsageError(
            f"{flag} has {{{name}}}, whose value {value!r:.80} would lead out of its folder.",
            _PATH_REMEDY,
        )


def rank_count(text: str) -> int:
    if not (count := natural(text.strip())) or count > MAX_RANKS:
        raise UsageError(f"-n would be {text!r:.80}.", "Give it whole numbers from 1.")
    return count


def job_of(sweep: Sweep, case: Case, variables: Mapping[str, str]) -> JobSpec:
    """`variables` are further ones for its ranks."""
    spec = sweep.spec
    own = {f"PYRUN_CASE_{name.upper()}": value for name, value in case.values.items()}
    own |= {"PYRUN_CASE": case.name, **variables}
    apps = [
        app.replace(
            argv=[fill(word, case) for word in app.argv],
            cwd=fill_path(app.cwd, case, "--wdir") if app.make_cwd else app.cwd,
            env={name: fill(text, case) for name, text in app.env.items()} | own,
        )
        for app in spec.apps
    ]
    placement, torchrun = spec.placement, spec.torchrun
    if sweep.count:
        first = placement.apps[0].replace(count=rank_count(fill(sweep.count, case)))
        placement = placement.replace(apps=[first, *placement.apps[1:]])
    if torchrun:
        torchrun = torchrun.replace(run_id=torchrun.run_id or case.name)
    name = fill(spec.name, case) or case.name
    return spec.replace(apps=apps, placement=placement, name=name, torchrun=torchrun)
