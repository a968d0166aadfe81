"""Reading the tables of a sweep: from a file as people save it, from NAME=a,b, or from Python."""

import codecs
import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from pyrun.mappers.textfile import read_file
from pyrun.protocol.cases import count_cases
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.job import portable, raw
from pyrun.protocol.phrases import counted
from pyrun.protocol.sweeps import Table

MAX_CASES = 10_000_000
_INLINE = re.compile(r"([A-Za-z_][\w-]*)=(.*)", re.DOTALL)
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_HEADER_REMEDY = "Put the columns' names in the first row, with nothing above them."


def read_table(text: str) -> Table:
    """The value of one --sweep."""
    if (inline := _INLINE.fullmatch(text)) and not os.path.exists(text):
        return inline_table(*inline.groups())
    data = read_file(text, "table").removeprefix(codecs.BOM_UTF8)
    try:
        content = data.decode()
    except UnicodeDecodeError:
        content = "\0"
    if "\0" in content:
        raise UsageError(f"{text} is not text in UTF-8.", "Save it as CSV in UTF-8.")
    if content.lstrip().startswith("{"):
        return of_mappings(_json_rows(content, text), text)
    if content.lstrip().startswith("["):
        raise UsageError(
            f"{text} is a JSON array.", "Write one object a line, with no [ ] or commas."
        )
    return _delimited(content, text)


def check_together(tables: list[Table]) -> None:
    names = Counter(column.upper() for table in tables for column in table.columns)
    if twice := [name for name, count in names.items() if count > 1]:
        raise UsageError(
            f"Two columns of the sweep would both be PYRUN_CASE_{twice[0]}.", "Rename one of them."
        )
    if (total := count_cases(tables)) > MAX_CASES:
        raise LimitError(
            f"The sweep has {total:,} cases, and the most is {MAX_CASES:,}.", "Split it up."
        )


def inline_table(name: str, text: str) -> Table:
    """Of one column, from a,b or from FIRST..LAST."""
    source = f"--sweep {name}="
    if found := _RANGE.fullmatch(text):
        first, last = map(int, found.groups())
        if first > last:
            raise UsageError(f"{source}{text} has no values.", "Put the smaller number first.")
        padded = len(found[1]) if found[1].startswith("0") else 0
        return Table(_columns([name], source), last - first + 1, first=first, digits=padded)
    if not text:
        raise UsageError(f"{source} has no values.", f"Write {name}=a,b or {name}=1..5.")
    if re.fullmatch(r"[-\d.e,]*\d\.\.\.?\d[-\d.e,]*", text):
        raise UsageError(
            f"{source}{text} is no range of whole numbers.",
            "Write FIRST..LAST, or list the values.",
        )
    return of_rows([name], portable(text).split(","), source)


def of_rows(names: list[str], rows: list[str], source: str) -> Table:
    """Each row is its cells, joined by NULs: a million lists would keep the collector busy."""
    if not rows:
        raise UsageError(f"{source} has no cases.", "Give it a row for each, below the names.")
    try:
        data = raw("\0".join(rows)) + b"\0"
    except UnicodeError:  # JSON can spell one.
        raise UsageError(
            f"A value in {source} holds half a surrogate pair.", "Remove it."
        ) from None
    if data.count(b"\0") != len(names) * len(rows):
        raise UsageError(f"A value in {source} holds a NUL character.", "Remove it.")
    repeats: dict[int, int] = {}
    if len(set(rows)) < len(rows):
        seen: Counter[str] = Counter()
        for number, row in enumerate(rows):
            seen[row] += 1
            if seen[row] > 1:
                repeats[number] = seen[row]
    return Table(_columns(names, source), len(rows), data, repeats)


def of_mappings(cases: Iterable[Mapping[str, str]], source: str) -> Table:
    names: list[str] = []
    rows = []
    for number, case in enumerate(cases, 1):
        names = names or list(case)
        if case.keys() != set(names) or not names:
            raise UsageError(
                f"In {source}, case {number} has the names {sorted(case)}, "
                f"and the first {sorted(names)}.",
                "Give every case a value for each name.",
            )
        rows.append("\0".join(case[name] for name in names))
        if number > MAX_CASES:
            raise LimitError(f"{source} has more than {MAX_CASES:,} cases.", "Split it up.")
    return of_rows(names, rows, source)


def _columns(names: list[str], source: str) -> list[str]:
    columns = [re.sub(r"[\s-]+", "_", name.strip()) for name in names]
    for name, column in zip(names, columns, strict=True):
        if not column:
            raise UsageError(
                f"{source} has a column without a name.",
                f"Name it or remove it; in pandas, save with index=False. {_HEADER_REMEDY}",
            )
        if not _NAME.fullmatch(column):
            raise UsageError(
                f"{source} has a column called {name!r:.80}.",
                f"Use letters, digits and _ in names, and begin with a letter. {_HEADER_REMEDY}",
            )
    return columns


def _json_rows(content: str, path: str) -> Iterator[dict[str, str]]:
    """Numbers stay as they were typed."""
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        try:
            found = json.loads(line, parse_float=str, parse_int=str, parse_constant=str)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict) or any(isinstance(v, dict | list) for v in found.values()):
            raise UsageError(
                f"Line {number} of {path} is not a JSON object of texts and numbers.",
                'Write one case a line, like {"mesh": "a.msh", "steps": 100}.',
            )
        yield {k: v if isinstance(v, str) else json.dumps(v) for k, v in found.items()}


def _delimited(content: str, path: str) -> Table:
    lines = io.StringIO(content, newline="")
    first = next((line for line in lines if line.strip(',;\t" \r\n')), "")
    start = lines.tell() - len(first)
    if hint := re.fullmatch(r'"?sep=([^" \r\n])"?\s*', first):  # Excel's own.
        delimiter, start = hint[1], lines.tell()
    else:
        delimiter = max(("\t" if path.endswith(".tsv") else ",", "\t", ";", ","), key=first.count)
    above = content.count("\n", 0, start)
    lines.seek(start)
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True
    )
    try:
        names = [name.strip() for name in next(reader, [])]
        while names and not names[-1]:
            names.pop()
        rows, width = [], len(names)
        for row in reader:
            if not row or len(row) != width or not row[0].strip():
                if not "".join(row).strip():
                    continue
                if len(row) < width or "".join(row[width:]).strip():
                    raise UsageError(
                        f"Line {above + reader.line_num} of {path} has "
                        f"{counted(len(row), 'cell')}, under {counted(width, 'name')}.",
                        f"Give each row a cell for each name, and put quotes around a value with "
                        f"{delimiter!r} in it. {_HEADER_REMEDY}",
                    )
            rows.append("\0".join(row[:width]))
    except csv.Error as error:
        raise UsageError(
            f"Line {above + reader.line_num} of {path} cannot be read: {error}.",
            'Within quotes, write a quote as "".',
        ) from None
    if "\0".join(names) in rows:
        raise UsageError(f"{path} has its row of names twice.", "Remove the second.")
    return of_rows(names, rows, path)
