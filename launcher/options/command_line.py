"""The `pyrun` command: a command line and an environment in, an `Invocation` out.

Every start pays for this module, so what only help, completion or a refusal needs is imported then.
That includes click, which takes longer to import than a resident universe takes to run a job.
"""

import os
from collections.abc import Callable, Mapping, Sequence

from pyrun.client.request import absolute, build_app, build_job
from pyrun.client.settings import comma_list, read_settings, read_warning
from pyrun.launcher.invocation import DisplayOptions, Invocation
from pyrun.launcher.options.all_flags import FLAGS
from pyrun.launcher.options.daemon_flags import DAEMON_FLAGS
from pyrun.launcher.options.environment_flags import (
    app_variables,
    inherited_names,
    job_variables,
    mca_variables,
)
from pyrun.launcher.options.placement_flags import placement_options, read_showing
from pyrun.launcher.options.reader import OptionReader, Options
from pyrun.launcher.options.torchrun import apply_torchrun
from pyrun.mappers.request import read_placement
from pyrun.mappers.slurm_step import is_task
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import STDIN_ALL, STDIN_NONE, App, JobSpec, initial_environment

COMPLETE_VARIABLE = "_PYRUN_COMPLETE"

# Open MPI's variables, which --mca sets too, and the flag that each gives a value to.
_MCA_FLAGS = {
    "OMPI_MCA_orte_abort_on_non_zero_status": "--kill-on-bad-exit",
    "OMPI_MCA_orte_tag_output": "--tag-output",
    "OMPI_MCA_orte_timestamp_output": "--timestamp-output",
    "OMPI_MCA_orte_output_filename": "--output-dir",
    "OMPI_MCA_orte_rankfile": "--rankfile",
    "OMPI_MCA_rmaps_rank_file_path": "--rankfile",
    "OMPI_MCA_rmaps_base_ranking_policy": "--rank-by",
    "PRTE_MCA_rmaps_default_ranking_policy": "--rank-by",
    "OMPI_MCA_rmaps_base_no_oversubscribe": "--nooversubscribe",
    "OMPI_MCA_rmaps_base_display_map": "--display-map",
    "OMPI_MCA_hwloc_base_cpu_list": "--cpu-list",
    "OMPI_MCA_hwloc_base_use_hwthreads_as_cpus": "--use-hwthread-cpus",
    "OMPI_MCA_hwloc_base_report_bindings": "--report-bindings",
}


def _print(text: str) -> None:
    print(text, end="")


def parse(
    argv: Sequence[str],
    environ: Mapping[str, str] | None = None,
    write: Callable[[str], None] = _print,
) -> Invocation:
    """What the words after `pyrun` ask for. `environ` is by default what this process was given.

    Raises UsageError, or SystemExit after completions, or after giving `write` the help or version.
    """
    if environ is None:
        environ = initial_environment()
    if instruction := environ.get(COMPLETE_VARIABLE):
        from pyrun.launcher.options.help import FlagCommand

        raise SystemExit(FlagCommand(FLAGS, write).complete(COMPLETE_VARIABLE, instruction))
    reader = OptionReader(FLAGS)
    reader.read(argv)
    if reader.options.get("help") or reader.options.get("version"):
        from pyrun.launcher.options.help import FlagCommand

        FlagCommand(FLAGS, write).main(argv, "pyrun", max_content_width=100)

    _read_programs(reader)
    _read_output_words(reader)
    typed = dict(reader.spelled)
    reader.read_variables(environ)
    _read_other_launchers_variables(reader, environ)
    if is_task(environ):
        from pyrun.launcher.options.slurm_tasks import settle_copies

        settle_copies(reader, environ)
    return _invocation(reader, typed, environ)


def _read_programs(reader: OptionReader) -> None:
    """See that every section has its program, from the command line or an application file."""
    sections = reader.sections
    if path := reader.options.get("app"):
        from pyrun.launcher.options.appfile import read_app_file

        if len(sections) > 1 or sections[0].argv:
            raise UsageError(
                f"{reader.spelled['app']} names the programs, but so does the command line.",
                f"Put all the programs in {path}, or none.",
            )
        read_app_file(path, reader)
    elif len(sections) == 1 and not sections[0].argv:
        raise UsageError("There is no program to run.", "Try: pyrun -n 2 PROGRAM, or see --help.")
    elif not all(section.argv for section in sections):
        raise UsageError(
            "A ':' separates programs, but one side of it has none.",
            "Write it as in: pyrun -n 1 ./first : -n 2 ./second",
        )


def _read_output_words(reader: OptionReader) -> None:
    """Turn Open MPI 5's --output tag,dir=logs into the flags that it stands for."""
    flags = {"tag": "--tag-output", "rank": "--label", "timestamp": "--timestamp-output"}
    for item in comma_list(reader.options.get("output", ())):
        word, _, directory = item.partition("=")
        if word.lower() in ("dir", "directory") and directory:
            reader.read_flag("--output-dir", directory)
        elif item.lower() in flags:
            reader.read_flag(flags[item.lower()])
        else:
            raise UsageError(
                f"--output cannot be {item!r}.",
                "Give tag, rank, timestamp or dir=DIR. For all output in one file, use > FILE.",
            )


def _read_other_launchers_variables(reader: OptionReader, environ: Mapping[str, str]) -> None:
    apply_torchrun(reader, environ)
    if environ.get("MPIEXEC_TIMEOUT") not in (None, "-1"):
        reader.default("--timeout", "MPIEXEC_TIMEOUT", environ["MPIEXEC_TIMEOUT"])
    # What a rank inherits, such as a rank file, was meant for the job around it.
    inherited = {} if "OMPI_COMM_WORLD_RANK" in environ else environ
    given = {**inherited, **mca_variables(reader.options)}
    for variable, name in _MCA_FLAGS.items():
        overruled = name == "--nooversubscribe" and "oversubscribe" in reader.spelled
        if variable in given and not overruled:
            reader.default(name, variable, given[variable])


def _invocation(
    reader: OptionReader, typed: Mapping[str, str], environ: Mapping[str, str]
) -> Invocation:
    options = reader.options
    universe = options.get("universe") or None
    if universe:
        _refuse_daemon_flags(typed, reader.spelled["universe"])
    steering = {**environ, **mca_variables(options)}
    settings = read_settings(options, steering)
    display = _display(options, typed)
    placing = placement_options(options, [section.options for section in reader.sections])
    drawn = display.display_map or (display.dry_run and not display.json)
    spec = build_job(
        _apps(reader, environ, steering, settings.remote_python),
        read_placement(*placing, steering, in_universe=bool(universe), drawn=drawn),
        environ,
        terminal=_terminal(),
        stdin=_stdin(options.get("stdin", "0"), reader.spelled.get("stdin", "")),
        timeout=options.get("timeout") or None,
        stall_timeout=options.get("stall_timeout") or None,
        grace=options.get("grace", JobSpec.grace),
        warning=read_warning("--warn-signal", options.get("warn_signal"), options.get("timeout")),
        output_pty={"on": True, "off": False}.get(options.get("output_pty", "auto")),
        keep_going=options.get("keep_going", not options.get("kill_on_bad_exit", True)),
        max_restarts=options.get("max_restarts", 0),
        no_env=comma_list(options.get("no_env", ())),
        master_addr=options.get("master_addr") or None,
        master_port=options.get("master_port"),
        pmix_library=options.get("pmix_library") or None,
        name_server=options.get("name_server", "").removeprefix("file:"),
        preload=comma_list(options.get("preload", ())),
        ship=options.get("ship", ()),
        name=options.get("name", ""),
        want_map=display.dry_run
        or display.display_map
        or display.report_bindings
        or display.display_allocation,
        want_ranks=display.report is not None,
        want_steps=display.verbose,
        dry_run=display.dry_run,
    )
    return Invocation(spec, settings, universe, display, options.get("check", False))


def _refuse_daemon_flags(typed: Mapping[str, str], joined_by: str) -> None:
    # Variables are not refused: they describe the site, and hold for whatever is started there.
    if names := [typed[flag.key] for flag in DAEMON_FLAGS if flag.key in typed]:
        raise UsageError(
            f"{', '.join(names)} would say how to start daemons, but {joined_by} joins ones "
            "that are running.",
            f"Give {'it' if len(names) == 1 else 'them'} to 'pyorted start' instead.",
        )


def _apps(
    reader: OptionReader,
    environ: Mapping[str, str],
    steering: Mapping[str, str],
    python: list[str] | None,
) -> list[App]:
    shared = job_variables(reader.options, reader.sections[0].options, steering)
    apps = []
    for section in reader.sections:
        own = section.options
        if "module" in own and "no_python" in own:
            raise UsageError("-m and --no-python contradict each other.", "Give only one of them.")
        directory = absolute(own["wdir"], environ) if "wdir" in own else None
        moved = {"PWD": directory} if directory and "PWD" in environ else {}
        apps.append(
            build_app(
                section.argv,
                environ,
                cwd=directory,
                env={**moved, **shared, **app_variables(own, environ)},
                inherit=inherited_names(reader.options, own),
                module="module" in own,
                as_is="no_python" in own,
                python=python,
            )
        )
    return apps


def _display(options: Options, typed: Mapping[str, str]) -> DisplayOptions:
    styles = [key for key in ("tag_output", "label") if options.get(key)]
    styles = [key for key in styles if key in typed] or styles
    if len(styles) > 1:
        raise UsageError("--tag-output and --label are two styles of prefix.", "Choose one.")
    return DisplayOptions(
        prefix=("label" if styles == ["label"] else "tag") if styles else None,
        timestamp=options.get("timestamp_output", False),
        output_dir=options.get("output_dir"),
        collate=options.get("collate", False),
        output_ranks=_rank_ranges(options["output_ranks"]) if "output_ranks" in options else None,
        report=options.get("report"),
        verbose=options.get("verbose", False),
        **read_showing(options),
    )


def _rank_ranges(text: str) -> list[range]:
    spans = []
    for item in text.split(","):
        low, dash, high = item.partition("-")
        try:
            span = range(int(low), int(high if dash else low) + 1)
        except ValueError:
            span = range(0)
        if not span:
            raise UsageError(
                f"--output-ranks cannot be {text!r}.", "Give ranks and ranges, such as 0,4-7."
            )
        spans.append(span)
    return spans


def _stdin(text: str, name: str) -> int:
    if text.isascii() and text.isdigit() and len(text) < 10:
        return int(text)
    if text.lower() not in ("all", "none"):
        raise UsageError(f"{name} cannot be {text!r}.", "Give a rank's number, all or none.")
    return STDIN_ALL if text.lower() == "all" else STDIN_NONE


def _terminal() -> tuple[int, int] | None:
    try:
        columns, rows = os.get_terminal_size(1)
    except OSError:
        return None
    return rows, columns
