"""What pyrun says about itself."""

import re
from pathlib import Path

import pytest

from pyrun.launcher.options.all_flags import FLAGS
from pyrun.launcher.options.command_line import parse
from pyrun.launcher.options.flags import TOPICS
from pyrun.launcher.options.foreign_flags import REMEDIES
from pyrun.launcher.options.help import EXAMPLES, reference
from pyrun.protocol.version import RELEASE

DOCS = Path(__file__).parents[2] / "docs"
NAMES = {name.lstrip("-") for flag in FLAGS for name in flag.names}


@pytest.fixture
def printed(capfd):
    def printed(*argv, **environ):
        with pytest.raises(SystemExit) as exit:
            parse(argv, environ)
        assert exit.value.code == 0
        return capfd.readouterr().out

    return printed


def test_help_is_short_and_leads_to_the_rest(printed, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = printed("-n", "2", "-h")
    assert len(text.splitlines()) <= 55
    assert max(map(len, text.splitlines())) <= 80
    for words in "pyrun -n 4 ./solver", "salloc", "--nproc-per-node", "--sweep", "--help-all":
        assert words in text


@pytest.mark.parametrize("line", [line for line, _ in EXAMPLES])
def test_the_examples_have_valid_options(line):
    assert parse(line.partition("pyrun ")[2].split(), {}).spec.apps


@pytest.mark.parametrize("words", ["--help-all", "-help_all", "--help-all -h"])
def test_help_all_has_every_flag_under_its_topic(printed, monkeypatch, words):
    monkeypatch.setenv("COLUMNS", "80")
    text = printed(*words.split())
    assert "pyrun -n 4 ./solver" in text
    topics = [topic for topic in TOPICS if any(flag.topic == topic for flag in FLAGS)]
    assert [line[:-1] for line in text.splitlines() if line[:-1] in TOPICS] == topics
    assert [flag.names[0] for flag in FLAGS if flag.names[0] not in text] == []
    assert max(map(len, text.splitlines())) <= 80


def test_the_version_tells_other_tools_to_send_open_mpis_flags(printed):
    text = printed("--version")
    assert text.startswith(f"pyrun {RELEASE}\n")
    assert "Open MPI" in text


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("pyrun -n 2 --tag-o", ["plain,--tag-output"]),
        ("pyrun --start-method fork", ["plain,fork", "plain,forkserver"]),
        ("pyrun --wdir oc", ["dir,oc"]),
        ("pyrun -n 2 ./so", ["file,./so"]),
        ("pyrun prog --tag-o", ["file,--tag-o"]),
        ("pyrun prog : --tag-o", ["plain,--tag-output"]),
    ],
)
def test_the_shell_is_offered_what_may_come_next(printed, monkeypatch, line, offers):
    monkeypatch.setenv("COMP_WORDS", line)
    monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
    assert printed(_PYRUN_COMPLETE="bash_complete").split() == offers


def test_the_reference_is_current():
    assert (DOCS / "options.md").read_text() == reference(FLAGS), "Run: make docs"


def test_advice_is_for_flags_we_lack_and_names_only_flags_we_have():
    assert not NAMES & {name for names in REMEDIES for name in names.split()}
    assert set(re.findall(r" --([a-z][a-z-]+)", " ".join(REMEDIES.values()))) <= NAMES
