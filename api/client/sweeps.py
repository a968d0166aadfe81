"""Builds the request for a sweep, for the command and the Python API alike."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import dropwhile
from typing import Any

from pyrun.client.request import absolute, working_directory
from pyrun.client.tables import check_together
from pyrun.mappers.mapping import universe_hosts
from pyrun.protocol.cases import FIELD, cells_of, check_path_value, rank_count
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import STDIN_NONE, App, JobSpec, portable
from pyrun.protocol.placement import AppPlacement, Host, Placement
from pyrun.protocol.sweeps import Sweep, Table

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_TAKES_SCRIPT = re.compile(r"-[A-Za-z]*c[A-Za-z]*|--command").fullmatch
_INERT = re.compile(r"[\w@%+=:,./-]*", re.ASCII).fullmatch


def own_hosts(placement: Placement) -> list[Host]:
    """Those of a universe that is made for the sweep, with the slots that its cases share."""
    hosts = universe_hosts(placement)
    repeats = (host.mentions if (host.mentions or 0) > 1 else None for host in hosts)
    pairs = zip(hosts, repeats, strict=True)
    return [host.replace(slots=host.slots or host.max_slots or named) for host, named in pairs]


def build_sweep(
    spec: JobSpec,
    tables: list[Table],
    environ: Mapping[str, str],
    *,
    sources: list[str],
    own_universe: bool,
    journal: str | None = None,
    count: str = "",
    output_dir: str | None = None,
    **fields: Any,
) -> Sweep:
    """`sources` are what the tables were given as; with the command, they name the journal."""
    check_together(tables)
    if spec.shipping:
        from pyrun.client.shipping import refuse_unattended

        refuse_unattended(spec, "A sweep")
    here = portable(working_directory(environ))
    if output_dir:
        named = FIELD.search(output_dir) and _apart(output_dir, tables)
        output_dir = portable(absolute(output_dir, environ)) + ("" if named else "/{case}")
    apps = [_in_own_directory(app, here) for app in spec.apps]
    for directory in (app.cwd for app in apps if app.make_cwd):
        _check_values(tables, directory, partial(check_path_value, flag="--wdir"))
    _check_values(tables, output_dir or "", partial(check_path_value, flag="--output-dir"))
    if count:
        _check_count(tables, count)
    for script in (script for app in apps for script in _shell_scripts(app.argv)):
        _check_values(tables, script, _check_inert)
    spec = spec.replace(
        apps=apps,
        placement=_for_each_case(spec.placement, own_universe),
        stdin=STDIN_NONE,
        terminal=None,
        want_ranks=True,
        want_steps=False,
        want_map=False,
        dry_run=False,
    )
    path = absolute(journal or _journal_name(spec, sources, count, environ), environ)
    return Sweep(spec, tables, portable(path), count, output_dir or "", **fields)


def _apart(text: str, tables: list[Table]) -> bool:
    """Whether no two cases can give this text the same values."""
    used = set(FIELD.findall(text))
    columns = {column for table in tables for column in table.columns}
    repeated = any(table.repeats for table in tables)
    return ("case" in used and "case" not in columns) or (columns <= used and not repeated)


def _for_each_case(placement: Placement, own_universe: bool) -> Placement:
    """One rank or one node by default, where a job of its own would take all."""
    policy = placement.policy
    counted = bool(policy.per_object or policy.per_device or policy.map_by == "rankfile")
    apps = [
        AppPlacement(app.count or (None if counted else 1), None if own_universe else app.hosts)
        for app in placement.apps
    ]
    one_node = counted and not any(app.count for app in apps)
    return placement.replace(
        apps=apps,
        granted=None,
        nnodes=placement.min_nodes or placement.nnodes or (1 if one_node else None),
        min_nodes=None,
        compact=True,
    )


def _in_own_directory(app: App, here: str) -> App:
    """A program that is here is meant, though the case starts in a folder yet to be made."""
    if app.cwd == here:
        return app
    argv = list(app.argv)
    for index, word in enumerate(argv[:2]):
        first = os.path.basename(argv[0])
        is_program = index == 0 or app.python or first.startswith("python") or first in _SHELLS
        named = "/" in word or index or word.endswith(".py")
        if is_program and named and os.path.isfile(path := os.path.join(here, word)):
            argv[index] = os.path.normpath(path) if word.startswith("./") else path
    return app.replace(argv=argv, make_cwd=True)


def _shell_scripts(argv: list[str]) -> Iterator[str]:
    for index, word in enumerate(argv):
        if os.path.basename(word) in _SHELLS:
            yield from _through_script(argv[index + 1 :])


def _through_script(words: list[str]) -> Iterator[str]:
    """Those from a shell's -c to its script. Options may lie between: -co pipefail -x SCRIPT."""
    owed = 0  # Each -o and -O takes a word.
    for word in dropwhile(lambda word: not _TAKES_SCRIPT(word), words):
        yield word
        if owed:
            owed -= 1
        elif not word.startswith(("-", "+")):
            return
        elif not word.startswith("--"):
            owed = word.lower().count("o")


def _check_count(tables: list[Table], count: str) -> None:
    columns = [column for table in tables for column in table.columns]
    if not (used := FIELD.findall(count)):
        rank_count(count)
    elif not set(used) <= set(columns):
        fields = ", ".join(f"{{{name}}}" for name in columns)
        raise UsageError(f"-n cannot be {count!r}.", f"Give a number, or one of {fields}.")
    elif FIELD.fullmatch(count):
        _check_values(tables, count, lambda _, value: rank_count(value))


def _check_inert(name: str, value: str) -> None:
    if not _INERT(value):
        raise UsageError(
            f"{{{name}}} stands in a shell's script, which would act on its value {value!r:.80}.",
            f'Write "$PYRUN_CASE_{name.upper()}" there instead.',
        )


def _check_values(tables: list[Table], text: str, check: Callable[[str, str], object]) -> None:
    """Check every value that is to be filled into a text, before any case has started."""
    used = set(FIELD.findall(text))
    for table in tables:
        wanted = [(index, name) for index, name in enumerate(table.columns) if name in used]
        rows = table if table.data else table.replace(count=1)  # The least of a range tells.
        for cells in cells_of(rows) if wanted else ():
            for index, name in wanted:
                check(name, cells[index])


def _journal_name(spec: JobSpec, sources: list[str], count: str, environ: Mapping[str, str]) -> str:
    """What may differ when a batch job is requeued, such as its hosts, has no part in it."""

    def typed(app: App) -> list[tuple[str, str]]:
        """`-x NAME=VALUE` counts with its value, and a variable that is passed on without."""
        return sorted(
            (k, "" if portable(environ.get(k, "")) == v else v) for k, v in app.env.items()
        )

    commands = [(app.argv[app.python :], app.cwd, typed(app)) for app in spec.apps]
    counts = count or [app.count for app in spec.placement.apps], spec.placement.policy.per_object
    sources = [os.path.normpath(each) if os.path.exists(each) else each for each in sources]
    digest = hashlib.sha256(ascii((commands, sources, counts, spec.name)).encode()).hexdigest()
    program = next(word for word in commands[0][0] if word != "-m")
    label = re.sub(r"[^\w.-]", "", os.path.basename(program).removesuffix(".py"), flags=re.ASCII)
    return f"sweep-{label[:30]}-{digest[:8]}.jsonl"
