"""The style of HPE Cray's PALS, whose mpiexec deals ranks as Hydra does."""

from collections.abc import Mapping

from pyrun.launcher.options.flags import COMPATIBILITY, Flag
from pyrun.launcher.options.reader import OptionReader
from pyrun.launcher.options.styles import Style
from pyrun.protocol.errors import UsageError

# fmt: off
_FLAGS = [
    Flag("--depth -d", "N", topic=COMPATIBILITY, kind="count",
         help="Bind each rank to N hardware threads, as PALS does."),
    Flag("--cpu-bind", "HOW", topic=COMPATIBILITY,
         help="Bind as PALS or srun does: none, depth, thread, core, numa, socket, list:0-3:4-7 "
              "or mask:0xf,0xf0. With verbose, in front, show the bindings."),
]
# fmt: on

_VARIABLES = {"PALS_PPN": "--ppn", "PALS_CPU_BIND": "--cpu-bind"}
# In other styles, which count cores as srun does, these words are values of --bind-to.
_BIND_TO = {
    **dict.fromkeys(("none", "no"), "none"),
    **dict.fromkeys(("core", "cores", "depth"), "core"),
    **dict.fromkeys(("thread", "threads"), "hwthread"),
    **dict.fromkeys(("socket", "sockets"), "package"),
    **dict.fromkeys(("numa", "ldoms"), "numa"),
}


def _translate(reader: OptionReader, environ: Mapping[str, str]) -> None:
    options, ours = reader.options, reader.style == PALS.name
    # In a rank of PALS's, the variables describe that rank's job.
    if ours and "PALS_RANKID" not in environ:
        for variable, name in {**_VARIABLES, "PALS_DEPTH": "--depth"}.items():
            reader.default(name, variable, environ.get(variable, ""))
    if "cpu_bind" not in options and "depth" not in options:
        return
    source = " ".join(
        f"{reader.spelled[key]} {options[key]}" for key in ("depth", "cpu_bind") if key in options
    )
    word = _without_verbose(reader, options.get("cpu_bind", "")) or "depth" * ("depth" in options)
    # srun has --cpu-bind too. There a task's CPUs are the depth, which --bind-to obeys.
    sruns = "SLURM_CPUS_PER_TASK" in environ and "depth" not in options
    if (ours and not sruns and "cpus_per_rank" not in options) or word not in ("", *_BIND_TO):
        from pyrun.mappers.pinning_words import pals_pinning

        options["pinning"] = pals_pinning(word or "thread", options.get("depth", 1), source)
        return
    level = _BIND_TO[word] if word and "cpu_bind" in options else None
    if level and options.setdefault("bind_to", level) != level:
        raise UsageError("--cpu-bind and --bind-to contradict each other.", "Keep one of them.")
    if word in ("none", "no"):
        options.pop("cpus_per_rank", None)
    elif "depth" in options:
        reader.read_flag("--cpus-per-rank", str(options["depth"]))


def _without_verbose(reader: OptionReader, text: str) -> str:
    first, _, rest = text.lower().partition(",")
    if first in ("v", "verbose"):
        reader.read_flag("--report-bindings")
    return rest if first in ("v", "verbose", "q", "quiet") else text.lower()


PALS = Style(
    "pals",
    tells="--depth -d --cpu-bind",
    takes="-n -np -ppn -hosts -hostlist -hostfile -mem-bind",
    variables=tuple(_VARIABLES),
    flags=_FLAGS,
    translate=_translate,
)
