"""The node daemon: it starts and serves the ranks of one host, and relays for those below it."""
