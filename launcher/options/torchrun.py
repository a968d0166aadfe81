"""Honours torchrun's way of describing a job, where one pyrun can do what it asks.

torchrun is started once on every node, and the copies meet. pyrun is started once, and starts
the other nodes itself. Obeying a line that every node runs would start the job once for each.
"""

from collections.abc import Mapping

from pyrun.launcher.options.reader import OptionReader
from pyrun.protocol.errors import UsageError

_MEETING = ("node_rank", "rdzv_endpoint", "rdzv_backend", "rdzv_id", "rdzv_conf")
_VARIABLES = (
    *("PET_NNODES", "PET_NPROC_PER_NODE", "PET_STANDALONE", "PET_MAX_RESTARTS"),
    *("PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NODE_RANK", "PET_RDZV_ENDPOINT"),
)


def apply_torchrun(reader: OptionReader, environ: Mapping[str, str]) -> None:
    # A line with -n was not written for torchrun, though it may run where torchrun's variables are.
    if "np" not in reader.spelled:
        for variable in _VARIABLES:
            if variable in environ:
                reader.default("--" + variable[4:].lower(), variable, environ[variable])

    options, spelled = reader.options, reader.spelled
    meeting = [key for key in _MEETING if key in options]
    counted = spelled.get("per_node", "").lower().replace("_", "-").endswith("nproc-per-node")
    if meeting or counted or options.get("standalone"):
        reader.default("--master-port", "--master-port", "0")  # Even a lone rank expects one.
    if not meeting and not options.get("standalone"):
        return
    one_node = str(options.get("nnodes", 1)) in ("1", "1:1")
    if options.get("node_rank") or (meeting and not one_node):
        names = ", ".join(spelled[key] for key in meeting)
        raise UsageError(
            f"With {names}, every node runs the command; pyrun is run once, and starts the others.",
            f"Leave out {names}, and run this on one node only (without srun). Name the nodes "
            "with -H or --hostfile, unless a scheduler's allocation does.",
        )
    if not one_node:
        raise UsageError(
            f"{spelled['standalone']} means one node, but {spelled['nnodes']} asks for more.",
            "Give only one of them.",
        )
    reader.default("--nnodes", "--nnodes", "1")
    if not {"np", "per_node", "map_by"} & spelled.keys():
        for section in reader.sections:
            section.options["np"] = 1  # torchrun's default, where mpirun's is every slot.
