"""-c, -N and -x mean one thing to mpirun, and another to srun. pyrun gives them mpirun's meanings.

In a Slurm job, a line that shows that it was written for srun is refused, since it would run with
the wrong ranks or on the wrong nodes.
"""

from collections.abc import Mapping

from pyrun.launcher.options.reader import OptionReader
from pyrun.protocol.errors import PyrunError, UsageError
from pyrun.protocol.hostlist import expand

_ONLY_SRUNS = {
    *("--ntasks", "--ntasks-per-node", "--ntasks-per-socket", "--nodes"),
    *("--cpus-per-task", "--gpus-per-task", "--mpi", "--kill-on-bad-exit"),
}


def check_letters(reader: OptionReader, environ: Mapping[str, str]) -> None:
    sruns = not _ONLY_SRUNS.isdisjoint(reader.typed)
    tasks, first = environ.get("SLURM_NTASKS"), reader.sections[0].options
    if reader.spelled.get("np") == "-c":
        count = str(first.get("np", tasks))
        if sruns or tasks != count == environ.get("SLURM_CPUS_PER_TASK"):
            _refuse(reader, f"-c {count}", "CPUs for each rank", "--cpus-per-rank", "ranks", "-n")
    if reader.spelled.get("per_node") == "-N":
        count = reader.options["per_node"]
        if sruns and "--nodes" not in reader.typed:
            _refuse(reader, f"-N {count}", "nodes", "--nnodes", "ranks on each node", "--npernode")
        elif (
            count == environ.get("SLURM_JOB_NUM_NODES")
            and "np" not in first
            and tasks not in (None, str(int(count) ** 2))
        ):  # As likely a line of mpirun's as of srun's.
            reader.note(
                f"-N {count} puts {count} on each node, as under mpirun. For the allocation's "
                f"{tasks} tasks, as under srun, leave it out."
            )
    for section in reader.sections:
        for text in section.options.get("x", ()):
            if "=" not in text and text not in environ and _names_our_nodes(text, environ):
                reader.refusals.add(
                    UsageError(
                        f"-x {text} leaves out nodes under srun, but passes on a variable here.",
                        "Name the nodes that you do want with -H.",
                    )
                )


def _refuse(reader: OptionReader, typed: str, sruns: str, flag: str, ours: str, own: str) -> None:
    reader.refusals.add(
        UsageError(
            f"{typed} counts {sruns} under srun, but {ours} under mpirun.",
            f"Write {flag} for the first, or {own} for the second.",
        )
    )


def _names_our_nodes(text: str, environ: Mapping[str, str]) -> bool:
    try:
        return not set(expand(text)).isdisjoint(expand(environ.get("SLURM_JOB_NODELIST", "")))
    except PyrunError:
        return False
