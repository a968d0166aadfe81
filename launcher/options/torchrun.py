"""The style of PyTorch's torchrun: its flags, its PET_ variables and its defaults."""

import os
from collections.abc import Mapping
from typing import Any

from pyrun.client.request import absolute
from pyrun.client.settings import comma_list
from pyrun.launcher.invocation import Invocation, LogOptions
from pyrun.launcher.options.flags import COMPATIBILITY, Flag
from pyrun.launcher.options.reader import OptionReader, convert
from pyrun.launcher.options.styles import Style
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import App, Torchrun, portable

_NAME = "torchrun"

# fmt: off
_FLAGS = [
    Flag("--log-dir", "DIR", topic=COMPATIBILITY, kind="directory",
         help="Keep torchrun's logs in DIR/RUN_ID_*/attempt_N/LOCAL_RANK/ (default: in TMPDIR)."),
    Flag("--redirects -r", "STREAMS", topic=COMPATIBILITY,
         help="Send streams to those logs instead of the screen: 1 is stdout, 2 stderr and 3 "
              "both. For each local rank: 0:1,1:3."),
    Flag("--tee -t", "STREAMS", topic=COMPATIBILITY,
         help="As --redirects, but show them too, after a prefix such as [default0]:"),
    Flag("--local-ranks-filter", "RANKS", topic=COMPATIBILITY,
         help="Show only the output of these ranks of each node, such as 0,1."),
    Flag("--duplicate-stdout-filters", "TEXTS", topic=COMPATIBILITY,
         help="Copy the lines that --tee shows, and that hold one of these texts, to "
              "filtered_stdout.log. A comma separates texts, and two stand for a comma."),
    Flag("--duplicate-stderr-filters", "TEXTS", topic=COMPATIBILITY, help="The same for stderr."),
    Flag("--logs-specs", "NAME", topic=COMPATIBILITY,
         help="No effect: the logs are always laid out as by torchrun's default."),
    Flag("--role", "NAME", topic=COMPATIBILITY, help="ROLE_NAME, which --tee's prefix holds too."),
    Flag("--event-log-handler", "NAME", topic=COMPATIBILITY, help="console is --verbose."),
    Flag("--shutdown-timeout", "TIME", topic=COMPATIBILITY, kind="seconds", help="--grace."),
    Flag("--signals-to-handle", "SIGNALS", topic=COMPATIBILITY,
         help="These signals end the job, as SIGTERM does: SIGTERM,SIGUSR1. Others are only "
              "passed on."),
    Flag("--local-addr", "ADDRESS", topic=COMPATIBILITY,
         help="Where other nodes reach this one: MASTER_ADDR, if it has rank 0."),
    Flag("--numa-binding", "MODE", topic=COMPATIBILITY,
         kind=("node", "socket", "exclusive", "core-complex"),
         help="Bind each rank near the GPU of its local rank: to that NUMA node, to its socket, "
              "to an exclusive share of the NUMA node, or to a core-complex in it."),
    Flag("--virtual-local-rank", topic=COMPATIBILITY,
         help="Show each rank only the GPU of its local rank, and give it LOCAL_RANK=0."),
    Flag("--run-path", topic=COMPATIBILITY,
         help="PROGRAM is a Python script, whatever -m and --no-python say."),
]
# fmt: on

# argparse takes the start of any of these for it, and lines such as --nnode=1 are common.
LONG_NAMES = (
    *("--nnodes", "--nproc-per-node", "--standalone", "--node-rank", "--max-restarts"),
    *("--master-addr", "--master-port", "--monitor-interval", "--start-method", "--module"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--no-python"),
    *(flag.names[0] for flag in _FLAGS),
)
# Those whose variables size a job. A platform may set them around a line in another style.
_JOB_VARIABLES = (
    *("nnodes", "nproc_per_node", "standalone", "max_restarts", "master_addr", "master_port"),
    *("node_rank", "rdzv_endpoint"),
)
_OTHER_VARIABLES = (
    *("rdzv_id", "rdzv_backend", "rdzv_conf", "module", "no_python"),
    *(flag.key for flag in _FLAGS if flag.key not in ("logs_specs", "numa_binding")),
)
# Other launchers give these letters other meanings.
_LETTERS = {
    "t": "For a time limit use --timeout; to keep output in files too, use --output-dir. "
    "For torchrun's -t, write --tee.",
    "r": "Use --output-dir DIR for a file for each rank and stream, and --output-ranks to choose "
    "what is shown. For torchrun's -r, write --redirects.",
}
_AGENTS_SERVICES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "To end a job that hangs, use --stall-timeout.",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "'pyorted ps' shows the state of a job.",
}
_GRACE = 30.0
_LOCAL_RANK = "${local_rank}"


def _translate(reader: OptionReader, environ: Mapping[str, str]) -> None:
    for name in reader.typed:
        if reader.style != _NAME and (remedy := _LETTERS.get(name.lstrip("-"))):
            message = f"{name} is another launcher's option, which pyrun lacks."
            reader.refusals.add(UsageError(message, remedy))
    # A line with -n was not written for torchrun, though it may run where torchrun's variables are.
    # In a rank of ours, they describe the job around it.
    if "np" not in reader.spelled and "PYRUN_RANK" not in environ:
        _read_variables(reader, environ, _JOB_VARIABLES)
    if reader.style == _NAME:
        _read_variables(reader, environ, _OTHER_VARIABLES)
        variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        if "grace" not in reader.spelled:
            reader.default("--shutdown-timeout", variable, environ.get(variable, ""))
    if reader.spelled.get("per_node", "").lower().replace("_", "-").endswith("nproc-per-node"):
        reader.default("--master-port", "--master-port", "0")  # Not one that the shell exports.
    if not reader.spelled.keys().isdisjoint(flag.key for flag in _FLAGS):
        _read_synonyms(reader)
        for read in _redirects, _tee, _local_ranks, _ending_signals:
            with reader.refusals:
                read(reader)


def _read_variables(
    reader: OptionReader, environ: Mapping[str, str], keys: tuple[str, ...]
) -> None:
    for key in keys:
        variable, flag = f"PET_{key.upper()}", reader.find(f"--{key}")
        if flag and (text := environ.get(variable)):
            with reader.refusals:
                if flag.values or convert(flag, variable, text):
                    reader.default(f"--{key}", variable, text)


def _read_synonyms(reader: OptionReader) -> None:
    """Obey the flags that one of ours stands for."""
    options, spelled = reader.options, reader.spelled
    if "shutdown_timeout" in options:
        options["grace"] = options["shutdown_timeout"]
    if options.get("run_path"):
        spelled.setdefault("python", spelled["run_path"])  # So PYTHON_EXEC does not count either.
        for section in reader.sections:
            section.options.pop("module", None)
            section.options.pop("no_python", None)
    if options.get("logs_specs", "default") != "default":
        reader.note(
            f"{spelled['logs_specs']} names a plug-in of torchrun, which pyrun cannot load. "
            "The logs are laid out as by torchrun's default."
        )
    handler = options.get("event_log_handler") or "null"
    if handler == "console":
        options["verbose"] = True
    elif handler not in ("null", "dynamic_rendezvous"):
        reader.note(
            f"{spelled['event_log_handler']} names a plug-in of torchrun, which pyrun cannot "
            "load. For what became of each rank, give --report FILE."
        )


def _apply(reader: OptionReader, environ: Mapping[str, str]) -> None:
    """One node and one rank on each, where mpirun's default is every slot."""
    reader.default("--master-port", "--master-port", "0")
    counted = any("np" in section.options for section in reader.sections)
    if not counted and reader.spelled.keys().isdisjoint(("map_by", "rankfile")):
        reader.default("--nproc-per-node", "--nproc-per-node", "1")
        if reader.spelled.keys().isdisjoint(("hosts", "hostfile")):
            several = environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
            if several and reader.options.keys().isdisjoint(("nnodes", "sweep", "universe")):
                reader.note(
                    "As under torchrun, this line uses one of the allocation's nodes. For all of "
                    f"them, add --nnodes {environ['SLURM_JOB_NUM_NODES']}."
                )
            reader.options.setdefault("nnodes", "1")
    if "SLURM_JOB_ID" not in environ:  # There, Slurm says how long ranks have.
        reader.options.setdefault("grace", _GRACE)
    for variable, remedy in _AGENTS_SERVICES.items():
        if environ.get(variable, "0") != "0":
            reader.note(f"{variable} has no effect: it starts a service of torchrun's. {remedy}")


def _finish(invocation: Invocation, reader: OptionReader, environ: Mapping[str, str]) -> Invocation:
    options, spec = reader.options, invocation.spec
    if reader.style != _NAME and options.keys().isdisjoint(["rdzv_id", *(f.key for f in _FLAGS)]):
        return invocation
    if address := options.get("local_addr"):  # A copy's has gone into its meeting.
        if (spec.placement.nnodes or 1) == 1:
            spec = spec.replace(master_addr=spec.master_addr or address)
        else:
            reader.note(
                f"{reader.spelled['local_addr']} has no effect, since pyrun starts the other nodes "
                "itself. To say where they reach rank 0, give --master-addr."
            )
    policy = spec.placement.policy
    if "numa_binding" in options and (policy.bind_to or policy.cpus_per_rank or policy.cpu_list):
        raise UsageError(
            f"{reader.spelled['numa_binding']} binds the ranks, but so does another option.",
            "Give only one of them.",
        )
    torchrun = Torchrun(
        run_id=portable(_run_id(options)),
        role=portable(options.get("role", Torchrun.role)),
        signals=portable(options.get("signals_to_handle", Torchrun.signals)),
        virtual_local_rank=bool(options.get("virtual_local_rank")),
        numa_binding=options.get("numa_binding", ""),
        one_thread=reader.style == _NAME,
    )
    if reader.style == _NAME:
        spec = spec.replace(apps=[_with_local_rank(app, reader) for app in spec.apps])
    logs = _logs(reader, environ)
    if logs and (logs.tee or logs.redirects) and spec.output_pty is None:
        spec = spec.replace(output_pty=False)  # Or programs would write colours to the logs.
    return invocation.replace(
        spec=spec.replace(torchrun=torchrun),
        display=invocation.display.replace(logs=logs),
        ending_signals=_ending_signals(reader),
    )


def _with_local_rank(app: App, reader: OptionReader) -> App:
    """torchrun fills in ${local_rank} among the arguments."""
    found = [at for at, word in enumerate(app.argv) if at and _LOCAL_RANK in word]
    if not found:
        return app
    argv = list(app.argv)
    argv[found[0]], _, rest = argv[found[0]].partition(_LOCAL_RANK)
    if rest or len(found) > 1 or app.local_rank_at:
        reader.note(
            f"{_LOCAL_RANK} is left as it is: pyrun fills it in only once, at the end of an "
            "argument. The program can read the variable LOCAL_RANK."
        )
        return app
    return app.replace(argv=argv, local_rank_at=found[0] - len(argv))


def _run_id(options: Mapping[str, Any]) -> str:
    """As torchrun has it. Nothing stands for a random one."""
    if options.get("standalone"):
        return ""
    meets = options.get("rdzv_endpoint") or options.get("rdzv_backend", "static") != "static"
    alone = str(options.get("nnodes", 1)) in ("1", "1:1") and not options.get("master_port")
    return str(options.get("rdzv_id", "" if alone and not meets else "none"))


def _logs(reader: OptionReader, environ: Mapping[str, str]) -> LogOptions | None:
    options, folder = reader.options, reader.options.get("log_dir")
    if folder == os.devnull:  # torchrun then shows all output as it is.
        return None
    logs = LogOptions(
        absolute(folder, environ) if folder else "",
        _redirects(reader),
        _tee(reader),
        _local_ranks(reader),
        {
            stream: _texts(text)
            for stream, name in enumerate(("stdout", "stderr"), 1)
            if (text := options.get(f"duplicate_{name}_filters"))
        },
    )
    template = environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or LogOptions.prefix
    return None if logs == LogOptions() else logs.replace(prefix=template)


def _redirects(reader: OptionReader) -> dict[int | None, int]:
    return _streams(reader, "redirects")


def _tee(reader: OptionReader) -> dict[int | None, int]:
    return _streams(reader, "tee")


def _streams(reader: OptionReader, key: str) -> dict[int | None, int]:
    text = reader.options.get(key, "0")
    streams: dict[int | None, int] = {}
    for item in text.split(","):
        rank, colon, mask = item.rpartition(":")
        if mask not in ("0", "1", "2", "3") or not (_is_number(rank) if colon else item == text):
            if reader.style != _NAME and reader.spelled[key].lstrip("-") in _LETTERS:
                return {}  # The letter itself is refused.
            raise UsageError(
                f"{reader.spelled[key]} cannot be {text!r}.",
                "Give 1 for stdout, 2 for stderr, 3 for both or 0 for neither; or one of these "
                "for each local rank, as in 0:1,1:3.",
            )
        streams[int(rank) if colon else None] = int(mask)
    return {rank: mask for rank, mask in streams.items() if mask}


def _local_ranks(reader: OptionReader) -> list[int]:
    text = reader.options.get("local_ranks_filter", "")
    if not all(map(_is_number, comma_list(text))):
        raise UsageError(
            f"{reader.spelled['local_ranks_filter']} cannot be {text!r}.",
            "Give local ranks with commas, such as 0,1.",
        )
    return list(map(int, comma_list(text)))


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _texts(text: str) -> list[str]:
    return [each.replace("\0", ",") for each in text.replace(",,", "\0").split(",")]


def _ending_signals(reader: OptionReader) -> list[int]:
    if not (names := comma_list(reader.options.get("signals_to_handle", ""))):
        return []
    import signal

    from pyrun.orted.inside.signals import FOR_RANKS

    numbers = []
    for name in names:
        number = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
        if number is not None and number in FOR_RANKS:
            numbers.append(int(number))
        else:  # torchrun goes on too.
            reader.note(
                f"{name} in {reader.spelled['signals_to_handle']} is left out: it is not a signal "
                "that can end a job. Give names such as SIGTERM or SIGUSR1."
            )
    return numbers


TORCHRUN = Style(
    _NAME,
    tells="--nproc-per-node --standalone --node-rank --rdzv-backend --rdzv-endpoint --rdzv-id "
    "--rdzv-conf --monitor-interval --start-method --master_addr --master_port --max_restarts "
    + " ".join(flag.names[0] for flag in _FLAGS),
    takes="--nnodes",
    variables=("PET_",),
    command="torchrun",
    flags=_FLAGS,
    translate=_translate,
    apply=_apply,
    finish=_finish,
)
