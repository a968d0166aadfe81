"""The name server: its `table`, the `service` of a head, and the `link` to a global one."""
