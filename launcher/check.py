"""--check: ask the hosts whether they could run a job, and show what they say."""

from typing import cast

from pyrun.client.heads import ask
from pyrun.launcher.display.check_verdicts import verdicts
from pyrun.launcher.display.messages import STDOUT, write_stream
from pyrun.launcher.display.page import Page
from pyrun.launcher.display.startup import await_ready
from pyrun.launcher.invocation import Invocation
from pyrun.protocol.channel import Channel
from pyrun.protocol.check import Check, Finding, Findings
from pyrun.protocol.errors import REFUSED
from pyrun.protocol.phrases import counted, name_hosts

_MARKS = {"ok": ("ok", "good"), "warning": ("warn", "warning"), "failed": ("FAIL", "alarm")}
_MARGIN = 17
_MOST_ALIKE = 6  # Rows for one topic and verdict.


def check(invocation: Invocation, head: Channel) -> int:
    """Returns the exit status."""
    if not invocation.universe:
        await_ready(head, invocation.display.verbose)
    found = cast(Findings, ask(head, Check(invocation.spec)))
    rows = verdicts(found)
    if invocation.display.json:
        _print_json(rows)
    else:
        _show(rows)
    return REFUSED if any(row.verdict == "failed" for row in rows) else 0


def _print_json(rows: list[Finding]) -> None:
    import json

    names = "topic", "verdict", "hosts", "text", "remedy"
    findings = [{name: getattr(row, name) for name in names} for row in rows]
    write_stream(STDOUT, json.dumps({"findings": findings}, indent=2) + "\n")


def _show(rows: list[Finding]) -> None:
    page = Page(STDOUT)
    reached = {host for row in rows if row.topic == "python" for host in row.hosts}
    alike: dict[tuple[str, str], list[Finding]] = {}
    for row in rows:
        alike.setdefault((row.topic, row.verdict), []).append(row)
    for (topic, verdict), group in alike.items():
        mark, style = _MARKS[verdict]
        for row in group[:_MOST_ALIKE]:
            # What holds for every host that answered needs no names.
            unnamed = topic in ("map", "network") or (topic != "hosts" and {*row.hosts} == reached)
            first, *quoted = row.text.split("\n")
            text = first if unnamed or not row.hosts else f"{name_hosts(row.hosts)}: {first}"
            page.item(f"{mark:<6}{topic}", style, _MARGIN, text)
            for line in quoted:
                page.text(line.strip(), _MARGIN + 2, style="faint")
            page.text(row.remedy, _MARGIN)
        if more := group[_MOST_ALIKE:]:
            page.text(f"And {len(more)} more like these: see --json.", _MARGIN)
    failed, warned = (sum(row.verdict == each for row in rows) for each in ("failed", "warning"))
    warnings = f", and {counted(warned, 'warning')}" if warned else ""
    page.blank()
    problems, style = (counted(failed, "problem"), "alarm") if failed else ("No problems", "strong")
    page.text(f"{problems}{warnings}. No rank was started.", style=style)
    write_stream(STDOUT, str(page))
