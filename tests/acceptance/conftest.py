"""`make acceptance`: slow runs with other people's software, which is installed on first use."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.needs import need_program
from support.runner import DEVELOPERS_ENV

FOLDER = Path(sys.prefix, "acceptance")  # Each interpreter has its own.


def _made(name, *commands):
    """The folder that these commands make. They run again only if they change."""
    stamp = FOLDER / name / ".installed"
    if not stamp.exists() or stamp.read_text() != repr(commands):
        shutil.rmtree(stamp.parent, ignore_errors=True)
        for command in commands:
            subprocess.run(command, env=DEVELOPERS_ENV, check=True)
        stamp.write_text(repr(commands))
    return stamp.parent


def _environment(name, *packages, venv=(sys.executable, "-m", "venv")):
    prefix = FOLDER / name
    return _made(name, [*venv, prefix], [prefix / "bin/pip", "install", "--quiet", *packages])


@pytest.fixture(scope="session")
def environment():
    """`environment(name, *packages)` is the prefix of a virtual environment, kept between runs."""
    return _environment


@pytest.fixture(scope="session")
def torch_python():
    """A Python of our version with PyTorch and JAX, and without pyrun.

    PyTorch is conda-forge's, a tenth the size of PyPI's. NumPy is PyPI's, which has OpenBLAS.
    """
    create = [need_program("micromamba"), "create", "--quiet", "--yes", "--channel", "conda-forge"]
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    conda = _made("conda", [*create, "--prefix", FOLDER / "conda", python, "pytorch-cpu"])
    venv = conda / "bin/python", "-m", "venv", "--system-site-packages"
    return _environment("torch", "--ignore-installed", "numpy", "jax", venv=venv) / "bin/python"
