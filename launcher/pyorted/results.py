"""`pyorted results`: a sweep's journal as a table."""

import csv
import io
import json
import math
import re
from typing import Any

import click

from pyrun.launcher.pyorted.display import json_option, screen_width, show, show_json, size, table
from pyrun.protocol import journal
from pyrun.protocol.errors import UsageError

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")
_NUMBER = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)", re.A | re.I)


@click.command()
@click.argument("path", metavar="JOURNAL", type=click.Path(readable=False))
@click.option("--failed", is_flag=True, help="Only the cases that failed.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open as a sheet.")
@json_option
def results(path: str, failed: bool, as_csv: bool, as_json: bool) -> None:
    """Show a sweep's cases: their values, results, status, time and peak memory.

    A case that ran more than once is shown as it last ended. The sweep may still be running.
    """
    if as_csv and as_json:
        raise UsageError("--csv and --json are two forms of output.", "Choose one.")
    cases = [case for case in _read(path) if case["status"] or not failed]
    if as_json:
        show_json({"cases": cases})
        return
    values = list(dict.fromkeys(name for case in cases for name in case["values"]))
    added = list(dict.fromkeys(name for case in cases for name in case["result"]))
    own = "case", "status", "seconds", "peak_memory", "hosts", "cause"
    heads = [
        *(f"values.{name}" if name in own else name for name in values),
        *(f"result.{name}" if name in (*own, *values) else name for name in added),
    ]

    def cells(case: dict[str, Any]) -> list[Any]:
        return [*map(case["values"].get, values), *map(case["result"].get, added)]

    if as_csv:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, [own[0], *heads, *own[1:]]))
        for case in cases:
            writer.writerow(map(_inert, [case["case"], *cells(case), *map(case.get, own[1:])]))
        show(text.getvalue().removesuffix("\n"))
        return
    rows = [
        [
            *map(_brief, cells(case)),
            case["status"],
            f"{case['seconds']:.2f}",
            size(case["peak_memory"]),
            case["cause"],
        ]
        for case in cases
    ]
    titles = ["_".join(head.split()) or "_" for head in heads]
    # A number that is cut short loses its exponent or its last digits, and reads as another.
    numeric = {
        title
        for row in rows
        for title, text in zip(titles, row, strict=False)
        if text and _is_number(text)
    }
    show(
        *table(
            " ".join([*titles, "STATUS SECONDS MEMORY CAUSE"]),
            rows,
            right=["STATUS", "SECONDS", "MEMORY"],
            elastic={*titles, "CAUSE"} - numeric,
            width=screen_width(),
        )
    )


def _read(path: str) -> list[dict[str, Any]]:
    cases = {}
    try:
        with open(path, "rb") as file:
            journal.read_header(file, path, "sweep")
            for entry in filter(_is_case, journal.entries(file)):
                cause = entry.pop("bad_result", None)
                cases[entry["case"]] = entry | {
                    "cause": entry.get("cause", cause),
                    "result": entry.get("result", {}),
                }
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check its name.") from None
    return sorted(cases.values(), key=lambda case: list(map(_order, case["values"].values())))


def _is_case(entry: journal.Entry) -> bool:
    """People edit journals, and a line that has lost its shape is passed over like a torn one."""
    match {"result": {}} | entry:
        case {
            "case": str(),
            "status": int(),
            "values": dict(values),
            "seconds": int() | float(),
            "peak_memory": int(),
            "result": dict(),
        }:
            return all(isinstance(value, str) for value in values.values())
    return False


def _order(value: str) -> tuple[float, str]:
    """Numbers by their size, and then texts."""
    return float(value) if _is_number(value) else math.inf, value


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _brief(value: object) -> str | None:
    return f"{value:.6g}" if isinstance(value, float) else _text(value)


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, even in quotes."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = _text(value) or ""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA) and not _is_number(text) else text


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))
