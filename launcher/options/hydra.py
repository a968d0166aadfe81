"""The style of MPICH's Hydra, and of Intel MPI's launcher, which is made from it.

The variables that say how to reach other hosts are in api/client/settings.py, since they hold for
`pyorted start` and the Python API too.
"""

from collections.abc import Mapping

from pyrun.launcher.options.environment_flags import app_variables
from pyrun.launcher.options.flags import COMPATIBILITY, Flag
from pyrun.launcher.options.reader import OptionReader, Options
from pyrun.launcher.options.styles import Style
from pyrun.protocol.errors import UsageError

# fmt: off
_FLAGS = [
    Flag("-rr", topic=COMPATIBILITY, help="-ppn 1, as in Intel MPI."),
    Flag("-binding", "SETTINGS", topic=COMPATIBILITY,
         help="Intel MPI's I_MPI_PIN variables as one text: 'domain=socket;order=compact'."),
    Flag("-localhost", "HOST", topic=COMPATIBILITY,
         help="No effect: the hosts try all of this one's addresses. To choose, give --interface."),
    Flag("-gwdir", "DIR", topic=COMPATIBILITY, kind="directory", help="--wdir for all programs."),
]
# fmt: on

# Each variable, and the flag that it gives a value to. Of two for one flag, the first wins.
_VARIABLES = {
    "MPIEXEC_TIMEOUT": "--timeout",
    "I_MPI_JOB_TIMEOUT": "--timeout",
    "I_MPI_MPIEXEC_TIMEOUT": "--timeout",
    "I_MPI_FAULT_CONTINUE": "--keep-going",
    "HYDRA_DEBUG": "--verbose",
    "I_MPI_HYDRA_DEBUG": "--verbose",
    "HYDRA_TOPO_DEBUG": "--report-bindings",
}
# These only in a line of this style: in another, they would change a map that its options give.
_PLACING_VARIABLES = {
    "HYDRA_BINDING": "--bind-to",
    "HYDRA_MAPPING": "--map-by",
    "HYDRA_MEMBIND": "--mem-bind",
}
# Those that pyrun has no counterpart for, and what to write instead.
_NOT_OBEYED = {
    "MPIEXEC_PREFIX_DEFAULT MPIEXEC_PREFIX_STDOUT MPIEXEC_PREFIX_STDERR": "Use --label.",
    "MPIEXEC_UNIVERSE_SIZE": "MPI_UNIVERSE_SIZE is the number of slots.",
    "MPIEXEC_TIMEOUT_SIGNAL I_MPI_JOB_TIMEOUT_SIGNAL I_MPI_JOB_ABORT_SIGNAL": "Ranks get SIGTERM, "
    "and SIGKILL after --grace. For another signal ahead of that, use --warn-signal.",
    "HYDRA_CONFIG_FILE": "Put its options on the command line.",
    "HYDRA_USE_VALGRIND HYDRA_USE_STRACE HYDRA_USE_DDD I_MPI_GTOOL": "Put the tool before the "
    "program on the command line.",
    "I_MPI_HYDRA_NAMESERVER": "Use --name-server, with a file from 'pyorted start'.",
    "I_MPI_HYDRA_HOSTS_GROUP": "Use -hosts, which takes ranges.",
    "I_MPI_PIN_AFFINITY_LIST I_MPI_PIN_PROCS I_MPI_PIN_SHIFT I_MPI_PIN_OFFSET": "Use "
    "I_MPI_PIN_PROCESSOR_LIST, or --cpu-bind list:CPUS:CPUS.",
    "I_MPI_OFFLOAD_PIN I_MPI_OFFLOAD_CELL_LIST I_MPI_OFFLOAD_DEVICE_LIST": "To "
    "give ranks their own GPUs, use --gpus-per-rank.",
    "I_MPI_HBW_POLICY I_MPI_BIND_NUMA": "Use --mem-bind local, or numactl before the program.",
}
_INTEL_PINNING = (
    *("I_MPI_PIN", "I_MPI_PIN_DOMAIN", "I_MPI_PIN_ORDER", "I_MPI_PIN_CELL"),
    *("I_MPI_PIN_PROCESSOR_LIST", "I_MPI_PIN_PROCESSOR_EXCLUDE_LIST"),
)
_BINDING_KEYS = {"pin": "", "domain": "_DOMAIN", "order": "_ORDER", "cell": "_CELL"}
# Slurm sets these two in every job, so they are no sign of Intel MPI.
_FROM_SLURM = ("I_MPI_HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")
_PREFIXES = ("HYDRA_", "MPIEXEC_", "I_MPI_")


def _steering(reader: OptionReader, environ: Mapping[str, str]) -> dict[str, str]:
    """The launcher's variables: those that are exported, and those that the line sets."""
    own = app_variables(reader.sections[0].options, environ)
    given = {**environ, **dict(reader.options.get("genv", ())), **own}
    return {name: text for name, text in given.items() if text and name.startswith(_PREFIXES)}


def _translate(reader: OptionReader, environ: Mapping[str, str]) -> None:
    options = reader.options
    if options.get("rr"):
        reader.read_flag("-ppn", "1")
    if "gwdir" in options:
        for section in reader.sections:
            section.options.setdefault("wdir", options["gwdir"])
    variables = _steering(reader, environ)
    if not variables and "binding" not in options:
        return
    for variable, name in _VARIABLES.items():
        if variables.get(variable, "-1") != "-1":
            with reader.refusals:
                reader.default(name, variable, _as_switch(variables[variable], name))
    if variables.get("HYDRA_ENV") == "none" and not {"genvall", "genvlist"} & options.keys():
        reader.default("-genvnone", "HYDRA_ENV", "yes")
    for names, remedy in _NOT_OBEYED.items():
        for name in filter(variables.get, names.split()):
            reader.note(f"{name} has no effect under pyrun. {remedy}")
    _note_launcher(reader, variables)
    if reader.style != HYDRA.name:
        if "binding" in options:
            _pin(reader, _binding_settings(options["binding"]))
        elif unused := [n for n in (*_PLACING_VARIABLES, *_INTEL_PINNING) if _binds(n, variables)]:
            reader.note(
                f"{', '.join(unused)} has no effect, since this line is not in Hydra's style. "
                "Bind with --bind-to, or add --defaults hydra."
            )


def _as_switch(text: str, flag: str) -> str:
    words = {"enable": "yes", "disable": "no"}
    return text if flag == "--timeout" else words.get(text.lower(), text)


def _binds(name: str, variables: Mapping[str, str]) -> bool:
    from pyrun.mappers.pinning_words import OFF

    return variables.get(name, "none").lower() not in ("none", *OFF) or (
        name.endswith("LIST") and name in variables
    )


def _note_launcher(reader: OptionReader, variables: Mapping[str, str]) -> None:
    for name in ("HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"):
        known = variables.get(name, "ssh") in ("ssh", "rsh", "fork", "slurm", "srun")
        if not known and not {"launcher", "ssh_command"} & reader.spelled.keys():
            reader.note(
                f"{name}={variables[name]} has no effect: pyrun reaches hosts by ssh or srun. "
                "For another command, give --ssh-command."
            )


def _has_intel_mpi(variables: Mapping[str, str]) -> bool:
    return any(name.startswith("I_MPI_") and name not in _FROM_SLURM for name in variables)


def _apply(reader: OptionReader, environ: Mapping[str, str]) -> None:
    options, variables = reader.options, _steering(reader, environ)
    for variable, name in _PLACING_VARIABLES.items():
        if "cpus_per_rank" not in options:
            with reader.refusals:
                reader.default(name, variable, variables.get(variable, ""))
    spellings = {name.lstrip("-") for name in reader.typed}
    intel = {"perhost", "rr", "grr", "binding"} & spellings or _has_intel_mpi(variables)
    options["fills_hosts"] = bool(intel) and not {"machinefile", "machine"} & spellings
    per_host = variables.get("I_MPI_PERHOST", "allcores")
    if per_host.lower() == "all":
        options.setdefault("use_hwthread_cpus", True)
    elif per_host.lower() != "allcores":
        if not per_host.isdecimal() or not int(per_host[:9]):
            raise UsageError(
                f"I_MPI_PERHOST cannot be {per_host!r}.", "Give a count, all or allcores."
            )
        reader.default("-ppn", "I_MPI_PERHOST", per_host)
    if "binding" in options:
        variables |= _binding_settings(options["binding"])
    threads = {**environ, **dict(options.get("genv", ()))}
    threads |= app_variables(reader.sections[0].options, environ)
    if not {"bind_to", "cpus_per_rank", "cpu_bind"} & options.keys():
        _pin(reader, variables | {"OMP_NUM_THREADS": threads.get("OMP_NUM_THREADS", "")})


def _pin(reader: OptionReader, variables: Mapping[str, str]) -> None:
    if not variables.keys().isdisjoint(_INTEL_PINNING):
        from pyrun.mappers.pinning_words import intel_pinning

        reader.options["pinning"] = intel_pinning(variables)


def _binding_settings(text: str) -> dict[str, str]:
    """The variables that -binding stands for."""
    variables = {}
    for item in filter(None, text.replace(" ", "").split(";")):
        key, _, value = item.partition("=")
        if key == "map" and value:
            listed = value if value[0].isdigit() or value[0] == "[" else f"allcores:map={value}"
            variables["I_MPI_PIN_PROCESSOR_LIST"] = listed
        elif key in _BINDING_KEYS and value:
            variables[f"I_MPI_PIN{_BINDING_KEYS[key]}"] = value
        else:
            raise UsageError(
                f"-binding cannot be {text!r}.",
                "Give pin=, domain=, order=, cell= or map=, with ; between them; or use -bind-to.",
            )
    return variables


def _speaks(options: Options) -> bool:
    """Open MPI has -map-by and -bind-to too, with words of its own."""
    if "map_by" not in options and "bind_to" not in options:
        return True
    from pyrun.mappers.pinning_words import is_hydras

    return all(is_hydras(options.get(key, "none")) for key in ("map_by", "bind_to"))


HYDRA = Style(
    "hydra",
    tells="-f -hosts -ppn -perhost -genv -rr -grr -binding -hostlist -hosts-group -machine",
    takes="-n -np -host -hostfile -machinefile -bind-to -map-by -membind -cpu-bind",
    variables=(
        *("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "I_MPI_PERHOST"),
        *_PLACING_VARIABLES,
        *_INTEL_PINNING,
    ),
    shares="-machinefile -hostfile -host",
    installed=_has_intel_mpi,
    flags=_FLAGS,
    speaks=_speaks,
    translate=_translate,
    apply=_apply,
)
