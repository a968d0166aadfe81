"""The user's end of consoles (protocol/consoles.py), for `pyrun` and for `pyorted attach`."""
