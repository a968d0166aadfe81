"""Whether a line is one of several copies, each on its own node, as torchrun's lines are."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pyrun.launcher.options.flags import COPIES, Flag
from pyrun.launcher.options.reader import OptionReader
from pyrun.mappers.slurm_step import is_task
from pyrun.protocol.errors import UsageError

if TYPE_CHECKING:
    from pyrun.protocol.copies import Meeting

# fmt: off
COPY_FLAGS = [
    Flag("--standalone", topic=COPIES, help="Use this node alone, and by default one rank."),
    Flag("--node-rank", "N", topic=COPIES, kind="index",
         help="This copy's number among the --nnodes. Copy 0 is at --master-addr, and the others "
              "meet it at --master-port (default: 29500)."),
    Flag("--rdzv-endpoint", "HOST[:PORT]", topic=COPIES,
         help="Where the copies meet (default port: 29400). The copy on HOST is the head."),
    Flag("--rdzv-backend", "NAME", topic=COPIES,
         help="With c10d, pyrun numbers the copies. With static, --node-rank does."),
    Flag("--rdzv-id", "ID", topic=COPIES, help="The job's name. All its copies need the same."),
    Flag("--rdzv-conf", "SETTINGS", topic=COPIES,
         help="With commas: join_timeout=SECONDS (default: 600, or 900 with --node-rank), "
              "last_call_timeout=SECONDS (default: 30), is_host=0 or 1."),
    Flag("--secret-file", "FILE", topic=COPIES, kind="file", setting=True,
         help="The secret that all copies share (default: the variable PYRUN_SECRET, or else "
              "~/.config/pyrun/secret)."),
    Flag("--platform", "NAME", topic=COPIES, setting=True,
         help="Find the other nodes by this platform's variables; 'pyorted info' lists the "
              "platforms. By default it is detected; none turns that off."),
]
# fmt: on

_MEETING_KEYS = ("node_rank", "rdzv_endpoint", "rdzv_backend", "rdzv_id", "rdzv_conf")


def read_copies(reader: OptionReader, environ: Mapping[str, str]) -> "Meeting | None":
    """Called when the variables have been read, and before the line's style gives its defaults."""
    options, spelled = reader.options, reader.spelled
    told = [key for key in _MEETING_KEYS if key in options]
    nnodes = str(options.get("nnodes", ""))
    if options.get("standalone"):
        # A platform's variables may describe a job of several nodes around a line for one.
        if nnodes not in ("", "1", "1:1") and spelled["nnodes"].startswith("-"):
            raise UsageError(
                f"{spelled['standalone']} means one node, but {spelled['nnodes']} asks for more.",
                "Give only one of them.",
            )
        options["nnodes"] = "1"
    elif nnodes not in ("1", "1:1") and (told or nnodes or _counts_for_each_node(reader)):
        from pyrun.launcher.options.meeting import read_meeting

        if meeting := read_meeting(reader, environ):
            return meeting
    if options.get("standalone") or (told and str(options.get("nnodes", 1)) in ("1", "1:1")):
        _keep_to_one_node(reader)
    if is_task(environ):
        from pyrun.launcher.options.slurm_tasks import settle_copies

        settle_copies(reader, environ)
    return None


def _counts_for_each_node(reader: OptionReader) -> bool:
    named = reader.options.get("platform", "none") not in ("", "none")
    return named or reader.style == "torchrun" or "per_node" in reader.spelled


def _keep_to_one_node(reader: OptionReader) -> None:
    options, spelled = reader.options, reader.spelled
    numbered = options.get("rdzv_backend", "static") == "static" and not options.get("standalone")
    if numbered and options.get("node_rank"):
        raise UsageError(
            f"{spelled['node_rank']} is {options['node_rank']}, but the job has one node.",
            "Say how many it has with --nnodes.",
        )
    reader.default("--master-port", "--master-port", "0")
    options.setdefault("nnodes", "1")
    if not {"np", "per_node", "map_by"} & spelled.keys():
        for section in reader.sections:
            section.options["np"] = 1  # torchrun's default, where mpirun's is every slot.
