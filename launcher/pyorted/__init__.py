"""The `pyorted` command: resident universes, and the tools that look into any universe."""
