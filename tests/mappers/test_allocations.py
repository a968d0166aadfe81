import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrun.mappers.mapping import universe_hosts
from pyrun.protocol.errors import LimitError, MappingError, UsageError
from support.maps import dry_map, hosts, placement

SLURM = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_TASKS_PER_NODE": "2(x2),1", "SLURMD_NODENAME": "n2"}


def granted(line, env):
    return [(host.name, host.slots) for host in universe_hosts(placement(line, env))]


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PBS_NODEFILE", "b\na\nb\n"),
        ("LSB_DJOB_HOSTFILE", "b\nb\na\n"),
        ("PE_HOSTFILE", "b 1 all.q@b UNDEFINED\na 1 all.q@a 0,0:0,1\nb 1 long.q@b UNDEFINED\n"),
    ],
)
def test_a_schedulers_file_gives_hosts_in_order(variable, text, tmp_path):
    (tmp_path / "nodes").write_text(text)
    assert granted("", {variable: str(tmp_path / "nodes")}) == [("b", 2), ("a", 1)]
    with pytest.raises(UsageError, match=variable):
        placement("", {variable: str(tmp_path / "missing")})


@pytest.mark.parametrize("env", [{"LSB_MCPU_HOSTS": "b 2 a 1 "}, {"LSB_HOSTS": "b b a"}])
def test_lsfs_variables_give_hosts_in_order(env):
    assert granted("", env) == [("b", 2), ("a", 1)]


def test_the_shell_of_salloc_is_no_step():
    env = SLURM | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NODELIST": "n1"}
    assert granted("", env) == [("n1", 2), ("n2", 2), ("n3", 1)]


def test_an_allocations_slots_are_a_limit():
    with pytest.raises(MappingError, match=r"6 ranks .* 5 slots on n\[1-3\] .*Slurm"):
        dry_map("-n 6", SLURM)
    assert hosts(dry_map("-n 6 --oversubscribe", SLURM)) == "n1 n1 n1 n2 n2 n3"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-H n3,n1", [("n3", 1), ("n1", 2)]),
        ("-H n1:1", [("n1", 1)]),
        ("-H n1:8", [("n1", 2)]),
        ("-H n1:8 --oversubscribe", [("n1", 8)]),
        ("-H localhost,n1.cluster.example", [("n2", 2), ("n1", 2)]),
        ("-H x --allocation none", [("x", None)]),
    ],
)
def test_named_hosts_select_from_the_allocation(line, expected):
    assert granted(line, SLURM) == expected


def test_a_host_file_selects_from_the_allocation(tmp_path):
    (tmp_path / "hosts").write_text("n2\nn1 slots=1\n")
    assert hosts(dry_map(f"--hostfile {tmp_path}/hosts", SLURM)) == "n2 n2 n1"


def test_apps_share_what_was_granted():
    assert hosts(dry_map("-H n2 -n 1 app : -n 4", SLURM)) == "n2 n2 n1 n1 n3"
    with pytest.raises(MappingError, match="app 1"):
        dry_map("-H n1 -n 2 app : -H n1 -n 1", SLURM)


def test_a_host_outside_the_allocation_is_refused():
    with pytest.raises(
        UsageError, match=r"-H names n9, but the Slurm allocation has only n\[1-3\]"
    ):
        placement("-H n1,n9", SLURM)


def test_a_job_for_a_running_universe_leaves_the_allocation_to_it():
    assert granted("--universe work", SLURM) == []


@pytest.mark.parametrize(
    ("env", "names"),
    [
        (SLURM | {"SLURM_NODELIST": "n[1-2]"}, "SLURM_JOB_NODELIST.* and SLURM_NODELIST"),
        (SLURM | {"SLURM_TASKS_PER_NODE": "1"}, "SLURM_JOB_NODELIST.* and SLURM_TASKS_PER_NODE"),
        (SLURM | {"SLURM_JOB_NUM_NODES": "4"}, "SLURM_JOB_NODELIST.* and SLURM_JOB_NUM_NODES"),
        (SLURM | {"SLURM_NTASKS": "6"}, "SLURM_TASKS_PER_NODE.* and SLURM_NTASKS"),
        (SLURM | {"SLURM_TASKS_PER_NODE": "2(x99999999999)"}, "SLURM_TASKS_PER_NODE"),
        (SLURM | {"SLURM_HET_SIZE": "2"}, "SLURM_JOB_NODELIST_HET_GROUP_0 is not set"),
        ({"SLURM_JOB_NODELIST": "n1"}, "SLURM_TASKS_PER_NODE is not set"),
        ({"LSB_MCPU_HOSTS": "a 2", "LSB_HOSTS": "a"}, "LSB_MCPU_HOSTS.* and LSB_HOSTS"),
        ({"LSB_MCPU_HOSTS": "a 2 b"}, "LSB_MCPU_HOSTS"),
    ],
)
def test_variables_that_make_no_sense_are_refused_by_name(env, names):
    with pytest.raises(UsageError, match=names):
        placement("", env)


NAMES = ["SLURM_NODELIST", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS", "SLURM_HET_SIZE"]
NAMES += ["SLURM_STEP_NODELIST", "SLURM_STEP_ID", "LSB_MCPU_HOSTS", "LSB_HOSTS"]
VALUES = st.lists(st.sampled_from([*"n012,[]- )", "(x"]), max_size=6).map("".join)


@given(st.dictionaries(st.sampled_from(NAMES), VALUES))
def test_any_variables_give_hosts_or_our_error(env):
    try:
        assert all(name and slots >= 0 for name, slots in granted("", env))
    except (UsageError, LimitError) as error:
        assert error.remedy
