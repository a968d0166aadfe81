"""Each rank says who and where it is. It needs no MPI: pyrun -np 4 examples/hello.py"""

import os

rank, size, node = (os.environ[f"PYRUN_{name}"] for name in ("RANK", "SIZE", "NODE"))
print(f"Hello from rank {rank} of {size} on {node}")
