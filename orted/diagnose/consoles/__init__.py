"""The node's end of a console (protocol/consoles.py): a pty with a rank's pdb, or a gdb, on it."""
