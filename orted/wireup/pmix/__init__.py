"""PMIx: how Open MPI finds its ranks, served by their own libpmix in a child process."""

SERVER_NAMESPACE = "pyrun-server"  # The server is rank 0 of it.
