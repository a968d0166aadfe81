"""What the tests share. The fixtures built on it are in tests/conftest.py."""
