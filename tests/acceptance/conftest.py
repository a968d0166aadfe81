"""`make acceptance`: slow runs with other people's software, which is installed on first use."""

import subprocess
import sys

import pytest

from support.programs import ROOT

FOLDER = ROOT / "build/acceptance"


def _environment(name, *packages, python=sys.executable):
    prefix = FOLDER / name
    stamp = prefix / ".installed"
    if not stamp.exists() or stamp.read_text() != repr(packages):
        subprocess.run([python, "-m", "venv", "--clear", prefix], check=True)
        subprocess.run([prefix / "bin/pip", "install", "--quiet", *packages], check=True)
        stamp.write_text(repr(packages))
    return prefix


@pytest.fixture(scope="session")
def environment():
    """`environment(name, *packages)` is the prefix of a virtual environment, kept between runs."""
    return _environment
