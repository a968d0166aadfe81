"""Rank 0 sends 1,000 integers to rank 1 in each of MPI's four send modes.

pip install mpi4py mpich
pyrun -np 2 examples/send_modes.py
"""

from array import array

from mpi4py import MPI

COUNT = 1000
world = MPI.COMM_WORLD


def require(condition, complaint):
    if not condition:
        raise RuntimeError(complaint)


def exchange(send, tag):
    sent = array("i", range(tag * COUNT, (tag + 1) * COUNT))
    received = array("i", [0] * COUNT)
    request, status = MPI.REQUEST_NULL, MPI.Status()

    if world.rank == 1:
        request = world.Irecv(received, MPI.ANY_SOURCE, MPI.ANY_TAG)
    world.Barrier()  # A ready send may only start once its receive is posted.
    if world.rank == 0:
        request = send(sent, 1, tag)
    request.Wait(status)
    if world.rank == 1:
        require(status.Get_count(MPI.INT) == COUNT, "wrong count")
        require(status.source == 0, "wrong source")
        require(status.tag == tag, "wrong tag")
        require(received == sent, "wrong data")
        print(f"{send.__name__}: {COUNT} integers arrived intact")


require(world.size >= 2, "this needs at least 2 ranks")
if world.rank == 1:
    print(f"A world of {world.size} ranks")
MPI.Attach_buffer(bytearray(COUNT * MPI.INT.size + MPI.BSEND_OVERHEAD))  # For the buffered send.
for tag, send in enumerate([world.Isend, world.Ibsend, world.Irsend, world.Issend], start=1):
    exchange(send, tag)
MPI.Detach_buffer()
