"""What a test needs of the machine. Lacking it is a skip, except in CI, where it is a failure."""

import os
import shutil
import sys

import pytest


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    path = shutil.which(name)
    need(path, f"{name} is not installed")
    return path


def need_hwloc():
    """For a described topology. This is a skip in CI too, which also runs a newer Python."""
    if sys.version_info < (3, 12):
        pytest.skip("pyhwloc needs Python 3.12", allow_module_level=True)
    if not os.environ.get("CI"):  # It is left out on older systems.
        pytest.importorskip("pyhwloc")
