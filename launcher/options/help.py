"""All that `pyrun` says about itself: --help, --version, completions and the reference page.

`make docs` writes the reference.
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

USAGE = "[OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]..."
SUMMARY = (
    "Start the processes (ranks) of a parallel job, on this machine or across hosts. PROGRAM is "
    "an executable built with any MPI or with none, a script.py, or -m MODULE. Lines written for "
    "mpirun, mpiexec or torchrun work as they are."
)
EXAMPLES = [
    ("pyrun -n 4 ./solver in.dat", "Four MPI ranks on this machine."),
    ("pyrun -H node01,node02 -N 8 ./solver", "Eight on each host, over ssh."),
    ("salloc -N 2 -n 8 pyrun ./solver", "One for each of Slurm's tasks."),
    ("pyrun --nproc-per-node 4 train.py", "PyTorch, as under torchrun."),
    ("pyrun --sweep seed=1..9 ./solver {seed}", "A job for each value."),
]
# What --help shows, in words that fit on one line. --help-all shows the tables' own.
_COMMON = {
    "Ranks and hosts": [
        ("-n", "Start N ranks (default: one for each slot)."),
        ("-N", "Put N ranks on each node."),
        ("-H", "Run on these hosts: a,b:4,node[01-16]."),
        ("--hostfile", "Run on the hosts in FILE."),
        ("--bind-to", "Bind each rank to a core, numa, package, ..."),
        ("--cpus-per-rank", "Bind each rank to N CPUs of its own."),
        ("--gpus-per-rank", "Give each rank N GPUs of its own."),
        ("--dry-run", "Show where the ranks would go, and start none."),
        ("--check", "Check that each host could run the job."),
    ],
    "The program and its output": [
        ("-x", "Set a variable. Yours are passed on anyway."),
        ("--preload", "Import Python modules once on each node."),
        ("--ship", "Copy a file or folder to hosts that lack it."),
        ("-l", "Start each line with its rank."),
        ("--output-dir", "Also write each rank's output to files in DIR."),
    ],
    "Failures and debugging": [
        ("--timeout", "After TIME (90, 5m, 2h), show stacks and end."),
        ("--stall-timeout", "The same, after this long without output."),
        ("--max-restarts", "After a failure, start again, up to N times."),
        ("--backtrace", "Show the line where any native program crashes."),
        ("--gdb", "Run these ranks, or all, under gdb."),
        ("--wrap", "Run ranks under valgrind, perf or the like."),
        ("--summary", "End with each rank's CPU, memory and waiting."),
    ],
    "Many jobs": [
        ("--sweep", "Run a job for each row, or each value."),
        ("--resume", "Run only what an interrupted sweep has left."),
    ],
}
RULES = (
    "Every option takes one dash or two, and _ for -. A value follows a space or an =. The words "
    "after a program are its arguments, up to a lone ':', which begins another program of the "
    "same job."
)
STATUSES = [
    ("0", "Every rank succeeded."),
    ("1 to 255", "The status of the first rank to fail, or the code given to MPI_Abort."),
    ("128+N", "Signal N ended the first rank to fail, or the job."),
    ("124", "The job passed its time limit, or nobody attached to a waiting rank."),
    ("125", "pyrun refused the request, or failed."),
    ("126, 127", "The program cannot be executed, or was not found."),
]
_UNBREAKABLE = "\N{NON-BREAKING HYPHEN}"  # click would wrap a line inside an option's name.
COMPLETION = 'eval "$(_PYRUN_COMPLETE=bash_source pyrun)"'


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
        except UsageError:  # A line that is being completed.
            ctx.meta["error"] = ctx.obj.refusals.errors[-1]
        return []

    def invoke(self, ctx: click.Context) -> None:
        self._write((ctx.get_help() if ctx.obj.options.get("help") else VERSION) + "\n")

    def get_help(self, ctx: click.Context) -> str:
        return super().get_help(ctx).replace(_UNBREAKABLE, "-")

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("pyrun", USAGE, prefix="Usage: ")
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(SUMMARY)
        with formatter.section("Examples"):
            formatter.write_dl(EXAMPLES, col_max=40)
        if any(name.endswith("all") for name, flag in ctx.obj.typed.items() if flag.key == "help"):
            _write_all_options(formatter, self._flags)
        else:
            _write_common_options(formatter, self._flags)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return _completions(ctx.obj, ctx.meta.get("error"), incomplete)


def _write_common_options(formatter: click.HelpFormatter, flags: Sequence[Flag]) -> None:
    values = {name: flag.values for flag in flags for name in flag.names}
    for heading, rows in _COMMON.items():
        terms = [(" ".join([name, *values[name]]).ljust(27), meaning) for name, meaning in rows]
        with formatter.section(heading):
            formatter.write_dl(terms)
    formatter.write_paragraph()
    formatter.write_text("Every option is in 'pyrun --help-all' and 'man pyrun'.")
    formatter.write_text("To look into a job that is running, see 'pyorted --help'.")


def _write_all_options(formatter: click.HelpFormatter, flags: Sequence[Flag]) -> None:
    for topic, members in by_topic(flags):
        with formatter.section(topic):
            formatter.write_dl(list(map(_help_row, members)), col_max=26)
    with formatter.section("Exit status"):
        formatter.write_dl(STATUSES)
    formatter.write_paragraph()
    formatter.write_text(
        f"{RULES} An option marked + belongs to the program that follows it. One marked * can "
        "also be set by a variable, as --stall-timeout is by PYRUN_STALL_TIMEOUT."
    )
    formatter.write_paragraph()
    formatter.write_text("To complete options in bash (likewise in zsh):")
    formatter.write(f"  {COMPLETION}\n")


def _help_row(flag: Flag) -> tuple[str, str]:
    name, *others = flag.names
    term = ", ".join([*(other for other in others if len(other) == 2), name])
    others = [other for other in others if len(other) > 2]
    marks = "+" * flag.per_app + "*" * flag.setting
    also = f" Also {', '.join(others)}." if others else ""
    meaning = (flag.help + also).replace("-", _UNBREAKABLE)
    return " ".join([term, *flag.values, marks]).rstrip(), meaning


def by_topic(flags: Sequence[Flag]) -> Iterator[tuple[str, list[Flag]]]:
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
        "<!-- Generated by `make docs`. -->",
        "",
        *("```", f"pyrun {USAGE}", "```"),
        "",
        SUMMARY,
        "",
        *markdown_table(["Example", "Meaning"], [[f"`{line}`", what] for line, what in EXAMPLES]),
        f"{RULES} `--` ends the options. Case matters. Only torchrun's may be abbreviated.",
        "",
        "An option that is *per program* belongs to the program that follows it; the others hold",
        "for the whole job, wherever they stand. A variable sets its option unless the command",
        "line does. It turns a switch on with `1` or `yes`, and `--switch=no` overrides it.",
        "",
    ]
    for topic, members in by_topic(flags):
        lines += [f"## {topic}", ""]
        lines += markdown_table(["Option", "Also", "Meaning"], list(map(_reference_row, members)))
    lines += ["## Exit status", "", *markdown_table(["Status", "Meaning"], STATUSES)]
    lines += ["## Shell completion", "", "```sh", COMPLETION, "```", ""]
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
