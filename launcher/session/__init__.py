"""The `pyrun` command from submitting a job or a sweep until its end."""
