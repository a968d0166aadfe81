"""Checking that modules stay off a path, in a way that a rename cannot turn into no check."""

import sys
from importlib.util import find_spec

PROFILE_IMPORTS = {"PYTHONPROFILEIMPORTTIME": 1}


def imported(result):
    """The modules that a command's processes loaded under PROFILE_IMPORTS, once for each."""
    return [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]


def assert_not_loaded(loaded, *modules):
    for module in modules:
        # pyhwloc has no wheel for every Python, and is left out on older systems.
        assert module == "pyhwloc" or module in sys.modules or find_spec(module), f"No {module}."
        assert module not in loaded
