"""The commands, programs and links of the README and docs/ work as they are written."""

import re
import shlex
import sys
from importlib.util import find_spec

import pytest

from pyrun.launcher.options.command_line import parse
from support.programs import EXAMPLES, ROOT, script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAUNCHES = ("pyrun ", "pyorted ", "salloc ")


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in found if re.fullmatch(language, kind)]


def launches(block):
    return [line for line in block.splitlines() if line.startswith(LAUNCHES)]


def transcripts(page):
    """Each `$ pyrun` command, with the output that the page shows for it."""
    shown = re.compile(r"^\$ pyrun (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
    return [found for block in blocks(page, "console|") for found in shown.findall(block)]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture
def users_files(tmp_path):
    """What the pages' commands name. The programs do nothing, and the modules are empty."""
    script(tmp_path / "solver", "true")
    (tmp_path / "hosts").write_text("node01 slots=4\nnode02 slots=4\n")
    (tmp_path / "examples").symlink_to(EXAMPLES)
    (tmp_path / "scipy").mkdir()
    modules = "train", "trainer", "analyse", "numpy", "pandas", "torch", "scipy/linalg"
    for name in "in.dat", *(f"{module}.py" for module in modules):
        (tmp_path / name).touch()


@each(page for page in PAGES if any(map(launches, blocks(page, "sh"))))
def test_the_commands_run(page, slurm, users_files, tmp_path):
    home = {"HOME": tmp_path}
    for block in blocks(page, "sh"):
        services = []
        for line in launches(block):
            host = "node01" if "--join" in line else "head"
            runner = slurm.pyrun.under(slurm.enter(host))
            command = runner.spawn("bash", "-c", f"exec {line}", env=home)
            if line.startswith("pyorted serve"):
                command.until_output("Joined|ready", stream="stderr")
                services.append(command)
            else:
                command.finished().expect(0)
        for service in reversed(services):
            service.process.terminate()
            service.finished().expect(0)


@each(page for page in PAGES if transcripts(page))
def test_the_transcripts_have_valid_options_and_show_the_real_maps(page, pyrun):
    for line, shown in transcripts(page):
        words = shlex.split(line)
        if "--dry-run" not in words:
            assert parse(words, {}).spec.apps
        elif find_spec("pyhwloc"):  # For --topology.
            assert pyrun.ok(words).stdout == shown


@pytest.mark.parametrize(
    ("name", "ranks"), [("python-api.md", None), ("rank-api.md", 4), ("registry.md", 4)]
)
def test_the_programs_run(pyrun, tmp_path, name, ranks):
    (tmp_path / "program.py").write_text("".join(blocks(ROOT / "docs" / name, "python")))
    launcher = pyrun.argv("-np", ranks) if ranks else sys.executable
    pyrun.run(launcher, "program.py").expect(0)


@each(PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
