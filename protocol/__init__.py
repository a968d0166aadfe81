"""The vocabulary and the wire. Nothing here imports from the rest of pyrun."""
