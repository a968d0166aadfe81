"""What the recorded cases leave out: our own defaults, other launchers' flags, rank files, GPUs."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrun.mappers.machine import read_topology
from pyrun.mappers.mapping import dry_run_nodes, needs_topology
from pyrun.mappers.rankfile import parse_rankfile
from pyrun.mappers.request import AppPlacementOptions, PlacementOptions, read_placement
from pyrun.protocol.errors import LimitError, MappingError, PyrunError, UsageError
from support.maps import TWO_BY_FOUR, cpus, dry_map, dry_run_map, hosts, placement, seats
from support.needs import need_hwloc

# Two packages of two cores. GPUs 0 and 1 are on the second, and 2 and 3 on the first.
GPUS = Path(__file__).with_name("gpus.xml")
thorough = settings(max_examples=300)


@pytest.mark.parametrize("line", ["-n 2", "-H a,b -N 2", "--map-by node", "--bind-to none"])
def test_ranks_are_not_bound_unasked_and_no_topology_is_read(line):
    assert not needs_topology(placement(line))
    assert set(cpus(dry_map(line))) == {None}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--bind-to core", [[0], [1]]),
        ("--map-by package", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("--cpus-per-rank 3", [[0, 1, 2], [4, 5, 6]]),
        ("--cpu-list 2-3", [[2, 3], [2, 3]]),
        ("--cpu-list 5,1 --bind-to cpu-list:ordered", [[5], [1]]),
        ("--defaults openmpi", [[0], [1]]),
        ("-bind-to core:2", [[0, 1], [2, 3]]),
        ("--cpu-bind depth --depth 2", [[0, 1], [2, 3]]),
        ("--map-by socket:PE=2,SPAN", [[0, 1], [4, 5]]),
    ],
)
def test_asking_for_hardware_binds(line, expected):
    assert needs_topology(placement(line))
    assert cpus(dry_map(f"-n 2 {line}")) == expected


def test_binding_to_threads_counts_them_as_cpus():
    assert cpus(dry_map("-n 3 --bind-to hwthread", topology="core:2 pu:2")) == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-H a,b", "a b"),
        ("-H a,b -n 5", "a a a b b"),
        ("-H a:1,b -n 4", "a b b b"),
        ("-H a,b -n 4 --map-by node", "a b a b"),
        ("-hosts a,b -ppn 2 -n 3", "a a b"),
        ("-H a,b -N 2 --map-by slot", "a a b b"),
        ("-H a:4,b:4,c:4 --nnodes 2 -n 3", "a a b"),
        ("-H a,b,c --nnodes=2:2 --nproc_per_node=2", "a a b b"),
        ("-H a,b,c --nnodes 1:2 -N 2", "a a b b"),
        ("-H a,b,c --nnodes 2:8 -N 1", "a b c"),
        ("-H a,b --nnodes 2 -N 2 -n 3", "a a b"),
        ("-H a:2,b:1 -n 1 app :", "a a b"),
    ],
)
def test_hosts_get_their_ranks(line, expected):
    assert hosts(dry_map(line)) == expected


def test_unstated_slots_are_a_limit_only_if_asked():
    assert dry_map("-n 9").size == 9
    for flag in ("--defaults openmpi", "--nooversubscribe"):
        with pytest.raises(MappingError, match=r"9 ranks .* 8 slots"):
            dry_map(f"-n 9 {flag}")


@pytest.mark.parametrize(
    ("line", "facts"),
    [
        ("-H a:2,b:1 -n 4", ["4 ranks", "3 slots on a,b", "-n 3", "--oversubscribe"]),
        ("-n 9 --bind-to core", ["9 ranks", "room for 8", "overload-allowed"]),
        ("--cpus-per-rank 5", ["5 cores", "package", "has 4"]),
        ("-H a,b -N 1 -n 3", ["3 ranks", "makes 2", "-n 2"]),
        ("-H a --nnodes 2", ["2 nodes", "has 1"]),
        ("--map-by l2cache", ["has no l2cache", "l3cache"]),
        ("--map-by PE-LIST", ["lacks its CPUs"]),
        ("--cpu-list 8", ["core 8", "has 8"]),
        ("--cpu-list 3-4", ["several packages", "ORDERED"]),
        ("-n 70000 --map-by core", ["70,000", "65,536"]),
        ("-H n[1-200]:99999", ["19,999,800", "16,777,216"]),
        ("--map-by s", ["slot or socket or seq"]),
        ("--bynode --map-by slot", ["--map-by and --bynode"]),
        ("-N 2 --map-by package", ["--map-by 'package' and -N '2'", "ppr:N:package"]),
        ("-N 2 --map-by node", ["--rank-by node"]),
        ("-map-by core:4", ["--cpus-per-rank 4"]),
        ("--map-by sockt", ["'sockt' is not known", "package"]),
        ("--oversubscribe --map-by :NOOVERSUBSCRIBE", ["contradict"]),
        ("--map-by :PE=1 --bind-to package", ["PE=1", "--bind-to package"]),
        ("--cpu-bind=rank", ["depth", "list:"]),
        ("-H a --nnodes 2:4", ["at least 2 nodes", "has 1"]),
        ("--nnodes 4:2", ["at least 4", "at most 2"]),
        ("--nnodes 1:", ["MIN:MAX"]),
        ("-H a,b --nnodes 2 --nproc-per-node 2 -n 2", ["make 4 ranks", "for 2", "Leave out -n"]),
        ("--gpus-per-node 2", ["asks for 2", "has 0 GPUs"]),
        ("--gpus-per-node 2 --gpus-per-rank 1", ["Keep --gpus-per-node"]),
        ("--json", ["--dry-run"]),
        ("app :", ["2 programs", "-n"]),
    ],
)
def test_a_refusal_gives_the_numbers_and_the_way_out(line, facts):
    with pytest.raises(PyrunError) as refusal:
        dry_map(line)
    for fact in facts:
        assert fact in str(refusal.value)


def test_sruns_node_count_is_told_from_ours():
    with pytest.raises(MappingError, match="write --nnodes 2"):
        dry_map("-N 2 -n 8", {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "4(x2)"})


def test_a_pattern_that_spans_is_numbered_round_its_objects():
    assert cpus(dry_map("--map-by ppr:2:package:SPAN --bind-to core")) == [[0], [4], [1], [5]]


def test_overloading_lets_a_pattern_share_a_core():
    line = "-n 4 --map-by ppr:2:core --bind-to core:overload-allowed"
    assert cpus(dry_map(line)) == [[0], [0], [1], [1]]


def test_a_second_app_keeps_off_the_cores_of_the_first():
    assert cpus(dry_map("--map-by ppr:1:core -n 2 app : -n 2")) == [[0], [1], [2], [3]]


def test_apps_go_on_in_one_sequence():
    assert hosts(dry_map("--map-by seq -H b,a,c,a -n 1 app : -n 3")) == "b a c a"


def test_a_rank_file_may_be_untidy_and_in_any_order(tmp_path):
    text = "\ufeffRANK 2 = +n1\tSlot = 0:0-1,1:0-1\r\n\r\nrank 1=a slot=1:0,2 # x\r\n"
    text += "rank 0= a slot=0-3"
    (tmp_path / "ranks").write_text(text)
    jobmap = dry_map(f"-H a,b -rf {tmp_path}/ranks -n 1 app :")
    assert hosts(jobmap) == "a a b"
    assert [(seat.app, seat.cpus) for seat in seats(jobmap)] == [
        *((0, (0, 1, 2, 3)), (1, (4, 6)), (1, (0, 1, 4, 5)))
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rank 1=a", "not a line of a rank file"),
        ("rank 1=a slot=x", "neither a number nor a range"),
        ("rank 0=a slot=1", "already in ranks, line 1"),
        ("rank 1=a slot=0", "ranks, line 1 and ranks, line 2 give two ranks the same CPU"),
        ("rank 1=a slot=2:0", "package 2, but a has 2"),
        ("rank 1=+n1 slot=1", r"\+n1, but the job has 1 host"),
    ],
)
def test_a_bad_line_of_a_rank_file_is_named(line, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ranks").write_text(f"rank 0=a slot=0\n{line}\n")
    with pytest.raises(PyrunError, match=cause) as refusal:
        dry_map("--rankfile ranks")
    assert "ranks, line 2" in refusal.value.message


def devices(line, env=None):
    request = placement(f"--topology {GPUS} {line}", env)
    gpus = dry_run_nodes(request)[0].topology.gpus
    return [",".join(gpus[i].name for i in seat.gpus) for seat in seats(dry_run_map(request))]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--gpus-per-rank 1", ["0", "1", "2", "3"]),
        ("--gpus-per-rank 1 --bind-to core", ["2", "3", "0", "1"]),
        ("--gpus-per-rank 2 --map-by package", ["2,3", "0,1"]),
        ("--gpus-per-rank 3 --bind-to core", ["0,2,3"]),
        ("--gpus-per-rank 2 -H a:4,b:4 -n 3", ["0,1", "2,3", "0,1"]),
        ("--nproc-per-node gpu", ["", "", "", ""]),
        ("--gpus-per-node 2", ["0,1", "0,1"]),
        ("--gpus-per-node 2 -H a,b", ["0,1"] * 4),
        ("--gpus-per-node 3 -N gpu --bind-to core", ["0,1,2"] * 3),
        ("--gpus-per-node 1 -H a:3", ["0"] * 3),
    ],
)
def test_ranks_get_the_nearest_gpus(line, expected):
    assert devices(line) == expected


def test_a_rank_without_a_near_gpu_takes_none_from_one_that_has():
    env = {"CUDA_VISIBLE_DEVICES": "1,0,3"}
    assert devices("--gpus-per-rank 1 --bind-to core -n 3", env) == ["3", "0", "1"]


@pytest.mark.parametrize("listed", ["3", "3,-1,2", "3,4,2"])
def test_too_few_gpus_are_refused(listed):
    with pytest.raises(MappingError, match=r"2 ranks .* 1 GPU each.* 1 GPU in all"):
        devices("--gpus-per-rank 1 -n 2", {"CUDA_VISIBLE_DEVICES": listed})


WORDS = [
    *":,=-*; ",
    "slot",
    "node",
    "core",
    "socket",
    "ppr",
    "seq",
    "pe",
    "PE-LIST=",
    "span",
    "fill",
]
WORDS += ["0", "1", "2", "hwtcpus", "ordered", "oversubscribe", "overload", "none", "9" * 12]
texts = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
clauses = st.lists(st.sampled_from([*WORDS[7:], "pe=2", "pe-list=1,2"]), max_size=3).map(":".join)
policies = st.none() | texts | clauses
need_hwloc()
NODE = read_topology(TWO_BY_FOUR, {})


@thorough
@given(policies, policies, policies, st.none() | st.integers(1, 20))
def test_any_policy_gives_a_whole_map_or_our_error(map_by, rank_by, bind_to, count):
    options = PlacementOptions(map_by, rank_by, bind_to)
    try:
        request = read_placement(options, [AppPlacementOptions(count, "a:3,b")], {})
        jobmap = dry_run_map(request.replace(topology=NODE))
    except PyrunError as error:
        assert error.remedy and "failed" not in error.message
    else:
        assert len(seats(jobmap)) == (count or jobmap.size)


@thorough
@given(st.lists(st.sampled_from([*WORDS[:7], *"012\n", "rank ", "+n", "a", " slot="])).map("".join))
def test_any_rank_file_gives_entries_or_our_error(text):
    for whole in (text, f"rank 0=a slot={text}"):
        try:
            assert all(entry.host and entry.cpus for entry in parse_rankfile(whole, "f"))
        except (UsageError, LimitError) as error:
            assert error.message.startswith("f") and error.remedy
