"""Application files, as people save them."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pyrun.launcher.options.appfile import MAX_APP_FILE
from pyrun.launcher.options.command_line import parse
from pyrun.protocol.errors import LimitError, PyrunError, UsageError

CLEAN = "-n 1 ./coupler --colour=#fff 'é b'\n-n 6 -wdir ocean python model.py\n"
AS_WORDS = [
    *("-n", "1", "./coupler", "--colour=#fff", "é b", ":"),
    *("-n", "6", "-wdir", "ocean", "python", "model.py"),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, *flags):
    Path("apps").write_bytes(content.encode() if isinstance(content, str) else content)
    return parse([*flags, "--app", "apps"], {}).spec


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\N{BYTE ORDER MARK}" + CLEAN,
        "# Kim's run \\\n\n" + CLEAN.replace("\n", "  # it's a note\n \t\n"),
        CLEAN.replace("-n ", "\t-n\t"),
        CLEAN.replace("-n ", "-n\N{NO-BREAK SPACE}"),
        CLEAN.replace(" python", " \\\r\n    python"),
        CLEAN.replace("\n", " :\n", 1),
        CLEAN.replace("\n", " : ", 1),
    ],
)
def test_a_file_means_what_the_command_line_would(text):
    assert read(text) == parse(AS_WORDS, {}).spec


def test_options_on_the_command_line_go_before_the_first_line():
    spec = read("a\n-n 2 b\n", "-x", "K=v", "--timeout", "5", "-n", "3")
    assert [app.env for app in spec.apps] == [{"K": "v"}, {"K": "v"}]
    assert [app.count for app in spec.placement.apps] == [3, 2]
    assert spec.timeout == 5


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("# nothing\n", "names no program"),
        ("a\n\n-n x b\n", "apps, line 3: -n cannot be 'x'"),
        ("a\n-n 2\n", "apps, line 2: There is no program"),
        ("a 'open\n", "apps, line 1: No closing quotation"),
        ("--app other a\n", "contradict"),
        ("--help a\n", "belong on the command line"),
        ("0 ./coupler\n1-6 ./model\n", "--multi-prog"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_fault_is_placed_and_explained(content, words):
    with pytest.raises(UsageError, match=words):
        read(content)


def test_bytes_reach_the_program_whatever_the_locale():
    Path("apps").write_bytes(b"a \xc3\xa9 \xe9\n")
    code = "from pyrun.launcher.options.command_line import parse; "
    code += "print(ascii(parse(['--app', 'apps'])))"
    environ = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    shown = subprocess.check_output([sys.executable, "-c", code], env=environ, text=True)
    assert ascii(["a", "é", "\udce9"]) in shown


def test_programs_come_from_the_file_or_the_command_line_not_both():
    Path("apps").write_text("a\n")
    with pytest.raises(UsageError, match="so does the command line"):
        parse(["-configfile", "apps", "b"], {})


def test_a_huge_file_is_refused():
    with pytest.raises(LimitError):
        read(b"a" * (MAX_APP_FILE + 1))


@settings(suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([bytes([b]) for b in b"a1 \n\r\\'\"#:\xff"] + [b"-n ", b"-x "])))
def test_any_file_gives_programs_or_our_own_error(pieces):
    try:
        spec = read(b"".join(pieces))
    except PyrunError as error:
        assert error.message
    else:
        assert all(app.argv for app in spec.apps)
