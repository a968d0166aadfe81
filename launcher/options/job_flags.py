"""The options of `pyrun` that neither place ranks nor start daemons."""

from pyrun.launcher.options.flags import (
    COMPATIBILITY,
    FAILURES,
    GENERAL,
    OUTPUT,
    PROGRAM,
    SHOWING,
    UNIVERSES,
    Flag,
)

# fmt: off
JOB_FLAGS = [
    Flag("--module -m", topic=PROGRAM, per_app=True,
         help="PROGRAM is a Python module: run it as python -m would."),
    Flag("--no-python", topic=PROGRAM, per_app=True,
         help="Run PROGRAM as it is, though its name ends in .py."),
    Flag("--python", "COMMAND", topic=PROGRAM, setting=True,
         help="The Python that runs a script.py or -m MODULE. It wins over --remote-python."),
    Flag("--wdir -wd --chdir", "DIR", topic=PROGRAM, kind="directory", per_app=True,
         help="Start this program in DIR, not in the current directory."),
    Flag("-x", "NAME[=VALUE]", topic=PROGRAM, per_app=True, repeats=True,
         help="Set a variable, or pass it on even if it would be left behind; 'PREFIX*' passes "
              "on several. Before the first program, it holds for all programs."),
    Flag("--env", "NAME VALUE", topic=PROGRAM, per_app=True, repeats=True,
         help="Set a variable for this program; also NAME=VALUE."),
    Flag("--genv", "NAME VALUE", topic=PROGRAM, repeats=True,
         help="Set a variable for all programs; also NAME=VALUE."),
    Flag("--envlist", "NAMES", topic=PROGRAM, per_app=True, repeats=True,
         help="Pass on only these of your variables to this program."),
    Flag("--envnone", topic=PROGRAM, per_app=True,
         help="Pass on none of your variables to this program."),
    Flag("--envall", topic=PROGRAM, per_app=True,
         help="Pass on your variables to this program (the default)."),
    Flag("--genvlist", "NAMES", topic=PROGRAM, repeats=True, help="--envlist for all programs."),
    Flag("--genvnone", topic=PROGRAM, help="--envnone for all programs."),
    Flag("--genvall", topic=PROGRAM, help="--envall for all programs (the default)."),
    Flag("--mca -gmca --omca", "KEY VALUE", topic=PROGRAM, repeats=True,
         help="Set OMPI_MCA_KEY. pyrun obeys the common keys of Open MPI's launcher too."),
    Flag("--prtemca", "KEY VALUE", topic=PROGRAM, repeats=True, help="Set PRTE_MCA_KEY."),
    Flag("--pmixmca --gpmixmca", "KEY VALUE", topic=PROGRAM, repeats=True,
         help="Set PMIX_MCA_KEY."),
    Flag("--tune -am", "FILES", topic=PROGRAM, kind="file", repeats=True,
         help="Take Open MPI's parameters from files: KEY = VALUE, --mca KEY VALUE or -x NAME."),
    Flag("--no-env", "FAMILIES", topic=PROGRAM, repeats=True, setting=True,
         help="Leave out families of rank variables: ompi, pmi, pmix, torch, jax, slurm, omp."),
    Flag("--app -configfile", "FILE", topic=PROGRAM, kind="file",
         help="Read the programs from FILE, one a line, each after its options."),
    Flag("--preload", "MODULES|auto|none", topic=PROGRAM, repeats=True,
         help="Import these Python modules once on each node, and fork its ranks from there. "
              "auto takes those that the program begins with. A job that may restart does so for "
              "well-known libraries, unless given none."),
    Flag("--ship", "PATH", topic=PROGRAM, kind="file", repeats=True,
         help="Send a file or a folder to a scratch folder on every node, for hosts that share no "
              "file system. What ranks write there comes back to your directory."),
    Flag("--fetch", "GLOB", topic=PROGRAM, repeats=True,
         help="Bring back only the files that match; the others stay on their hosts. Ranks on "
              "other hosts then start in the scratch folder."),
    Flag("--fetch-limit", "SIZE", topic=PROGRAM,
         help="Bring back at most this much from all hosts together, the small files first "
              "(default: 4G, and no limit in a scheduler's job)."),

    Flag("--stdin", "RANK|all|none", topic=OUTPUT, setting=True,
         help="Who reads standard input (default: rank 0)."),
    Flag("--tag-output", topic=OUTPUT, setting=True,
         help="Start each line with its job, rank and stream: [1,0]<stdout>:"),
    Flag("--label -l -prepend-rank", topic=OUTPUT, setting=True,
         help="Start each line with its rank: [0]"),
    Flag("--timestamp-output -prepend-timestamp", topic=OUTPUT, setting=True,
         help="Start each line with the time."),
    Flag("--collate", topic=OUTPUT, setting=True,
         help="Print output that is the same on many ranks once."),
    Flag("--output-ranks", "RANKS", topic=OUTPUT, setting=True,
         help="Show only the output of these ranks, such as 0,4-7."),
    Flag("--output-dir --output-filename", "DIR", topic=OUTPUT, kind="directory", setting=True,
         help="Also write a file for each rank and stream in DIR."),
    Flag("--output-pty", "on|off|auto", topic=OUTPUT, kind=("on", "off", "auto"), setting=True,
         help="Whether the ranks' stdout is a terminal, so that C flushes each line. auto means "
              "on for Open MPI's programs, under --stall-timeout, or if pyrun's stdout is one. "
              "off keeps stderr a pipe too."),
    Flag("--output", "WORDS", topic=OUTPUT, repeats=True,
         help="Open MPI 5's form of the above: tag, rank, timestamp and dir=DIR, with commas."),

    Flag("--timeout", "TIME", topic=FAILURES, kind="seconds", setting=True,
         help="After this long, show where the ranks are and end the job with status 124. "
              "TIME is seconds, or like 5m, 2h or 1:30:00; 0 is no limit."),
    Flag("--stall-timeout", "TIME", topic=FAILURES, kind="seconds", setting=True,
         help="The same, after this long without output."),
    Flag("--grace", "TIME", topic=FAILURES, kind="seconds", setting=True,
         help="When a job ends, how long its ranks and their background processes get to exit "
              "before they are killed (default: 25)."),
    Flag("--warn-signal", "SIGNAL@TIME", topic=FAILURES, setting=True,
         help="Send the ranks SIGNAL that long before --timeout or the end of the Slurm "
              "allocation, whichever is first: USR1@5m."),
    Flag("--keep-going -disable-auto-cleanup", topic=FAILURES, setting=True,
         help="Let the other ranks run on when one fails."),
    Flag("--max-restarts", "N", topic=FAILURES, kind="index", setting=True,
         help="After a failure, start the whole job again, up to N times."),
    Flag("--report", "FILE", topic=FAILURES, kind="file",
         help="Write the outcome as JSON, with each rank's status, times and peak memory."),

    Flag("--check", topic=SHOWING,
         help="Start no rank: check that each host is reachable and could run the programs."),
    Flag("--verbose -v", topic=SHOWING, setting=True,
         help="Print a timed account of the steps of the launch."),

    Flag("--universe", "NAME|FILE", topic=UNIVERSES, kind="file", setting=True,
         help="Run in a resident universe, given by its name or its contact file."),
    Flag("--standby", "TIME", topic=UNIVERSES, kind="seconds", setting=True,
         help="Leave the daemons up for this long, for later runs on the same hosts to use."),
    Flag("--name --job-name", "NAME", topic=UNIVERSES,
         help="What listings call the job (default: its programs)."),
    Flag("--name-server --ompi-server", "FILE", topic=UNIVERSES, kind="file", setting=True,
         help="The contact file of a name server that separate runs share."),
    Flag("--master-addr", "ADDRESS", topic=UNIVERSES,
         help="PyTorch's MASTER_ADDR (default: an address of rank 0's host). For copies, "
              "where they meet."),
    Flag("--master-port", "PORT", topic=UNIVERSES, kind="index",
         help="PyTorch's MASTER_PORT (default, or 0: a free port). For copies, where they meet."),
    Flag("--pmix-library", "FILE", topic=UNIVERSES, kind="file", setting=True,
         help="The libpmix that serves Open MPI programs (default: the ranks' own)."),
    Flag("--pmi-port", topic=UNIVERSES, kind="switch", setting=True,
         help="Serve PMI on a loopback port, for a wrapper that closes descriptors (default: "
              "if the command runs podman or Docker)."),

    Flag("--allow-run-as-root", topic=COMPATIBILITY, help="No effect: root may always run jobs."),
    Flag("--get-stack-traces --report-state-on-timeout", topic=COMPATIBILITY,
         help="No effect: --timeout always shows where the ranks are."),
    Flag("--mpi --pmi", "TYPE", topic=COMPATIBILITY,
         help="No effect: PMI and PMIx are both always served."),
    Flag("--kill-on-bad-exit --abort-on-failure", topic=COMPATIBILITY, kind="switch",
         help="The default. --kill-on-bad-exit=0 is --keep-going."),
    Flag("--no-vni --single-node-vni --no-transfer --line-buffer --unbuffered -u -ordered-output "
         "--quiet -q --overlap --noprefix --hetero-nodes -disable-x -disable-hostname-propagation "
         "-silent-abort", topic=COMPATIBILITY, help="No effect: pyrun behaves so anyway."),
    Flag("-rmk -demux -topolib --stream-buffering", "WORD", topic=COMPATIBILITY, repeats=True,
         help="No effect: pyrun needs no such choice."),
    Flag("--monitor-interval", "TIME", topic=COMPATIBILITY, kind="seconds",
         help="No effect: a rank's exit is seen at once."),
    Flag("--start-method", "METHOD", topic=COMPATIBILITY, kind=("spawn", "fork", "forkserver"),
         help="No effect, as in torchrun when it runs a script."),

    Flag("--help -h --help-all", topic=GENERAL,
         help="Show the common options, or with --help-all every one."),
    Flag("--version -V", topic=GENERAL, help="Show the version."),
]
# fmt: on
