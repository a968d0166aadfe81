"""`make acceptance`: slow runs with other people's software, which is installed on first use."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.needs import need_program
from support.runner import DEVELOPERS_ENV

FOLDER = Path(sys.prefix, "acceptance").resolve()  # Each interpreter has its own.
PYTHON = Path(sys.executable).resolve()
FRAMEWORKS = ("jax", "lightning", "accelerate", "transformers", "pandas", "scikit-learn")


def _made(name, *commands):
    """The folder that these commands make. They run again only if they change."""
    stamp = FOLDER / name / ".installed"
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another worker may be making it.
        if not stamp.exists() or stamp.read_text() != repr(commands):
            shutil.rmtree(stamp.parent, ignore_errors=True)
            for command in commands:
                subprocess.run(command, env=DEVELOPERS_ENV, check=True)
            stamp.write_text(repr(commands))
    return stamp.parent


def _environment(name, *packages, venv=(PYTHON, "-m", "venv")):
    prefix = FOLDER / name
    return _made(name, [*venv, prefix], [prefix / "bin/pip", "install", "--quiet", *packages])


@pytest.fixture(scope="session")
def environment():
    """`environment(name, *packages)` is the prefix of a virtual environment, kept between runs."""
    return _environment


@pytest.fixture(scope="session")
def torch_python():
    """A Python of our version with PyTorch and the FRAMEWORKS, and without pyrun.

    PyTorch is conda-forge's, a tenth the size of PyPI's. NumPy is PyPI's, which has OpenBLAS.
    """
    create = [need_program("micromamba"), "create", "--quiet", "--yes", "--channel", "conda-forge"]
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    conda = _made("conda", [*create, "--prefix", FOLDER / "conda", python, "pytorch-cpu"])
    venv = conda / "bin/python", "-m", "venv", "--system-site-packages"
    prefix = FOLDER / "torch"
    install = [prefix / "bin/pip", "install", "--quiet"]
    commands = [*install, "--ignore-installed", "numpy"], [*install, *FRAMEWORKS]
    return _made("torch", [*venv, prefix], *commands) / "bin/python"


@pytest.fixture(scope="session")
def pmix_6():
    """The folder of a libpmix that is newer than any released Open MPI's."""
    create = [need_program("micromamba"), "create", "--quiet", "--yes", "--channel", "conda-forge"]
    return _made("pmix6", [*create, "--prefix", FOLDER / "pmix6", "libpmix=6"]) / "lib"
