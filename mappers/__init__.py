"""Where ranks go: hosts, allocations, topologies, and pure functions from these to a map."""
