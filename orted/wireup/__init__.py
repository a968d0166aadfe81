"""The ways in which ranks find each other through their node daemon."""
