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
    """Each `$ pyrun` command: the hardware that it was run on, if that matters, and its output."""
    hardware = r"(?:<!-- topology: (.*) -->\n```console\n)?"
    return re.findall(hardware + r"^\$ pyrun (.*)\n((?:(?!\$ |```).*\n)*)", page.read_text(), re.M)


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture
def users_files(tmp_path):
    """What the pages' commands name. The programs do nothing, and the modules are empty."""
    script(tmp_path / "solver", "true")
    (tmp_path / "hosts").write_text("node01 slots=4\nnode02 slots=4\n")
    (tmp_path / "cases.csv").write_text("mesh\ncoarse.msh\nfine.msh\n")
    (tmp_path / "examples").symlink_to(EXAMPLES)
    (tmp_path / "scipy").mkdir()
    (tmp_path / "mesh").mkdir()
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
def test_the_transcripts_have_valid_options_and_show_the_real_maps(
    page, pyrun, users_files, monkeypatch
):
    monkeypatch.chdir(pyrun.cwd)
    for topology, line, shown in transcripts(page):
        words = shlex.split(line, comments=True)
        assert "--topology" not in words, "It needs pyhwloc, which not every install has."
        if "--dry-run" not in words:
            assert parse(words, {}).spec.apps
        elif not topology:
            assert pyrun.ok(words).stdout == shown
        else:
            pyrun.ok(words)
            if find_spec("pyhwloc"):
                assert pyrun.ok("--topology", topology, words).stdout == shown


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("python-api.md", None), ("sweeps.md", None), ("rank-api.md", 4), ("registry.md", 4)],
)
@pytest.mark.slow
def test_the_programs_run(pyrun, tmp_path, name, ranks):
    (tmp_path / "program.py").write_text("".join(blocks(ROOT / "docs" / name, "python")))
    launcher = pyrun.argv("-np", ranks) if ranks else sys.executable
    pyrun.run(launcher, "program.py").expect(0)


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_pages_that_the_source_names_exist():
    folders = "api", "examples", "launcher", "mappers", "orted", "protocol"
    texts = (file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py"))
    named = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert named and [page for page in named if not (ROOT / page).exists()] == []
