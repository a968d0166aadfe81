"""What a daemon prints while it starts, so that whoever started it can say how far it got."""

PYTHON = "pyrun-daemon: python"
NO_INPUT = "pyrun-daemon: no input"
IMPORTED = "pyrun-daemon: imported"
