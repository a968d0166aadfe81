"""--collate and --output-ranks."""

import pytest

from support.programs import shell

TWO_NODES = "--launcher", "local", "-H", "n1:2,n2:2"
# Rank 3's line is held back, and so is all that follows it on any rank.
ONE_DIFFERS = shell("""
    if [ $PYRUN_RANK = 3 ]; then printf 'odd\\nsame\\nend'; else printf 'same\\nend'; fi
    echo warning >&2
""")


def test_equal_output_is_shown_once_under_its_ranks_and_hosts(pyrun):
    result = pyrun.ok(TWO_NODES, "--collate", "--output-dir", "logs", ONE_DIFFERS)
    assert result.stdout == "--- rank 3 on n2 ---\nodd\n--- ranks 0-3 on n[1-2] ---\nsame\nend\n"
    assert result.stderr == "--- ranks 0-3 on n[1-2] ---\nwarning\n"
    assert (pyrun.cwd / "logs/rank.1.stdout").read_text() == "same\nend"


@pytest.mark.parametrize(("flag", "prefix"), [("-l", "[{}] "), ("--tag-output", "[1,{}]<stdout>:")])
def test_a_prefix_holds_the_folded_ranks(pyrun, flag, prefix):
    lines = pyrun.ok("--collate", flag, "-np", 4, ONE_DIFFERS).stdout.splitlines()
    assert lines[:2] == [f"{prefix.format(3)}odd", f"{prefix.format('0-3')}same"]


@pytest.mark.parametrize("printing", ["true", "[ $PYRUN_RANK = 1 ]"], ids=["all", "one"])
def test_collated_output_does_not_wait_for_the_end(pyrun, printing):
    job = pyrun.start("--collate", "-np", 2, shell(f"{printing} && echo step; exec sleep 600"))
    assert job.until_output("^step$") == ["step"]
    assert job.running


def test_collated_output_comes_before_the_report(pyrun):
    program = shell("[ $PYRUN_RANK = 1 ] && { echo broken >&2; exit 1; }; exec sleep 600")
    lines = pyrun("--collate", "-np", 2, program).expect(1).stderr.splitlines()
    assert lines[1] == "broken" and lines[2].startswith("pyrun: rank 1")


def test_collating_loses_nothing_of_more_than_it_can_hold(pyrun):
    program = shell('[ $PYRUN_RANK = 0 ] || exit 0; yes "$(seq -s, 100)" | head -n 70000')
    lines = pyrun.ok("--collate", "-np", 2, program).stdout.splitlines()
    assert len(lines) == 70001 and len(set(lines)) == 2


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_headers_have_colour_on_a_terminal_unless_declined(pyrun, env, coloured):
    screen = pyrun.ok("--collate", "-np", 2, "echo", "a", terminal=(24, 80), env=env).stdout
    assert "ranks 0-1" in screen and ("\x1b[" in screen) == coloured


def test_output_ranks_hides_the_others_from_the_screen_only(pyrun):
    program = shell("echo out $PYRUN_RANK; echo err $PYRUN_RANK >&2; exit $((PYRUN_RANK == 1))")
    flags = "--output-ranks", "0,4-5", "--output-dir", "logs", "--keep-going"
    result = pyrun(flags, "-np", 7, program).expect(1, "| err 1")
    assert result.lines == ["out 0", "out 4", "out 5"]
    assert "err 2" not in result.stderr
    assert (pyrun.cwd / "logs/rank.2.stdout").read_text() == "out 2\n"


def test_output_ranks_that_the_job_lacks_are_pointed_out(pyrun):
    pyrun("--output-ranks", 2, "-np", 2, "echo", "a").expect(0, "the last rank is 1")
