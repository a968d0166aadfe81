"""Being a rank: messages, barriers, names and the registry."""
