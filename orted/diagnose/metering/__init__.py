"""Sampling what a job's ranks use while they run: CPU, memory, waiting, and Python's stacks."""
