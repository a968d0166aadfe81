"""The overlay of daemons: starting and admitting them, routing, and merging what goes up."""
