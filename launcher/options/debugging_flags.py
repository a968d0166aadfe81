"""The options that debug and profile ranks."""

from pyrun.launcher.options.flags import DEBUGGING, Flag
from pyrun.launcher.options.reader import OptionReader
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import MOST_GDBS, PRELOAD_NONE, JobSpec

# fmt: off
DEBUGGING_FLAGS = [
    Flag("--backtrace", topic=DEBUGGING, setting=True,
         help="Watch the ranks, so that a crash of any native program shows its stack and line."),
    Flag("--wrap", "[RANKS:]COMMAND", topic=DEBUGGING, repeats=True,
         help="Run these ranks (default: all) under COMMAND, in which {rank}, {host} and "
              "{attempt} are filled in: '0,4-7:perf record -o perf.{rank}'."),
    Flag("--summary", topic=DEBUGGING, setting=True,
         help="End with each rank's CPU time, peak memory and waiting, and name those that stand "
              "out."),
    Flag("--profile-to", "FILE", topic=DEBUGGING, kind="file",
         help="Sample all Python ranks with py-spy into one speedscope file, and print the hottest "
              "lines."),
    Flag("--gdb", "[RANKS]", topic=DEBUGGING,
         help="Start these ranks, such as 0,4-7, or all, under gdb. One gets gdb's own prompt. "
              "For several, a command goes to each, and equal answers are shown once."),
    Flag("--post-mortem", topic=DEBUGGING, setting=True,
         help="Open pdb at a Python rank's uncaught exception, before the job is ended."),
    Flag("--attach-timeout", "TIME", topic=DEBUGGING, kind="seconds", setting=True,
         help="With no terminal, how long a rank at a breakpoint waits for 'pyorted attach' "
              "before the job fails (default: 5m; 0 is no limit)."),
]
# fmt: on


def with_debuggers(spec: JobSpec, reader: OptionReader) -> JobSpec:
    options = reader.options
    if "attach_timeout" in options:
        spec = spec.replace(attach_timeout=options["attach_timeout"])
    if "post_mortem" in options:  # inside/rank_hook.py reads it.
        variable = {"PYRUN_POST_MORTEM": str(int(options["post_mortem"]))}
        spec = spec.replace(apps=[app.replace(env=app.env | variable) for app in spec.apps])
    if "gdb" not in options:
        return spec
    if spec.asks_to_preload:
        raise UsageError(
            "--gdb takes each rank from the start of its program, which --preload would skip.",
            "Leave out --preload, or join a rank later with `pyorted attach`.",
        )
    return spec.replace(gdb=_ranks(options["gdb"]), preload=[PRELOAD_NONE])


def _ranks(given: str | bool) -> list[int]:
    from pyrun.protocol.hostlist import expand_numbers

    if isinstance(given, bool) or given == "all":
        return []
    if not given:
        raise UsageError("--gdb has an empty list of ranks.", "Give ranks such as 0,4-7, or all.")
    return sorted(set(expand_numbers(given, MOST_GDBS)))
