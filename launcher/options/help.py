"""All that `pyrun` says about itself: --help, --version, completions and the reference page.

`python -m pyrun.launcher.options.help > docs/options.md` writes the reference.
"""

from collections.abc import Callable, Iterator, Sequence

import click
from click.shell_completion import CompletionItem, shell_complete

from pyrun.launcher.options.all_flags import FLAGS
from pyrun.launcher.options.flags import TOPICS, Flag
from pyrun.launcher.options.reader import MissingValue, OptionReader
from pyrun.protocol import local
from pyrun.protocol.errors import UsageError
from pyrun.protocol.version import RELEASE

# Horovod and Accelerate choose which flags to send by looking for "Open MPI" here.
VERSION = f"pyrun {RELEASE}\nTakes the options of Open MPI's mpirun and of MPICH's mpiexec."

_USAGE = "[OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]..."
_SUMMARY = (
    "Start the ranks of a parallel job, on this machine or across hosts. PROGRAM is an "
    "executable (of any MPI, or of none), a script.py, or -m MODULE."
)
_EXAMPLES = [
    ("pyrun -n 4 ./solver in.dat", "Four ranks on this machine."),
    ("pyrun -H a,b -ppn 8 train.py", "Eight ranks on each of two hosts."),
    ("pyrun -n 1 ./coupler : -n 6 ./ocean", "Two programs in one world."),
    ("pyrun -n 8 --bind-to core --dry-run app", "Show where ranks would go."),
    ("pyrun --universe NAME -n 2 -m pytest", "Use daemons that are running."),
]
_RULES = (
    "Every option takes one dash or two, and _ for -. A value follows a space or an =. All that "
    "follows a program is its own, up to a lone ':'."
)
_STATUSES = [
    ("0", "Every rank succeeded."),
    ("1 to 255", "The status of the first rank to fail, or the code given to MPI_Abort."),
    ("128+N", "Signal N ended the first rank to fail, or the job."),
    ("124", "The job passed its time limit."),
    ("125", "pyrun refused the request, or failed."),
    ("126, 127", "The program cannot be executed, or was not found."),
]
_UNBREAKABLE = "\N{NON-BREAKING HYPHEN}"  # click would wrap a line inside an option's name.
_COMPLETION = 'eval "$(_PYRUN_COMPLETE=bash_source pyrun)"'


class FlagCommand(click.Command):
    """`pyrun` as a click command. Its context's `obj` is the `OptionReader` of its words."""

    def __init__(self, flags: Sequence[Flag], write: Callable[[str], None]) -> None:
        super().__init__("pyrun", add_help_option=False)
        self._flags = flags
        self._write = write

    def complete(self, variable: str, instruction: str) -> int:
        return shell_complete(self, {}, "pyrun", variable, instruction)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.obj = OptionReader(self._flags)
        try:
            ctx.obj.read(args)
        except UsageError as error:  # A line that is being completed.
            ctx.meta["error"] = error
        return []

    def invoke(self, ctx: click.Context) -> None:
        self._write((ctx.get_help() if ctx.obj.options.get("help") else VERSION) + "\n")

    def get_help(self, ctx: click.Context) -> str:
        return super().get_help(ctx).replace(_UNBREAKABLE, "-")

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_help(formatter, self._flags)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return _completions(ctx.obj, ctx.meta.get("error"), incomplete)


def _write_help(formatter: click.HelpFormatter, flags: Sequence[Flag]) -> None:
    formatter.write_usage("pyrun", _USAGE, prefix="Usage: ")
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text(_SUMMARY)
    with formatter.section("Examples"):
        formatter.write_dl(_EXAMPLES, col_max=40)
    for topic, members in _by_topic(flags):
        with formatter.section(topic):
            formatter.write_dl(list(map(_help_row, members)), col_max=26)
    with formatter.section("Exit status"):
        formatter.write_dl(_STATUSES)
    formatter.write_paragraph()
    formatter.write_text(
        f"{_RULES} An option marked + belongs to the program that follows it. One marked * can "
        "also be set by a variable, as --stall-timeout is by PYRUN_STALL_TIMEOUT."
    )
    formatter.write_paragraph()
    formatter.write_text("To complete options in bash (likewise in zsh):")
    formatter.write(f"  {_COMPLETION}\n")


def _help_row(flag: Flag) -> tuple[str, str]:
    name, *others = flag.names
    term = ", ".join([*(other for other in others if len(other) == 2), name])
    others = [other for other in others if len(other) > 2]
    marks = "+" * flag.per_app + "*" * flag.setting
    also = f" Also {', '.join(others)}." if others else ""
    meaning = (flag.help + also).replace("-", _UNBREAKABLE)
    return " ".join([term, *flag.values, marks]).rstrip(), meaning


def _by_topic(flags: Sequence[Flag]) -> Iterator[tuple[str, list[Flag]]]:
    for topic in TOPICS:
        if members := [flag for flag in flags if flag.topic == topic]:
            yield topic, members


def _completions(
    reader: OptionReader, error: UsageError | None, incomplete: str
) -> list[CompletionItem]:
    """What may come next, after the words that `reader` has read, perhaps as far as an error."""
    if isinstance(error, MissingValue):
        kind = error.flag.kind
        if isinstance(kind, tuple):
            return [CompletionItem(word) for word in kind if word.startswith(incomplete)]
        if error.flag.key == "universe" and "/" not in incomplete:
            running = local.names("head")
            return [CompletionItem(name) for name in running if name.startswith(incomplete)]
        shell_type = {"file": "file", "directory": "dir"}.get(kind)
        return [CompletionItem(incomplete, shell_type)] if shell_type else []
    if reader.sections[-1].argv or not incomplete.startswith("-"):
        return [CompletionItem(incomplete, "file")]
    return [
        CompletionItem(name, help=flag.help)
        for flag in reader.flags
        for name in flag.names
        if name.startswith(incomplete)
    ]


def reference(flags: Sequence[Flag]) -> str:
    """The text of docs/options.md."""
    lines = [
        "# Options of `pyrun`",
        "",
        "<!-- Generated: python -m pyrun.launcher.options.help > docs/options.md -->",
        "",
        *("```", f"pyrun {_USAGE}", "```"),
        "",
        _SUMMARY,
        "",
        *markdown_table(["Example", "Meaning"], [[f"`{line}`", what] for line, what in _EXAMPLES]),
        f"{_RULES} `--` ends the options. Nothing may be abbreviated, and case matters.",
        "",
        "An option that is *per program* belongs to the program that follows it; the others hold",
        "for the whole job, wherever they stand. A variable sets its option unless the command",
        "line does. It turns a switch on with `1` or `yes`, and `--switch=no` overrides it.",
        "",
    ]
    for topic, members in _by_topic(flags):
        lines += [f"## {topic}", ""]
        lines += markdown_table(["Option", "Also", "Meaning"], list(map(_reference_row, members)))
    lines += ["## Exit status", "", *markdown_table(["Status", "Meaning"], _STATUSES)]
    lines += ["## Shell completion", "", "```sh", _COMPLETION, "```", ""]
    lines += ["For other shells, use `zsh_source` or `fish_source`.", ""]
    return "\n".join(lines)


def _reference_row(flag: Flag) -> list[str]:
    others = [*flag.names[1:], *[flag.variable] * flag.setting]
    meaning = flag.help.replace("<", "\\<").replace("*", "\\*")
    return [
        f"`{' '.join([flag.names[0], *flag.values])}`",
        " ".join(f"`{name}`" for name in others),
        meaning + " *Per program.*" * flag.per_app + " *Repeats.*" * flag.repeats,
    ]


def markdown_table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [heads, ["---"] * len(heads), *rows]
    return [*("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in cells), ""]


if __name__ == "__main__":
    print(reference(FLAGS), end="")
