"""The `pyrun` and `pyorted` commands, and all that is shown to a person."""
