"""The daemons: the head, the node daemon, and what runs beside the ranks."""
