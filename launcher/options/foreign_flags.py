"""What to tell someone who gives a flag that pyrun lacks: its counterpart, or the nearest name."""

import difflib
from collections.abc import Iterable

from pyrun.launcher.options.flags import Flag
from pyrun.protocol.errors import UsageError

# Options of mpirun, Hydra, PALS and srun, without their dashes, and what to do about each.
# One that ends in = takes a value.
REMEDIES = {
    "s=": "To send the program to the hosts use --ship; for more ranks than slots, "
    "--oversubscribe; for Intel MPI's -s, --stdin.",
    "forward-signals=": "Leave it out: signals are passed on to the ranks.",
    "print-all-exitcodes": "Use --report FILE for what became of each rank.",
    "time=": "Use --timeout, which counts in seconds, or takes 5m, 2h or 1:30:00.",
    "K": "Leave it out: the first failure ends the job, unless you give --keep-going.",
    "W= wait= k no-kill no-abort-on-failure": "Use --keep-going to let ranks outlive a failure, "
    "and --timeout to bound them.",
    "export=": "Your variables are passed on by default. Use -x NAME=VALUE to add one, and "
    "--genvlist or --genvnone to pass on fewer.",
    "set-env= prepend-env= append-env=": "Use -x NAME=VALUE.",
    "unset-env= envexcl= genvexcl=": "Unset it first: env -u NAME pyrun ...",
    "multi-prog=": "Use --app FILE, with lines such as: -n 6 python model.py",
    "i= input=": "Use --stdin RANK, --stdin all or --stdin none.",
    "o= e= error= outfile-pattern= errfile-pattern=": "Use --output-dir DIR for a file for each "
    "rank and stream, or redirect pyrun's own output.",
    "prepend-pattern= xml": "Use --label or --tag-output for a prefix, or --report FILE for a "
    "result that programs can read.",
    "merge-stderr-to-stdout": "Put 2>&1 after the command.",
    "D=": "Use --wdir, before each program.",
    "J=": "Use --name.",
    "w= nodelist= add-host=": "Use -H.",
    "F= nodefile= add-hostfile= default-hostfile=": "Use --hostfile.",
    "exclude= nolocal skip-launch-node relative= order-nodes=": "Name the hosts that you do want, "
    "in their order, with -H.",
    "distribution=": "Use --map-by slot for block, or --map-by node for cyclic.",
    "spread-job": "Use --map-by node.",
    "ppr= ntasks-per-core=": "Use --map-by ppr:N:LEVEL, such as ppr:1:core.",
    "rankmap=": "Use --rankfile, or --map-by seq with a host for each rank.",
    "O overcommit": "Use --oversubscribe.",
    "hint= threads-per-core=": "Leave it out to count cores, or give --use-hwthread-cpus to count "
    "hardware threads.",
    "gpu-bind= accel-bind=": "Use --gpus-per-rank.",
    "ntasks-per-gpu= cpus-per-gpu=": "Use -N gpu for a rank on each GPU, or -N with a number; "
    "--cpus-per-rank gives each its CPUs.",
    "test-only display-topo prot": "Use --dry-run or --display-map.",
    "task-prolog= task-epilog= prolog= epilog=": "Run it from a script that wraps the program.",
    "container= container-image= container-mounts=": "Make the container's runtime the program, "
    "as in: pyrun apptainer exec IMAGE PROGRAM",
    "p= partition= A= account= qos= gres= gres-flags= G= gpus= gpus-per-socket= mem= mem-per-cpu= "
    "mem-per-gpu= C= constraint= exclusive reservation= M= clusters= L= licenses= b= begin= "
    "dependency= deadline= time-min= nice priority= comment= mail-type= mail-user= signal= tmp= "
    "network= switches= contiguous sockets-per-node= cores-per-socket= cpu-freq= gpu-freq= "
    "profile": "Give it to salloc or sbatch, and run pyrun inside that allocation.",
    "Q exact enable-prte-prefix-by-default hybrid-hosts do-not-resolve personality= "
    "resv-ports E preserve-env propagate rlimits=": "Leave it out: pyrun does not need it.",
    "tmpdir=": "Set TMPDIR.",
    "pty xterm=": "Use --output-pty on for a terminal on stdout, and --stdin RANK to type.",
    "prefix= launch-agent=": "Leave it out: your PATH and LD_LIBRARY_PATH are passed on. The hosts "
    "need Python with pyrun, which --remote-python can name.",
    "path=": "Set the ranks' search path: -x PATH=DIRS.",
    "preload-binary preload-files= transfer bcast": "Use --ship PATH, for each file or folder.",
    "dvm= hnp= dvm-uri=": "Start the daemons with 'pyorted start NAME', then use --universe NAME.",
    "nameserver=": "Use --name-server FILE, with the contact file of 'pyorted start'.",
    "report-uri= report-pid=": "'pyorted ps' lists the jobs that are running.",
    "enable-recovery continuous with-ft=": "Use --keep-going to let ranks outlive a failure, or "
    "--max-restarts to start the job again.",
    "usize=": "MPI_UNIVERSE_SIZE is the number of slots: state them with -H HOST:SLOTS.",
    "memory-alloc-kinds=": "Set the variable yourself: -x MPIR_CVAR_MEMORY_ALLOC_KINDS=KINDS.",
    "enable-x": "Use --ssh-args -X.",
    "debug debug-daemons leave-session-attached": "Use -v for an account of the launch, or "
    "--check to test the hosts.",
    "info": "'pyorted info' lists what this installation can do.",
    "trace trace-imbalance": "Load Intel's trace collector yourself: -x LD_PRELOAD=libVT.so.",
    "check-mpi": "Load Intel's correctness checker yourself: -x LD_PRELOAD=libVTmc.so.",
    "aps mps gtool= gtoolfile= tv": "Put the tool before the program: pyrun -n 4 TOOL PROGRAM.",
}


def _entry(word: str) -> tuple[str, bool] | None:
    """The remedy for another launcher's flag, and whether that takes a value."""
    bare = word.partition("=")[0].lstrip("-").replace("_", "-")
    for names, remedy in REMEDIES.items():
        for name in names.split():
            if name.rstrip("=") == bare:
                return remedy, name.endswith("=")
    return None


def words_taken(word: str, following: str) -> int | None:
    """How many of the words after an unknown flag are its own. None if nobody can tell."""
    if "=" in word or following.startswith("-"):
        return 0
    if entry := _entry(word):
        return int(entry[1])
    return 1 if following.isdecimal() else None


def unknown_flag(word: str, flags: Iterable[Flag]) -> UsageError:
    typed = word.partition("=")[0]
    if not typed.startswith("-"):
        return UsageError(
            f"{typed} starts with a typographic dash, as text copied from a document may.",
            "Type it again with - or --.",
        )
    if entry := _entry(typed):
        return UsageError(f"{typed} is another launcher's option, which pyrun lacks.", entry[0])

    # A slip of the fingers, or a name cut short. Whatever is further off is another option.
    wanted = typed.lstrip("-").replace("_", "-").lower()[:80]
    names = ((name.lstrip("-").lower(), name) for flag in flags for name in flag.names)
    known = {bare: name for bare, name in names if bare[0] == wanted[:1]}
    longer = [name for name in known if len(wanted) > 3 and name.startswith(wanted)]
    nearest = difflib.get_close_matches(wanted, longer or known, n=1, cutoff=0 if longer else 0.8)
    return UsageError(
        f"There is no option {typed!r}.",
        f"Did you mean {known[nearest[0]]}?"
        if nearest
        else "See --help; a program's own options go after its name.",
    )
