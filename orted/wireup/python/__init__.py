"""The node's side of the Python rank API. Only `dialect` is loaded before a rank connects."""
