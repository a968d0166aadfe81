"""Starting programs and functions from Python."""
