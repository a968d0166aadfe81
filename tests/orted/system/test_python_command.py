"""Python command lines, as the hook, --preload and --check read them."""

import pytest

from pyrun.orted.system.python_command import parse


@pytest.mark.parametrize(
    ("words", "options", "switches", "program"),
    [
        ("a.py -I", "", "", ["", "a.py", "-I"]),
        ("-uEm tool -c", "-u -E", "-u -E", ["-m", "tool", "-c"]),
        ("-cpass x", "", "", ["-c", "pass", "x"]),
        ("-W ignore -BXdev a", "-W ignore -B -X dev", "-B", ["", "a"]),
        ("--check-hash-based-pycs never -- -a", "--check-hash-based-pycs never", "", ["", "-a"]),
        ("-i - a.py", "-i", "-i -", ["", None, "a.py"]),
        ("--version", "--version", "--version", ["", None]),
        ("-m", "", "", ["-m", None]),
    ],
)
def test_a_command_is_taken_apart(words, options, switches, program):
    command = parse(["python", *words.split()])
    assert command.interpreter == ["python", *options.split()]
    assert command.switches == switches.split()
    assert [command.kind, command.target, *command.args] == program
