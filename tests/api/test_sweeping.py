"""pyrun.sweep, in a program of its own."""

import sys
from textwrap import dedent

import pytest

import pyrun as api
from support.sweeps import JOURNAL, cases_of


def python(code):
    return sys.executable, "-c", dedent(code)


def test_results_come_as_the_cases_end(pyrun):
    program = python("""
        import pathlib, pyrun
        pathlib.Path("train.py").write_text('''if True:
            import os, sys, time
            lr, seed = sys.argv[1:]
            while seed == "1" and not os.path.exists("go"): time.sleep(0.02)
            open(os.environ["PYRUN_RESULT"], "w").write('{"loss": %s}' % lr)
            sys.exit(seed == "1")
        ''')
        cases = {"lr": [1e-3], "seed": range(1, 3)}
        for each in pyrun.sweep(["train.py", "{lr}", "{seed}"], cases, hosts="localhost:2"):
            print(each.case, each.values["lr"], each.returncode, each.result, each.cause)
            open("go", "w")
    """)
    assert pyrun.run(program).expect(0).stdout.splitlines() == [
        "lr-0.001_seed-2 0.001 0 {'loss': 0.001} ",
        "lr-0.001_seed-1 0.001 1 {'loss': 0.001} exited with status 1",
    ]
    pyrun.until_nothing_is_left()


def test_leaving_the_loop_ends_the_cases_and_the_rest_can_be_resumed(pyrun):
    program = python(f"""
        import pyrun
        command = ["sh", "-c", "[ {{i}} = 1 -o -e go ] || exec sleep 600"]
        cases, options = [{{"i": i}} for i in (1, 2, 3)], dict(journal={JOURNAL!r}, resume=True)
        for first in pyrun.sweep(command, cases, **options):
            break
        open("go", "w")
        print(first.case, *sorted(each.case for each in pyrun.sweep(command, cases, **options)))
    """)
    assert pyrun.run(program).expect(0).stdout == "i-1 i-2 i-3\n"
    assert len(cases_of(pyrun)) == 3


def test_a_forked_child_that_exits_leaves_the_sweep_running(pyrun):
    program = python("""
        import os, sys, pyrun
        def main():
            command = ["sh", "-c", "until [ {i} = 1 -o -e go ]; do sleep 0.02; done"]
            for each in pyrun.sweep(command, {"i": [1, 2]}):
                print(each.case, each.returncode, flush=True)
                if not (child := os.fork()):
                    sys.exit()
                os.waitpid(child, 0)
                open("go", "w").close()
        main()
    """)
    assert pyrun.run(program).expect(0).lines == ["i-1 0", "i-2 0"]


def test_a_range_may_have_any_name_that_a_list_may_and_a_flag_any_truth_value(pyrun):
    program = python("""
        import pyrun
        print(*sorted(each.case for each in pyrun.sweep(["true"], {"a b": range(2)}, resume=1)))
    """)
    assert pyrun.run(program).expect(0).stdout == "a_b-0 a_b-1\n"


def test_the_heads_notices_are_shown(pyrun):
    program = python("import pyrun; list(pyrun.sweep(['true'], {'a': [1]}))")
    pyrun.run(program).expect(0)
    pyrun.run(program).expect(0, "earlier")


@pytest.mark.parametrize(
    "wrong",
    [
        *({"cases": cases} for cases in (5, [1], {1: [1]}, [{1: 1}], {"a": ["\ud800"]})),
        *({"max_failures": count} for count in ("3", 1.5, -1)),
        *({"np": count} for count in ("many", "{b}")),
        *({name: path} for name in ("journal", "output_dir") for path in (5, "a\0b")),
        {"cases": {"a": {0: 1.5, 1: 2.5}}},
        {"command": 5},
        {"timeout": 10**400},
        {"fanout": float("inf")},
        {"ssh_args": ["\ud800"]},
    ],
    ids=lambda wrong: ascii(wrong)[:40],
)
def test_a_wrong_argument_is_refused_before_anything_starts(wrong):
    with pytest.raises(api.UsageError):
        api.sweep(**{"command": ["true"], "cases": {"a": [1]}} | wrong)


def test_input_that_cannot_be_encoded_is_refused():
    with pytest.raises(api.UsageError, match="surrogate"):
        api.run(["true"], input="\ud800")


def test_a_data_frame_gives_a_case_for_each_row(pyrun):
    program = python("""
        import pyrun
        class Frame:
            columns = ["a", "b"]
            def __iter__(self): return iter(self.columns)
            def to_dict(self, orient): return {"records": [dict(a=1, b=2), dict(a=3, b=4)]}[orient]
        print(*sorted(each.case for each in pyrun.sweep(["true"], Frame())))
    """)
    assert pyrun.run(program).expect(0).stdout == "a-1_b-2 a-3_b-4\n"


def test_a_sweep_over_a_set_can_be_resumed(pyrun):
    program = python("""
        import pyrun
        print(len(list(pyrun.sweep(["true"], {"a": set("abcd")}, resume=True))))
    """)
    runs = [pyrun.run(program, env={"PYTHONHASHSEED": seed}).expect(0) for seed in "12"]
    assert [(each.stdout, each.stderr) for each in runs] == [("4\n", ""), ("0\n", "")]


def test_a_sweep_that_nobody_loops_over_says_so(pyrun):
    pyrun.run(python("import pyrun; kept = pyrun.sweep(['true'], {'a': [1]})")).expect(0, "list()")
