"""The options of a sweep, and of a job that is left to a resident universe."""

from pyrun.launcher.options.flags import SWEEPS, Flag

# fmt: off
SWEEP_FLAGS = [
    Flag("--sweep", "FILE|NAME=VALUES", topic=SWEEPS, kind="file", repeats=True,
         help="Run the job once for each row of a CSV, TSV or JSON-lines file, or for each value "
              "in NAME=a,b or NAME=1..9. Several multiply. {NAME} and {case} are filled in."),
    Flag("--journal", "FILE", topic=SWEEPS, kind="file",
         help="Where a sweep records its cases (default: a name that follows from the command)."),
    Flag("--resume", topic=SWEEPS, help="Run only the cases that the journal lacks."),
    Flag("--retry-failed", topic=SWEEPS, help="--resume, and run the failed cases again."),
    Flag("--max-failures", "N", topic=SWEEPS, kind="count",
         help="Start no further case once N have failed."),
    Flag("--detach", topic=SWEEPS,
         help="With --universe: print the job's number and return. See 'pyorted wait', 'logs'."),
]
# fmt: on
