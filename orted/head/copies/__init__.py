"""A job with one copy of pyrun on each node. docs/architecture.md follows one from its start."""
