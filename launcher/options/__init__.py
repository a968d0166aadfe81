"""From a command line, its files and its variables to what the user asks for."""
