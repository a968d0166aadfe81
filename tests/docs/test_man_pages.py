"""The man pages are current, and `man` finds them in an environment that has pyrun installed."""

import os
import shutil
import subprocess
import sys

import pytest

from pyrun.launcher.options.all_flags import FLAGS
from pyrun.launcher.pyorted.man_pages import pages
from pyrun.launcher.pyorted.reference import commands
from support.programs import ROOT


def test_the_pages_are_current():
    committed = {page.name: page.read_text() for page in ROOT.glob("docs/man/*")}
    assert committed == pages(), "Run: make docs"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("man"), reason="man is not installed")
def test_man_shows_them_after_an_install(tmp_path):
    source, prefix = tmp_path / "source", tmp_path / "prefix"
    for folder in "api", "docs", "launcher", "mappers", "orted", "protocol":
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / file, source)
    alone = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--ignore-installed"
    install = [sys.executable, "-m", "pip", "install", *alone, "--prefix", prefix, source]
    subprocess.run(install, check=True, timeout=300)

    def man(name):
        environ = {"PATH": f"{prefix}/bin:{os.defpath}", "MANWIDTH": "200", "LANG": "C.UTF-8"}
        argv = shutil.which("man"), "--warnings", name
        shown = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=60)
        assert (shown.returncode, shown.stderr) == (0, "")
        return " ".join(shown.stdout.split())

    text = man("pyrun")
    assert [flag.names[0] for flag in FLAGS if " ".join(flag.help.split()) not in text] == []
    text = man("pyorted")
    assert [command.name for command in commands() if command.usage not in text] == []
