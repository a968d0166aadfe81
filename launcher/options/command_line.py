"""The `pyrun` command: a command line and an environment in, an `Invocation` out.

Every start pays for this module, so what only help, completion or a refusal needs is imported then.
That includes click, which takes longer to import than a resident universe takes to run a job.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence

from pyrun.client.request import absolute, build_app, build_job
from pyrun.client.settings import comma_list, read_settings, read_warning
from pyrun.launcher.invocation import DisplayOptions, Invocation
from pyrun.launcher.options.all_flags import FLAGS, STYLES
from pyrun.launcher.options.copies import read_copies
from pyrun.launcher.options.daemon_flags import DAEMON_FLAGS
from pyrun.launcher.options.debugging_flags import with_debuggers
from pyrun.launcher.options.descriptors import descriptor_words
from pyrun.launcher.options.environment_flags import (
    app_variables,
    inherited_names,
    job_variables,
)
from pyrun.launcher.options.openmpi import Parameters, read_parameters
from pyrun.launcher.options.placement_flags import placement_options, read_showing
from pyrun.launcher.options.reader import OptionReader, Options
from pyrun.launcher.options.styles import OURS, choose_style
from pyrun.launcher.options.sweep_flags import SWEEP_FLAGS
from pyrun.launcher.options.torch_programs import LAUNCH, is_script, unwrapped, with_local_rank
from pyrun.launcher.options.torchrun import LONG_NAMES, TORCHRUN
from pyrun.mappers.request import read_placement
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import STDIN_ALL, STDIN_NONE, App, JobSpec, initial_environment
from pyrun.protocol.placement import Placement
from pyrun.protocol.settings import UniverseSettings

COMPLETE_VARIABLE = "_PYRUN_COMPLETE"


def _print(text: str) -> None:
    print(text, end="")


def parse(
    argv: Sequence[str],
    environ: Mapping[str, str] | None = None,
    write: Callable[[str], None] = _print,
    command: str | None = None,
) -> Invocation:
    """What the words after `pyrun` ask for.

    `environ`, and the `command` that pyrun was called by, are by default this process's.

    Raises UsageError, or SystemExit after completions, or after giving `write` the help or version.
    """
    if environ is None:
        environ = initial_environment()
    if instruction := environ.get(COMPLETE_VARIABLE):
        from pyrun.launcher.options.help import FlagCommand

        raise SystemExit(FlagCommand(FLAGS, write).complete(COMPLETE_VARIABLE, instruction))
    name = TORCHRUN.command if command == LAUNCH else os.path.basename(command or sys.argv[0])

    def style_of(reader: OptionReader) -> str:
        return choose_style(STYLES, reader, environ, name)

    reader = OptionReader(FLAGS, lambda reader: style_of(reader) == TORCHRUN.name, LONG_NAMES)
    reader.read(argv)
    if command != LAUNCH and (module_line := unwrapped(argv, reader)):
        words, module = module_line
        return parse(words, environ, write, LAUNCH if module == LAUNCH else TORCHRUN.command)
    if reader.options.get("help") or reader.options.get("version"):
        from pyrun.launcher.options.help import FlagCommand

        FlagCommand(FLAGS, write).main(argv, "pyrun", max_content_width=100)

    try:
        _read_programs(reader)
    except UsageError as error:
        reader.refusals.add(error)
        raise reader.refusals.as_one() from None
    reader.style = style_of(reader)
    for word in reader.cut_short if reader.style != TORCHRUN.name else ():
        from pyrun.launcher.options.foreign_flags import unknown_flag

        reader.refusals.add(unknown_flag(word, FLAGS))
    with reader.refusals:
        _read_output_words(reader)
    if "SLURM_JOB_ID" in environ and not reader.typed.keys().isdisjoint(("-c", "-N", "-x")):
        from pyrun.launcher.options.srun_letters import check_letters

        check_letters(reader, environ)
    typed = dict(reader.spelled)
    reader.read_variables(environ)
    parameters = read_parameters(reader, environ)
    for style in STYLES:
        if style.translate:
            with reader.refusals:
                style.translate(reader, environ)
    with reader.refusals:
        reader.options["meeting"] = read_copies(reader, environ)
    for style in STYLES:
        if style.apply and style.name == reader.style:
            with reader.refusals:
                style.apply(reader, environ)
    if command == LAUNCH and not reader.options.get("use_env"):
        reader.options["local_rank_argument"] = True
    with reader.refusals:
        invocation = _invocation(reader, typed, environ, parameters)
        for style in STYLES:
            if style.finish:
                invocation = style.finish(invocation, reader, environ)
        if "np_template" in reader.options or any(flag.key in typed for flag in SWEEP_FLAGS):
            from pyrun.launcher.options.sweeps import with_sweep

            invocation = with_sweep(invocation, reader, typed, environ)
    reader.refusals.errors = list(map(parameters.explained, reader.refusals.errors))
    reader.refusals.check()
    return invocation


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


def _invocation(
    reader: OptionReader,
    typed: Mapping[str, str],
    environ: Mapping[str, str],
    parameters: Parameters,
) -> Invocation:
    options = reader.options
    universe, meeting = options.get("universe") or None, options.get("meeting")
    if universe:
        with reader.refusals:
            _refuse_daemon_flags(typed, reader.spelled["universe"])
    if reader.style != OURS:
        options.setdefault("defaults", reader.style)
    if reader.style == TORCHRUN.name:
        reader.default("--python", "PYTHON_EXEC", environ.get("PYTHON_EXEC", ""))
    steering = parameters.steering
    # Each part that is refused has a stand-in, so that the others are still looked at.
    settings, display, placement = UniverseSettings(), DisplayOptions(), Placement()
    with reader.refusals:
        settings = read_settings(options, steering)
    with reader.refusals:
        display = _display(options, typed)
    with reader.refusals:
        placing = placement_options(options, [section.options for section in reader.sections])
        drawn = display.display_map or (display.dry_run and not display.json)
        has_nodes = bool(universe or meeting)
        placement = read_placement(*placing, steering, in_universe=has_nodes, drawn=drawn)
    spec = build_job(
        _apps(reader, environ, steering, _python(options, environ) or settings.remote_python),
        placement,
        environ,
        terminal=_terminal(1),
        error_terminal=_terminal(2),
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
        pmi_port=options.get("pmi_port", False),
        name_server=options.get("name_server", "").removeprefix("file:"),
        preload=comma_list(options.get("preload", ())),
        ship=options.get("ship", ()),
        fetch=options.get("fetch", ()),
        fetch_limit=options.get("fetch_limit"),
        in_files=parameters.in_files,
        name=options.get("name", ""),
        want_map=display.dry_run
        or display.display_map
        or display.report_bindings
        or display.display_allocation,
        want_ranks=display.report is not None or display.summary,
        want_usage=display.report is not None or display.summary,
        want_profile=display.profile_to is not None,
        want_steps=display.verbose,
        dry_run=display.dry_run,
    )
    spec = spec.replace(own_files=descriptor_words(spec.apps))
    if options.get("wrap") or options.get("backtrace"):
        from pyrun.client.wraps import describe_wrap, with_wraps

        spec = with_wraps(spec, options.get("wrap", ()), options.get("backtrace", False))
        for wrap in spec.apps[0].wraps if display.dry_run or display.verbose else ():
            reader.note(describe_wrap(wrap))
    spec = with_debuggers(spec, reader)
    if display.verbose:
        reader.note(f"The line is read in the style of {reader.style}; --defaults chooses another.")
    check = options.get("check", False)
    if meeting and (display.verbose or display.dry_run or check):
        from pyrun.launcher.options.meeting import describe

        reader.note(describe(meeting))
    if meeting and (display.dry_run or check):  # Neither waits for the other copies.
        spec, meeting = spec.replace(placement=placement.replace(nnodes=1, min_nodes=None)), None
    return Invocation(
        *(spec, settings, universe, display, check, reader.style, reader.notes),
        meeting=meeting,
        secret_file=options.get("secret_file"),
        standby=options.get("standby", 0.0),
    )


def _python(options: Options, environ: Mapping[str, str]) -> list[str] | None:
    """The words of --python. A path is from the caller's directory, whatever --wdir says."""
    if not (text := options.get("python", "").strip()):
        return None
    import shlex

    try:
        program, *args = [text] if os.path.isfile(text) else shlex.split(text)
    except ValueError:
        raise UsageError(
            f"--python cannot be {text!r}.", "Give a command's words, with quoting as in a shell."
        ) from None
    return [absolute(program, environ) if "/" in program else program, *args]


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
        torch = reader.style == TORCHRUN.name and "no_python" not in own
        app = build_app(
            section.argv,
            environ,
            cwd=directory,
            env={**moved, **shared, **app_variables(own, environ)},
            inherit=inherited_names(reader.options, own),
            module="module" in own,
            as_is="no_python" in own,
            script=torch and is_script(section.argv[0], directory or "."),
            python=python,
        )
        numbered = "local_rank_argument" in reader.options
        apps.append(with_local_rank(app, len(section.argv) - 1) if numbered else app)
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
        summary=options.get("summary", False),
        profile_to=options.get("profile_to"),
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


def _terminal(descriptor: int) -> tuple[int, int] | None:
    try:
        columns, rows = os.get_terminal_size(descriptor)
    except OSError:
        return None
    return rows, columns
