"""pyrun --sweep and pyorted results. For a sweep that is cut off, see test_sweep_journal.py."""

import csv
import io
import json
import math
import os
import signal

import pytest

from support.mpi_checks import CHECKS, QUICK, sum_of
from support.programs import python, script, shell
from support.sweeps import JOURNAL, cases_of, lines_of, output_of
from support.universes import pretend, resident


@pytest.fixture
def sweep(pyrun):
    return pyrun.using("--journal", JOURNAL)


def test_sweeps_multiply_and_fill_arguments_variables_and_directories(sweep):
    (sweep.cwd / "cases.csv").write_text("mesh,ranks\nfine,2\ncoarse,1\n")
    program = script(sweep.cwd / "solver", 'echo "$@" $A $PYRUN_CASE_SEED $WORLD_SIZE ${PWD##*/}')
    tables = "--sweep", "cases.csv", "--sweep", "seed=08..09"
    filled = "-n", "{ranks}", "-x", "A={mesh}!", "--wdir", "runs/{case}", "--oversubscribe"
    sweep.ok(tables, filled, f"./{program.name}", "{mesh}", "{other}", "{}").expect(0, "4 cases")
    for mesh, ranks in ("fine", 2), ("coarse", 1):
        for seed in "08", "09":
            case = f"mesh-{mesh}_ranks-{ranks}_seed-{seed}"
            said = f"{mesh} {{other}} {{}} {mesh}! {seed} {ranks} {case}\n"
            assert [output_of(sweep, case, rank) for rank in range(ranks)] == [said] * ranks
    sweep.until_nothing_is_left()


ODD = [
    "$(touch pwned)",
    "a b",
    "",
    "1.10",
    "007",
    'say "x", y',
    "two\nlines",
    "{v}",
    "é/../ü",
    "-n",
]


def test_values_stay_text_exactly_as_typed(sweep):
    with open(sweep.cwd / "odd.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "v"), *enumerate(ODD)])
    sweep.ok("--sweep", "odd.csv", "printf", "[%s]", "{v}")
    found = [output_of(sweep, case["case"]) for case in cases_of(sweep)]
    assert found == [f"[{value}]" for value in ODD]
    assert not (sweep.cwd / "pwned").exists()
    sweep("--sweep", "odd.csv", shell("echo {v}")).expect(125, '"$PYRUN_CASE_V"')


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["-Eec", "-c -e", "-c --", "-euco pipefail", "-c -O extglob +x", "-o pipefail -c"]
)
def test_a_shells_script_is_found_among_its_options(sweep, flags):
    line = "--dry-run", "--sweep", "v=a;b", "bash", flags.split()
    sweep(line, "echo {v}").expect(125, '"$PYRUN_CASE_V"')
    sweep.ok(line, 'echo "$1"', "bash", "{v}")


def test_half_a_surrogate_pair_in_a_table_is_refused(sweep):
    (sweep.cwd / "t.jsonl").write_text(r'{"a": "\ud800"}')
    sweep("--sweep", "t.jsonl", "true").expect(125, "t.jsonl", "surrogate")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, data",
    [
        ("t.csv", b"\xef\xbb\xbfa,b\r\n1,x y\r\n2,z\r\n"),
        ("t.csv", b"a;b;\n1;x y;\n;;\n2;z;"),
        ("t.csv", b'sep=;\n"a";"b"\n"1";"x y"\n"2";"z"\n'),
        ("t.csv", b"\n\nb, a\nz, 2\nx y, 1\n"),
        ("t.tsv", b"a\tb\r1\tx y\r2\tz\r"),
        ("t.jsonl", b'{"a": 1, "b": "x y"}\n\n{"b": "z", "a": 2}\n'),
    ],
)
def test_a_table_as_people_save_it_gives_the_cases_of_a_clean_one(pyrun, name, data):
    (pyrun.cwd / "clean.csv").write_text("a,b\n1,x y\n2,z\n")
    (pyrun.cwd / name).write_bytes(data)
    clean, found = (
        pyrun.ok("--sweep", each, "--dry-run", "echo", "{a}", "{b}").lines
        for each in ("clean.csv", name)
    )
    assert found == clean and clean[1] == "a-2_b-z: -n 1 echo 2 z"


@pytest.mark.parametrize(
    "table, line, fact",
    [
        ("a,b\n1\n", "true", "Line 2 of t.csv has 1 cell"),
        ("My cases\na,b\n1,2\n", "true", "with nothing above them"),
        ("a,A\n1,2\n", "true", "PYRUN_CASE_A"),
        (",a\n0,x\n", "true", "index=False"),
        ('[{"a": 1}]', "true", "JSON array"),
        ("a\n1\n", "--sweep b=1..3,7 true", "no range of whole numbers"),
        ("a\n", "true", "has no cases"),
        ("a\nx\n../x\n", "--wdir runs/{a} true", "'../x' would lead out"),
        ("a\nx\n/etc\n", "--output-dir {a} true", "'/etc' would lead out"),
        ("a\n1\nmany\n", "-n {a} true", "-n would be 'many'"),
        ("a\n1\n", "--sweep b=1..99999999 true", "the most is 10,000,000"),
        ("a\n1\n", "--sweep b=0.1..0.5 true", "no range of whole numbers"),
        ("a\n1\n", "--tag-output true", "does not go with --sweep"),
        ("a\n1\n", "--journal t.csv true", "not the journal of a sweep"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_case_starts(pyrun, table, line, fact):
    (pyrun.cwd / "t.csv").write_text(table)
    pyrun("--sweep", "t.csv", line.split()).expect(125, fact)
    assert os.listdir(pyrun.cwd) == ["t.csv"] and (pyrun.cwd / "t.csv").read_text() == table


def test_a_row_of_totals_and_a_misspelt_name_are_pointed_out(pyrun):
    (pyrun.cwd / "t.csv").write_text("Mesh,steps\na,1\nTotal,1\n")
    pyrun("--sweep", "t.csv", "--dry-run", "echo", "{mesh}").expect(0, "totals", "mean {Mesh}?")


def test_equal_rows_are_numbered(pyrun):
    found = pyrun.ok("--sweep", "a=x,y,x", "--dry-run", "true").stdout
    assert [line.split(":")[0] for line in found.splitlines()] == ["a-x", "a-y", "a-x_2"]


@pytest.mark.slow
def test_each_case_is_an_mpi_job(sweep, mpi):
    line = pretend("a:2,b:2"), "--sweep", "n=1..4", "-n", "{n}", mpi.compile(CHECKS), "allreduce"
    sweep.ok(line, env=QUICK)
    assert [output_of(sweep, f"n-{n}") for n in range(1, 5)] == list(map(sum_of, range(1, 5)))
    assert [case["hosts"] in ("a", "b") for case in cases_of(sweep)] == [True, True, False, False]


def test_cases_share_the_slots_and_never_exceed_them(sweep):
    job = sweep.start(
        pretend("a:2,b:1"), "--sweep", "i=1..6", shell("touch began.{i}; read x < fifo || :")
    )
    os.mkfifo(sweep.cwd / "fifo")
    job.until(lambda: len(list(sweep.cwd.glob("began.*"))) >= 3)
    listed = json.loads(sweep.pyorted("ps", job.pid, "--json").expect(0).stdout)["jobs"]
    assert sorted(each["hosts"] for each in listed if each["state"] != "queued") == ["a", "a", "b"]
    writer = os.open(sweep.cwd / "fifo", os.O_RDWR)
    os.write(writer, b"\n" * 6)
    job.finished().expect(0, "6 cases")
    os.close(writer)


def test_running_cases_have_gpus_of_their_own(sweep):
    program = shell(
        'touch "on.$CUDA_VISIBLE_DEVICES"; until [ -e on.0,1 -a -e on.2,3 ]; do sleep 0.02; done'
    )
    line = "--sweep", "i=1..4", "--nproc-per-node", 2, "--gpus-per-node", 2, "--no-python", program
    sweep.ok("-H", "localhost:8", line, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert sorted(each.name for each in sweep.cwd.glob("on.*")) == ["on.0,1", "on.2,3"]


@pytest.mark.slow
def test_failures_are_folded_by_cause_and_can_be_retried(sweep):
    program = python("""
        i = int(os.environ["PYRUN_CASE_I"])
        if not os.path.exists("mended"):
            if i % 3 == 0: raise ValueError(f"no convergence after {i} steps")
            if i == 7: wait()
        open("ran", "a").write(f"{i}\\n")
    """)
    line = "--sweep", "i=1..9", "--timeout", 5, program
    result = sweep(line).expect(1, "5 succeeded", "4 failed", "3 cases", "--retry-failed")
    result.expect(1, "The case i-3 failed", "ValueError: no convergence", "i-6, i-9", "i-7")
    assert [case["case"] for case in cases_of(sweep, "--failed")] == ["i-3", "i-6", "i-7", "i-9"]
    (sweep.cwd / "mended").touch()
    sweep("--resume", line).expect(1, "4 failed")
    sweep.ok("--retry-failed", line)
    assert sorted(lines_of(sweep, "ran")) == list("123456789")
    assert [case["status"] for case in cases_of(sweep)] == [0] * 9


def test_a_case_has_its_own_restarts(sweep):
    sweep.ok("--sweep", "i=1,2", "--max-restarts", 1, shell("echo try; ! mkdir {i} 2> /dev/null"))
    assert [case["restarts"] for case in cases_of(sweep)] == [1, 1]
    assert output_of(sweep, "i-1").count("try\n") == 2


def test_max_failures_starts_no_further_case(sweep):
    line = "-H", "localhost:1", "--sweep", "i=1..50", "--max-failures", 2, "false"
    sweep(line).expect(1, "--max-failures 2", "48 left")
    assert len(cases_of(sweep)) == 2


def test_a_missing_program_fails_its_cases_with_the_cause(sweep):
    sweep("--sweep", "i=1..3", "no-such-solver").expect(1, "no-such-solver", "3 failed")


def test_a_case_that_can_never_fit_fails_alone(sweep):
    sweep(pretend("a:2"), "--sweep", "n=1,9,2", "-n", "{n}", "true").expect(1, "n-9", "2 succeeded")


def test_a_terminal_shows_progress(sweep):
    program = shell("[ {i} = 1 ] || until [ -e go ]; do sleep 0.02; done")
    job = sweep.start("--sweep", "i=1..2", program, terminal=(24, 80))
    job.until_output(r"\[#{12}-{12}\] 1/2, 1 running, 0:00:\d\d left")
    (sweep.cwd / "go").touch()
    job.finished().expect(0)


def test_results_have_the_cases_own_columns_and_are_safe_in_a_sheet(sweep):
    program = python("""
        import json
        with open(os.environ["PYRUN_RESULT"], "w") as file:
            v = sys.argv[1]
            file.write("oops" if v == "bad" else json.dumps({"loss": float("nan"), "note": v}))
    """)
    sweep.ok("--sweep", "v==1+1,-2.5,bad", program, "{v}").expect(0, "PYRUN_RESULT")
    table = sweep.pyorted("results", JOURNAL).expect(0).stdout.splitlines()
    assert table[0].split() == ["v", "loss", "note", "STATUS", "SECONDS", "MEMORY", "CAUSE"]
    rows = list(csv.DictReader(io.StringIO(sweep.pyorted("results", JOURNAL, "--csv").stdout)))
    assert [(row["v"], row["note"]) for row in rows] == [("-2.5",) * 2, ("'=1+1",) * 2, ("bad", "")]
    assert rows[0]["loss"] == "NaN" and int(rows[0]["peak_memory"]) > 1 << 20
    assert "not a JSON object: oops" in rows[2]["cause"]


@pytest.mark.slow
def test_a_sweep_runs_in_a_resident_universe_and_ends_with_its_client(sweep):
    with resident(sweep, *pretend("a:1,b:1")) as universe:
        universe.pyrun.ok("--sweep", "i=1..5", "true")
        job = universe.pyrun.start("--sweep", "i=1..5", shell("touch began; exec sleep 600"))
        job.until((sweep.cwd / "began").exists)
        job.send_signal(signal.SIGKILL)
        job.until(lambda: not universe.json("ps")["jobs"])
        assert cases_of(sweep) == []


def test_a_narrow_terminal_cuts_no_number_short_and_csv_keeps_all_of_it(sweep):
    result = dict.fromkeys("bcdef", 1.2345678901234567e-12) | {"g": -math.inf, "t": "x" * 90}
    program = shell(f"echo '{json.dumps(result)}' > $PYRUN_RESULT")
    sweep.ok("--sweep", "a=-123456789012.", program)
    shown = sweep.spawn(["pyorted", "results", JOURNAL], terminal=(24, 60)).finished().stdout
    assert shown.count("1.23457e-12") == 5 and "-123456789012. " in shown and "x..." in shown
    (row,) = csv.DictReader(io.StringIO(sweep.pyorted("results", JOURNAL, "--csv").stdout))
    assert [float(row[name]) for name in "abg"] == [-123456789012, result["b"], -math.inf]


@pytest.mark.parametrize(
    "line, status, fact",
    [
        (["t.csv", "echo", "{a}"], 0, "1,5, which keeps its comma"),
        (["a=1\n2\n3", "echo", "{a}"], 0, "only one value"),
        (["a=*.dat", "echo", "{a}"], 0, "only one value"),
        (["a=1,2", "echo", "{}"], 0, "write {a}"),
        (["a=1,2", "echo", "out.{1}"], 0, "write {a}"),
        (["a=1", "a=2", "echo", "{a}"], 125, "without braces"),
        (["a=1,2", "echo {a}"], 125, "Leave out the quotes"),
    ],
)
def test_habits_from_shells_and_sheets_are_pointed_out(pyrun, line, status, fact):
    (pyrun.cwd / "t.csv").write_text("a;b\n1,5;x\n")
    pyrun("--dry-run", "--sweep", line).expect(status, fact)


def test_sound_values_and_programs_get_no_remark(pyrun):
    (pyrun.cwd / "t.csv").write_text('a\n"x, y"\n')
    script(pyrun.cwd / "echo it", "true")
    line = "--dry-run", "--sweep", "t.csv", "--sweep", "b=1,5", "./echo it", "{a}", "{}"
    assert pyrun.ok(line).stderr == ""
