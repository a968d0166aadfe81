"""Finding out where the ranks on this node are, for `pyorted stack` and the time limits."""
