"""The head: it holds the jobs, the queue, the registry and the names of one universe."""
