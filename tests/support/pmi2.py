"""The program of pmi2_checks.c, built with Slurm's own PMI-2 client, and what it prints."""

import subprocess
from pathlib import Path

from .kept import kept
from .needs import need, need_program

SOURCE = Path(__file__).with_name("pmi2_checks.c")


def pmi2_checks():
    need(Path("/usr/include/slurm/pmi2.h").exists(), "libpmi2-0-dev is not installed")
    gcc = [need_program("gcc"), SOURCE, "-lpmi2", "-o"]
    return kept(
        "pmi2_checks", SOURCE.read_text(), lambda path: subprocess.run([*gcc, path], check=True)
    )


def exchange_output(leaders, mapping, apps=None):
    """`leaders` has, for each rank, the first rank of its node."""
    size = len(leaders)
    return [
        f"{rank} of {size} in app {apps[rank] if apps else 0}, "
        f"between {(rank - 1) % size} and {(rank + 1) % size}, led by {leader}, in {mapping}"
        for rank, leader in enumerate(leaders)
    ]
