"""What a test needs of the machine. Lacking it is a skip, except in CI, where it is a failure."""

import os
import shutil

import pytest


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    path = shutil.which(name)
    need(path, f"{name} is not installed")
    return path
