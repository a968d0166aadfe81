"""Which launcher a line was written for."""

import shlex

import pytest

from pyrun.launcher.options.command_line import parse
from pyrun.mappers.mapping import dry_run_nodes, map_job
from pyrun.protocol.errors import MappingError, PyrunError
from pyrun.protocol.settings import UniverseSettings
from support.maps import TWO_BY_FOUR, cpus, dry_map, hosts, placement
from support.needs import need_hwloc

IN_SLURM = {
    "SLURM_JOB_NODELIST": "a,b",
    "SLURM_TASKS_PER_NODE": "2(x2)",
    "SLURM_JOB_CPUS_PER_NODE": "4(x2)",
}


@pytest.mark.parametrize(
    ("line", "style"),
    [
        ("pyrun -n 2", "pyrun"),
        ("pyrun --hosts a,b -n 2", "pyrun"),
        ("pyrun --nproc_per_node=2", "torchrun"),
        ("pyrun --standalone --dry-run --preload torch --gpus-per-rank 1", "torchrun"),
        ("/opt/bin/torchrun", "torchrun"),
        ("PET_NPROC_PER_NODE=2 pyrun", "torchrun"),
        ("PET_NPROC_PER_NODE=2 pyrun -n 2", "pyrun"),
        ("pyrun -H a,b --nproc-per-node 2", "pyrun"),
        ("I_MPI_PERHOST=2 mpirun -n 2 --oversubscribe", "pyrun"),
        ("pyrun -H a,b -ppn 2", "pyrun"),
        ("pyrun -hosts a,b -ppn 2 --dry-run", "hydra"),
        ("pyrun -ppn 2 --map-by slot", "pyrun"),
        ("I_MPI_PIN_DOMAIN=core pyrun -n 2", "hydra"),
        ("I_MPI_ROOT=/opt mpirun -n 4 -machinefile nodes", "hydra"),
        ("I_MPI_ROOT=/opt mpirun -n 4 --hostfile nodes", "pyrun"),
        ("I_MPI_HYDRA_BOOTSTRAP=slurm mpirun -n 4 -machinefile nodes", "pyrun"),
        ("pyrun --master_port=29501", "torchrun"),
        ("pyrun --max-restarts 3 --monitor-interval 1", "torchrun"),
        ("pyrun --master-port 29501", "pyrun"),
        ("pyrun -n 2 --master_port 29501", "pyrun"),
        ("pyrun -n 2 -ppn 2 --depth 4", "pals"),
        ("pyrun -m torch.distributed.run", "torchrun"),
        ("pyrun --nnode=1 --nproc 2", "torchrun"),
        ("pyrun -n 2 -m torch.distributed.run", "pyrun"),
        ("pyrun --ntasks 2 --cpu-bind none", "pyrun"),
        ("pyrun --defaults openmpi -ppn 2", "openmpi"),
        ("PYRUN_DEFAULTS=pyrun pyrun -ppn 2", "pyrun"),
    ],
)
def test_a_line_tells_its_style(line, style, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes").write_text("a\nb\n")
    words, environ = shlex.split(line), {}
    if "=" in words[0]:
        environ = dict([words.pop(0).split("=")])
    assert parse([*words[1:], "a.py"], environ, command=words[0]).style == style


def test_a_verbose_run_names_the_style():
    [note] = parse(["-v", "--standalone", "a"], {}).notes
    assert "style of torchrun" in note


def refusal(line, env=None):
    with pytest.raises(PyrunError) as caught:
        dry_map(line, env)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "env", "expected"),
    [
        ("-hosts a,b -n 10", {}, "a b a b a b a b a b"),
        ("-hosts a,b -n 10", {"I_MPI_ROOT": "/opt/intel"}, "a a a a a a a a b b"),
        ("-hosts a,b -n 3", IN_SLURM | {"I_MPI_HYDRA_BOOTSTRAP": "slurm"}, "a b a"),
        ("-hosts a,b -n 3", IN_SLURM | {"I_MPI_ROOT": "/opt/intel"}, "a a b"),
        ("-genv A 1 -n 6", IN_SLURM, "a a b b a a"),
        ("-n 4 --ppn 3 --depth 2", IN_SLURM, "a a a b"),
        ("-H a,b -ppn 2", {}, "a a b b"),
        ("-hosts a,b -ppn 2 -n 3 first : -n 3", {}, "a a b b a a"),
        ("-n 1 -host b first : -genv A 1 -n 2 -host a", {}, "b a a"),
    ],
)
def test_each_style_deals_ranks_in_its_own_way(line, env, expected):
    assert hosts(dry_map(line, env)) == expected


def test_a_count_for_each_node_is_judged_against_the_granted_cpus():
    assert dry_map("-N 4", IN_SLURM).size == 8
    assert dry_map("-N 5 --oversubscribe", IN_SLURM).size == 10
    for line in "-N 5", "--nproc-per-node 5", "-ppn 5":
        assert "--cpus-per-task" in refusal(line, IN_SLURM)
        assert "-n " not in refusal(line, IN_SLURM)


def test_the_cpus_of_a_task_bind_only_when_binding_is_asked_for():
    env = IN_SLURM | {"SLURM_CPUS_PER_TASK": "2"}
    assert cpus(dry_map("", env)) == [None] * 4
    assert cpus(dry_map("--bind-to core", env)) == [[0, 1], [2, 3]] * 2
    assert cpus(dry_map("--bind-to core -N 4", env)) == [[0], [1], [2], [3]] * 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--cpu-bind=cores", [[0, 1], [2, 3]]),
        ("--cpu_bind=cores -n 4", [[0, 1], [2, 3]]),
        ("--cpu-bind=verbose,threads", [[0, 1], [2, 3]]),
        ("--cpu-bind=sockets", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("--cpu-bind=none", [None, None]),
        ("--cpu-bind core --depth 1", [[0], [1]]),
    ],
)
def test_sruns_cpu_bind_gives_a_rank_all_the_cpus_of_its_task(line, expected):
    assert cpus(dry_map(line, IN_SLURM | {"SLURM_CPUS_PER_TASK": "2"})) == expected * 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-n 2 -d 3", [[0, 1, 2], [3, 4, 5]]),
        ("-n 2 -d 2 --cpu-bind none", [None, None]),
        ("-n 2 --cpu-bind numa", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("-n 3 --cpu-bind v,mask:0x3,0xc0", [[0, 1], [6, 7], [0, 1]]),
        ("-n 2 -binding domain=socket", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("-n 2 -genv I_MPI_PIN_DOMAIN [3,c]", [[0, 1], [2, 3]]),
        ("-n 3 -genv I_MPI_PIN_PROCESSOR_LIST 6,1-2", [[6], [1], [2]]),
        ("-n 3 -genv I_MPI_PIN_PROCESSOR_LIST allcores:map=scatter", [[0], [4], [2]]),
        ("-n 1 -genv I_MPI_PIN_DOMAIN 2 -genv I_MPI_PIN_PROCESSOR_EXCLUDE_LIST 0", [[1, 2]]),
        ("-n 1 -genv I_MPI_PIN_DOMAIN core -genv I_MPI_PIN off", [None]),
    ],
)
def test_bindings_of_pals_and_intel_mpi(line, expected):
    assert cpus(dry_map(line)) == expected


def test_a_pinned_job_keeps_off_the_cpus_of_another():
    need_hwloc()

    def beside_core_0(line):
        request = placement(["--topology", TWO_BY_FOUR, *line.split()])
        return map_job(request, [each.replace(used_cpus=(0,)) for each in dry_run_nodes(request)])

    assert cpus(beside_core_0("-ppn 2 -bind-to core")) == [[1], [2]]
    for line in "-ppn 8 -bind-to core", "-ppn 1 -bind-to user:0":
        with pytest.raises(MappingError, match="another job"):
            beside_core_0(line)


def test_hydras_variables_are_obeyed_or_named():
    env = {"I_MPI_JOB_TIMEOUT": "60", "HYDRA_IFACE": "ib0", "MPIEXEC_PORT_RANGE": "5000:5100"}
    env |= {"HYDRA_LAUNCHER_EXTRA_ARGS": "-p 22", "I_MPI_GTOOL": "gdb:0", "HYDRA_BINDING": "core"}
    asked = parse(["-H", "a", "prog"], env)
    settings = asked.settings
    assert (asked.spec.timeout, settings.port_range) == (60, (5000, 5100))
    assert (settings.interfaces, settings.ssh_args) == (["ib0"], ["-p", "22"])
    assert [note.split()[0] for note in asked.notes] == ["I_MPI_GTOOL", "HYDRA_BINDING"]


def test_what_slurm_sets_for_hydra_changes_nothing():
    env = dict.fromkeys(("HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"), "slurm")
    names = "HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"
    asked = parse(["prog"], env | dict.fromkeys(names, "--external-launcher"))
    assert (asked.style, asked.notes, asked.settings) == ("pyrun", [], UniverseSettings())


def test_only_torchruns_lines_may_cut_a_name_short():
    assert "Did you mean --nnodes" in refusal("--nnode 1 -n 2")


def test_one_refusal_names_all_that_is_wrong():
    said = refusal("--prefix /opt --timout 5 -n two --bind-to sky --fanout 0 --stdin all")
    for fact in "5 things", "--prefix", "Did you mean --timeout", "'two'", "'sky'", "--fanout":
        assert fact in said
