"""The registry: `core` decides without I/O, and `service` ties it to the head."""
