"""What a line with --sweep or --detach comes to. No client shows the output of such jobs."""

import difflib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from pyrun.launcher.invocation import Invocation
from pyrun.launcher.options.reader import OptionReader
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import STDIN_NONE, App

if TYPE_CHECKING:
    from pyrun.protocol.sweeps import Table

_OF_SWEEPS = ("journal", "resume", "retry_failed", "max_failures", "np_template")
_SHOWING = (
    *("report", "tag_output", "label", "timestamp_output", "collate", "output_ranks", "stdin"),
    *("tee", "redirects", "log_dir", "local_ranks_filter", "display_map", "report_bindings"),
    *("summary", "profile_to"),
)


def with_sweep(
    invocation: Invocation,
    reader: OptionReader,
    typed: Mapping[str, str],
    environ: Mapping[str, str],
) -> Invocation:
    options, sources = reader.options, reader.options.get("sweep")
    for key in () if sources else filter(options.get, _OF_SWEEPS):
        name = f"-n {options[key]}" if key == "np_template" else typed[key]
        raise UsageError(f"{name} belongs to a sweep.", "Add --sweep, or leave it out.")
    if options.get("detach") and not invocation.universe:
        raise UsageError(
            "--detach leaves the job to daemons that stay, and none are named.",
            "Start some with 'pyorted start NAME', and add --universe NAME.",
        )
    what = "--sweep" if sources else "--detach"
    for key in (*_SHOWING, *(() if sources else ["output_dir"])):
        if key in typed and options[key] != "none":
            reader.refusals.add(
                UsageError(
                    f"{typed[key]} does not go with {what}, whose output goes to files.",
                    "Leave it out. "
                    + ("See 'pyorted results'." if sources else "See 'pyorted logs'."),
                )
            )
    for path in invocation.spec.own_files:
        raise UsageError(
            f"{path} can be read only once, while this command runs.",
            "Give the program a file.",
        )
    if invocation.spec.shipping and not sources:
        from pyrun.client.shipping import refuse_unattended

        refuse_unattended(invocation.spec, "A detached job")
    spec = invocation.spec.replace(stdin=STDIN_NONE, terminal=None, want_usage=False)
    spec = spec.replace(error_terminal=None)
    if spec.torchrun and not spec.torchrun.run_id and not sources:
        spec = spec.replace(torchrun=spec.torchrun.replace(run_id=os.urandom(8).hex()))
    invocation = invocation.replace(spec=spec, detach=bool(options.get("detach")))
    return _sweep(invocation, reader, environ) if sources else invocation


def _sweep(invocation: Invocation, reader: OptionReader, environ: Mapping[str, str]) -> Invocation:
    from pyrun.client.sweeps import build_sweep
    from pyrun.client.tables import read_table
    from pyrun.protocol.cases import FIELD

    options, spec = reader.options, invocation.spec
    if invocation.meeting:
        raise UsageError(
            "Each node would run its own copy of the whole sweep.",
            "Run pyrun once, without srun or --node-rank, and let it start the other nodes.",
        )
    tables = list(map(read_table, options["sweep"]))
    for source, table in zip(options["sweep"], tables, strict=True):
        for doubt in _doubts(source, table):
            reader.note(doubt)
    known = ["case", *(column for table in tables for column in table.columns)]
    for app in spec.apps:
        _check_program(app, known[1:], environ)
    if "case" in known[1:]:
        reader.note("{case} is the column of that name. The case's own name is in PYRUN_CASE.")
    texts = [text for app in spec.apps for text in (*app.argv, app.cwd, *app.env.values())]
    if not any(name in known for text in texts for name in FIELD.findall(text)):
        for found in filter(None, (re.search(r"\{(\d*|\.|/\.?)\}", text) for text in texts)):
            reader.note(f"{found[0]} is left as it is. For a case's value, write {{{known[1]}}}.")
    for name in dict.fromkeys(name for text in texts for name in FIELD.findall(text)):
        alike = {part.lower(): each for each in known for part in (each, *each.split("_"))}
        if name not in known and (near := difflib.get_close_matches(name.lower(), alike, 1, 0.74)):
            reader.note(f"{{{name}}} is left as it is. Did you mean {{{alike[near[0]]}}}?")
    sweep = build_sweep(
        *(spec, tables, environ),
        sources=options["sweep"],
        own_universe=not invocation.universe,
        journal=options.get("journal"),
        count=options.get("np_template", ""),
        output_dir=invocation.display.output_dir,
        resume=bool(options.get("resume") or options.get("retry_failed")),
        retry_failed=bool(options.get("retry_failed")),
        max_failures=options.get("max_failures", 0),
    )
    return invocation.replace(sweep=sweep)


def _doubts(source: str, table: "Table") -> Iterator[str]:
    """What a spreadsheet or a shell has probably made of the values, against the user's will."""
    width = len(table.columns)
    last_row = table.data.rsplit(b"\0", width + 1)[-width - 1 : -1]
    if len(last_row) > 1 and last_row[0].strip(b" :").lower() in (b"total", b"sum"):
        yield f"The last row of {source} runs as a case. If it has totals, remove it."
    if found := re.search(rb"\0(-?\d[\d.]*,\d[\d.,]*([eE][-+]?\d+)?)\0", b"\0" + table.data):
        yield (
            f"{source} has the value {found[1][:40].decode()}, which keeps its comma. "
            "If that is one number, the program may read only a part of it."
        )
    if table.count == 1 and not os.path.exists(source) and re.search(rb"[\s*]", table.data):
        yield f"--sweep {table.columns[0]}= has only one value. To give more, put commas between."


def _check_program(app: App, columns: list[str], environ: Mapping[str, str]) -> None:
    """Refuse the slips after which every case would fail to find its program."""
    program = app.argv[app.python]
    if os.path.exists(program):
        return
    name, equals, _ = program.partition("=")
    if equals and name in columns:
        raise UsageError(
            f"{program!r:.80} stands where the program should be.",
            f"Write --sweep {name}=a,b or {name}=1..5, without braces: the shell expands those.",
        )
    first, space, _ = program.partition(" ")
    if space and (os.path.isfile(first) or shutil.which(first, path=environ.get("PATH"))):
        raise UsageError(
            f"There is no program called {program!r:.80}.",
            "Leave out the quotes around the command. If it needs a shell, put sh -c before it.",
        )
