"""An MPI program that spawns with info keys, and tells where its children ran."""

import json

_PROGRAM = """
import json, os, sys
from mpi4py import MPI

if (parent := MPI.Comm.Get_parent()) != MPI.COMM_NULL:
    cpus = f"/{len(os.sched_getaffinity(0))}" * ("SHOW_CPUS" in os.environ)
    parent.gather(os.environ["PYRUN_NODE"] + cpus)
    parent.Disconnect()
    sys.exit()
for count, keys in json.loads(sys.argv[1]):
    try:
        children = MPI.COMM_SELF.Spawn(sys.executable, [__file__], count, MPI.Info.Create(keys))
    except MPI.Exception:
        print("refused")
    else:
        print(*children.gather(None, MPI.ROOT))
        children.Disconnect()
"""


def spawner(mpi, folder, *spawns):
    """The argv of one rank. Each spawn is a count and the keys, and prints one line."""
    (folder / "spawner.py").write_text(_PROGRAM)
    return [mpi.python, folder / "spawner.py", json.dumps(spawns)]
