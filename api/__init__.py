"""Start parallel jobs from Python, and coordinate the ranks inside them."""
