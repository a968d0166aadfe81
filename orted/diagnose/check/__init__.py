"""This node's part of `pyrun --check`."""
