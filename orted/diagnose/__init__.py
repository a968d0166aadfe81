"""Finding out why a job hangs, dies or would not start, and what it uses."""
