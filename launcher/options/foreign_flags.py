"""What to tell someone who gives a flag that pyrun lacks: its counterpart, or the nearest name."""

import difflib
from collections.abc import Iterable

from pyrun.launcher.options.flags import Flag
from pyrun.protocol.errors import UsageError

_PREFIXES = "Use --label or --tag-output for a prefix"
_SCHEDULER = "Give it to salloc or sbatch, and run pyrun inside that allocation."
_NEEDLESS = "Leave it out: pyrun does not need it."

# Options of mpirun, Hydra, srun and torchrun, without their dashes, and what to do about each.
REMEDIES = {
    "t": "For a time limit use --timeout; to keep output in files too, use --output-dir.",
    "s": "To send the program to the hosts use --ship; for more ranks than slots, --oversubscribe.",
    "r redirects tee log-dir logs-specs": "Use --output-dir DIR for a file for each rank and "
    "stream, and --output-ranks to choose what is shown.",
    "local-ranks-filter": "Use --output-ranks, which counts ranks across the whole job.",
    "duplicate-stdout-filters duplicate-stderr-filters": "Use --output-dir, and grep its files.",
    "role": "Set the variable yourself: -x ROLE_NAME=NAME.",
    "use-env": "Leave it out: LOCAL_RANK is always set, and never passed as an argument.",
    "run-path": "Leave it out: pyrun runs script.py with its own Python.",
    "local-addr": "Use --master-addr for rank 0's address, or --interface for pyrun's own links.",
    "numa-binding": "Use --map-by numa --bind-to numa.",
    "virtual-local-rank": "Use --gpus-per-rank 1, and device 0 in the program.",
    "signals-to-handle forward-signals": "Leave it out: signals are passed on to the ranks.",
    "shutdown-timeout": "Use --grace.",
    "event-log-handler print-all-exitcodes": "Use --report FILE for what became of each rank.",
    "time": "Use --timeout, which counts in seconds, or takes 5m, 2h or 1:30:00.",
    "K": "Leave it out: the first failure ends the job, unless you give --keep-going.",
    "W wait k no-kill": "Use --keep-going to let ranks outlive a failure, and --timeout to bound "
    "them.",
    "u unbuffered line-buffer stream-buffering ordered-output": "Leave it out: output is passed on "
    "as it comes, in whole lines. If a program in C buffers its own, add --output-pty on.",
    "export": "Your variables are passed on by default. Use -x NAME=VALUE to add one, and "
    "--genvlist or --genvnone to pass on fewer.",
    "set-env prepend-env append-env": "Use -x NAME=VALUE.",
    "unset-env envexcl genvexcl": "Unset it first: env -u NAME pyrun ...",
    "multi-prog": "Use --app FILE, with lines such as: -n 6 python model.py",
    "i input": "Use --stdin RANK, --stdin all or --stdin none.",
    "o e error outfile-pattern errfile-pattern": "Use --output-dir DIR for a file for each rank "
    "and stream, or redirect pyrun's own output.",
    "prepend-pattern xml": f"{_PREFIXES}, or --report FILE for a result that programs can read.",
    "merge-stderr-to-stdout": "Put 2>&1 after the command.",
    "q Q quiet": "Leave it out: pyrun prints nothing of its own unless the job fails.",
    "D gwdir": "Use --wdir, before each program.",
    "J": "Use --name.",
    "w nodelist add-host": "Use -H.",
    "F nodefile add-hostfile default-hostfile": "Use --hostfile.",
    "exclude nolocal skip-launch-node relative": "Name the hosts that you do want, with -H.",
    "distribution": "Use --map-by slot for block, or --map-by node for cyclic.",
    "rr spread-job": "Use --map-by node.",
    "ppr ntasks-per-core": "Use --map-by ppr:N:LEVEL, such as ppr:1:core.",
    "rankmap": "Use --rankfile, or --map-by seq with a host for each rank.",
    "O overcommit": "Use --oversubscribe.",
    "hint threads-per-core": "Leave it out to count cores, or give --use-hwthread-cpus to count "
    "hardware threads.",
    "gpus-per-task gpus-per-proc gpu-bind accel-bind": "Use --gpus-per-rank.",
    "ntasks-per-gpu cpus-per-gpu": "Use -N gpu for a rank on each GPU, or -N with a number; "
    "--cpus-per-rank gives each its CPUs.",
    "test-only print-rank-map display-topo": "Use --dry-run or --display-map.",
    "task-prolog task-epilog prolog epilog": "Run it from a script that wraps the program.",
    "container container-image container-mounts": "Make the container's runtime the program, "
    "as in: pyrun apptainer exec IMAGE PROGRAM",
    "p partition A account qos gres gres-flags G gpus gpus-per-node gpus-per-socket mem "
    "mem-per-cpu mem-per-gpu C constraint exclusive reservation M clusters L licenses b begin "
    "dependency deadline time-min nice priority comment mail-type mail-user signal tmp network "
    "switches contiguous sockets-per-node cores-per-socket cpu-freq gpu-freq profile": _SCHEDULER,
    "overlap exact no-transfer noprefix enable-prte-prefix-by-default": _NEEDLESS,
    "demux topolib pmi-port disable-hostname-propagation hybrid-hosts hetero-nodes": _NEEDLESS,
    "do-not-resolve personality resv-ports E preserve-env propagate": _NEEDLESS,
    "localhost": "Use --interface to choose the network that the hosts call back on.",
    "tmpdir": "Set TMPDIR.",
    "pty xterm": "Use --output-pty on for a terminal on stdout, and --stdin RANK to type.",
    "prefix launch-agent": "Leave it out: your PATH and LD_LIBRARY_PATH are passed on. The hosts "
    "need Python with pyrun, which --remote-python can name.",
    "path": "Set the ranks' search path: -x PATH=DIRS.",
    "preload-binary preload-files transfer bcast": "Use --ship FILE, once for each file.",
    "tune am": "Give each setting with --mca KEY VALUE or -x NAME=VALUE.",
    "dvm hnp dvm-uri": "Start the daemons with 'pyorted start NAME', then use --universe NAME.",
    "report-uri report-pid": "'pyorted ps' lists the jobs that are running.",
    "enable-recovery continuous with-ft": "Use --keep-going to let ranks outlive a failure, or "
    "--max-restarts to start the job again.",
    "usize": "MPI_UNIVERSE_SIZE is the number of slots: state them with -H HOST:SLOTS.",
    "rmk": "Leave it out: pyrun finds the scheduler's allocation by itself.",
    "enable-x disable-x": "Use --ssh-args -X or --ssh-args -x.",
    "d": "For CPUs for each rank use --cpus-per-rank; for an account of the launch, -v.",
    "debug debug-daemons leave-session-attached": "Use -v for an account of the launch, or "
    "--check to test the hosts.",
    "info": "'pyorted info' lists what this installation can do.",
}


def unknown_flag(word: str, flags: Iterable[Flag]) -> UsageError:
    typed = word.partition("=")[0]
    if not typed.startswith("-"):
        return UsageError(
            f"{typed} starts with a typographic dash, as text copied from a document may.",
            "Type it again with - or --.",
        )
    bare = typed.lstrip("-").replace("_", "-")
    for names, remedy in REMEDIES.items():
        if bare in names.split():
            return UsageError(f"{typed} is another launcher's option, which pyrun lacks.", remedy)

    known = {name.lstrip("-").lower(): name for flag in flags for name in flag.names}
    wanted = bare.lower()[:80]
    longer = [name for name in known if len(wanted) > 2 and name.startswith(wanted)]
    nearest = difflib.get_close_matches(wanted, longer or known, n=1, cutoff=0 if longer else 0.6)
    return UsageError(
        f"There is no option {typed!r}.",
        f"Did you mean {known[nearest[0]]}?"
        if nearest
        else "See --help; a program's own options go after its name.",
    )
