"""Two separate runs find each other by name, and talk over a socket of their own.

    pyorted serve --names-only --contact-file names.json &
    pyrun --name-server names.json -np 2 examples/rendezvous.py ocean &
    pyrun --name-server names.json -np 3 examples/rendezvous.py atmosphere

Either may start first. In one resident universe, no name server is needed.
"""

import os
import socket
import sys

import pyrun

me = pyrun.init()
role = sys.argv[1] if len(sys.argv) == 2 else ""
if role not in ("ocean", "atmosphere"):
    sys.exit("Say which model this run is: ocean or atmosphere.")

if me.rank == 0:
    if role == "ocean":
        with socket.create_server(("", 0)) as listener:
            # MASTER_ADDR is where other hosts reach rank 0, in a job of several ranks.
            host = os.environ.get("MASTER_ADDR", me.node)
            me.publish("ocean", {"host": host, "port": listener.getsockname()[1]})
            connection, _ = listener.accept()
    else:
        ocean = me.lookup("ocean", timeout=60)
        connection = socket.create_connection((ocean["host"], ocean["port"]))
    with connection, connection.makefile("rw") as peer:
        print(f"the {role} of {me.size} ranks", file=peer, flush=True)
        print(f"The {role} has met {peer.readline().strip()}")
me.barrier()
