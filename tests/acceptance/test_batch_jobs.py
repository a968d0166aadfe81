"""Real programs in a batch job on two hosts, with their output in a file."""

import json
import re
import shutil

import pytest

from support.batch import Batch
from support.needs import need_program
from support.programs import EXAMPLES, ROOT
from support.sweeps import JOURNAL, cases_of, recorded
from support.waiting import until

PATIENCE = 400
MELT = """
units lj
lattice fcc 0.8442
region box block 0 8 0 8 0 8
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 3.0 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix 1 all nve
thermo 10
run 250
"""


@pytest.fixture
def site(slurm):
    yield slurm
    slurm.run("head", "scancel", "--user=root")
    until(lambda: not slurm.run("head", "squeue", "-h"), "an empty queue")


def thermo(log):
    return re.findall(r"^ +\d+0?(?: +\S+){5} *$", log, re.MULTILINE)


def test_lammps_gives_the_result_that_its_own_mpirun_gives(slurm):
    solver = f"{need_program('lmp')} -in in.melt -log none"
    mpirun = f"{need_program('mpirun.openmpi')} --allow-run-as-root --bind-to none"
    (slurm.pyrun.cwd / "in.melt").write_text(MELT)
    logs = []
    for name, launcher in ("own", mpirun), ("ours", slurm.pyrun.line()):
        batch = Batch(slurm.pyrun, ["-N2", "-n2"], f"{launcher} {solver}; echo status $?", name)
        logs.append(batch.until_output("status", timeout=PATIENCE))
    own, ours = logs
    assert len(thermo(ours)) == 26 and thermo(ours) == thermo(own)
    assert "with 2 MPI tasks" in ours
    assert re.search(r"Total wall time.*\nstatus 0\n\Z", ours)


def test_the_manuals_script_saves_is_requeued_and_gets_the_right_result(site, torch_python):
    pyrun, cwd = site.pyrun, site.pyrun.cwd
    shutil.copy(EXAMPLES / "preemptible.py", cwd)
    text = re.search(r"```bash\n(.*?)```", (ROOT / "docs/batch.md").read_text(), re.DOTALL)[1]
    (cwd / "job").write_text(text.replace("pyrun python", f"pyrun {torch_python}"))
    (cwd / "log").touch()
    read = (cwd / "log").read_text
    submitted = pyrun.run("sbatch", "--parsable", "-o", "log", "job", env={"STEP_TIME": 0.15})
    job = submitted.expect(0).stdout.strip()
    until(lambda: "Step 3\n" in read(), "the first steps", seen=read, timeout=PATIENCE)

    # Slurm sends the signal at its next look at the clock. A requeued job would wait 2 minutes;
    # started at once, it would be refused for its revoked credential.
    site.run("head", "scontrol", "update", f"jobid={job}", "endtime=now+115")
    queued = "squeue", "-h", "-j", job, "-o", "%T"
    until(lambda: "PENDING" in site.run("head", *queued), "a requeue", seen=read, timeout=PATIENCE)
    site.run("head", "scontrol", "update", f"jobid={job}", "timelimit=240", "starttime=now+5")
    until(lambda: not site.run("head", "squeue", "-h"), "the end", seen=read, timeout=PATIENCE)

    log = read()
    assert sorted(re.findall(r"Rank (\d) got SIGUSR1", log)) == ["0", "1"]
    assert re.findall(r"^Step (\d+)$", log, re.MULTILINE) == list(map(str, range(300)))
    assert 3 < int(*re.findall(r"Saved at step (\d+)", log)) < 300
    (cwd / "straight").mkdir()
    line = "-np", 2, torch_python, cwd / "preemptible.py", 300, 0
    straight = pyrun.ok(line, cwd=cwd / "straight", timeout=PATIENCE).stdout
    assert straight.splitlines()[-1].startswith("Result") and straight.splitlines()[-1] in log


def test_200_lammps_cases_are_cancelled_twice_lose_a_node_and_each_gives_one_result(site):
    pyrun, journal, lmp = site.pyrun, site.pyrun.cwd / JOURNAL, need_program("lmp")
    deck = MELT.replace("87287", "${seed}").replace("0 8", "0 4").replace("run 250", "run 50")
    deck += 'print """{"energy": $(pe:%.8f), "seed": ${seed}}""" file ${result}\n'
    (pyrun.cwd / "in.melt").write_text("variable result getenv PYRUN_RESULT\n" + deck)
    solver = lmp, "-in", pyrun.cwd / "in.melt", "-var", "seed"
    sweep = "--journal", JOURNAL, "--resume", "--sweep", "seed=1..200", "--wdir", "runs/{case}"
    text = f"{pyrun.line(sweep, '-n', 2, solver, '{seed}')}; echo status $?"

    def run_until(count, name):
        batch = Batch(pyrun, ["-N3", "--ntasks-per-node=2", "--no-kill"], text, name)
        read = batch.output.read_text
        until(
            lambda: len(recorded(journal)) >= count, f"{count} cases", seen=read, timeout=PATIENCE
        )
        return batch

    for count, how in (30, []), (70, ["--signal=KILL"]):
        site.run("head", "scancel", *how, run_until(count, f"cancelled-{count}").id)
        until(lambda: not site.run("head", "squeue", "-h"), "the job's end", timeout=PATIENCE)
        assert len(recorded(journal)) < 150
    last = run_until(110, "last")
    site.crash("node03")
    log = last.until_output("status", timeout=PATIENCE)
    site.heal("node03")  # Slurm keeps the job until then.
    assert log.endswith("status 0\n") and "node03" in log, log

    assert sorted(recorded(journal)) == sorted(f"seed-{n + 1}" for n in range(200))
    cases = cases_of(pyrun)
    assert [case["result"]["seed"] for case in cases] == list(range(1, 201))
    assert len({case["result"]["energy"] for case in cases}) == 200
    for seed in 1, 200:
        pyrun.run(solver, seed, env={"PYRUN_RESULT": "alone.json"}).expect(0)
        alone = json.loads((pyrun.cwd / "alone.json").read_text())
        assert cases[seed - 1]["result"] == pytest.approx(alone)
