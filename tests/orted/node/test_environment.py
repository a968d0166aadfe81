import pytest

from pyrun.orted.node.environment import NodeContext, app_environment, rank_environment
from pyrun.protocol.job import App
from pyrun.protocol.jobmap import Layout
from support.launches import launch_of, map_of

NODE = NodeContext("n1", cores=8, threads=16, environ={})
CYCLIC = map_of([0, 1, 0, 1, 0])


def last_rank_on(node=NODE, job_map=CYCLIC, **launch_options):
    launch = launch_of(job_map, **launch_options)
    seats = job_map.on(node.name)
    base = app_environment(launch, launch.spec.env, launch.spec.apps[0], node)
    return base | rank_environment(launch, seats[-1], len(seats) - 1, node, base)


def test_all_families_agree():
    env = last_rank_on(env={"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "RANK": "9"})
    for value, names in {
        "3": "PYRUN_RANK OMPI_COMM_WORLD_RANK PMI_RANK PMIX_RANK RANK SLURM_PROCID",
        "5": "PYRUN_SIZE OMPI_COMM_WORLD_SIZE PMI_SIZE WORLD_SIZE",
        "1": "PYRUN_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID LOCAL_RANK SLURM_LOCALID"
        " GROUP_RANK SLURM_NODEID",
        "2": "PYRUN_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS LOCAL_WORLD_SIZE",
    }.items():
        assert {name: env[name] for name in names.split()} == dict.fromkeys(names.split(), value)
    assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("10.0.0.1", "29400")


def test_with_every_family_left_out_only_our_own_remain():
    families = ["ompi", "pmi", "pmix", "torch", "slurm", "omp"]
    env = last_rank_on(env={"SLURM_JOB_ID": "1", "RANK": "mine"}, no_env=families)
    others = {name: value for name, value in env.items() if not name.startswith("PYRUN_")}
    unbuffered = {"PYTHONUNBUFFERED": "1", "GFORTRAN_UNBUFFERED_PRECONNECTED": "y"}
    assert others == {"SLURM_JOB_ID": "1", "RANK": "mine", **unbuffered}


def test_an_outer_launchers_state_goes_and_its_users_settings_stay():
    stale = "PMI_FD PMI_SPAWNED PMIX_SERVER_URI4 OMPI_MCA_orte_hnp_uri OMPI_PARENT_PORT LOCAL_RANK"
    stale += " TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE SLURM_STEP_ID SLURM_PROCID"
    kept = "PMIX_MCA_gds OMPI_MCA_btl a.b"
    env = last_rank_on(env=dict.fromkeys(f"{stale} {kept}".split(), "x"), master_port=0)
    assert {name for name, value in env.items() if value == "x"} == set(kept.split())


def test_a_slurm_steps_counts_give_way_to_the_jobs():
    step = {"SLURM_STEP_NODELIST": "a", "SLURM_TASKS_PER_NODE": "1", "SLURM_NTASKS": "1"}
    env = last_rank_on(env=step | {"SLURM_JOB_CPUS_PER_NODE": "4(x3)"})
    assert {name: env.get(name) for name in step} == {
        "SLURM_STEP_NODELIST": None,
        "SLURM_TASKS_PER_NODE": "4(x3)",
        "SLURM_NTASKS": None,
    }


def test_another_host_has_its_own_values_unless_one_is_set_by_name():
    node = NODE.replace(callers_host=False, environ={"HOSTNAME": "n1", "SECRET": "daemon's"})
    callers = {"HOSTNAME": "login", "SSH_TTY": "/dev/pts/1", "DISPLAY": ":0"}
    env = last_rank_on(node, env=callers, app=App(["a"], "/", {"DISPLAY": "login:0"}))
    assert [env.get(name) for name in [*callers, "SECRET"]] == ["n1", None, "login:0", None]


def test_an_app_inherits_only_what_it_lists():
    env = last_rank_on(env={"A": "1", "B": "2"}, app=App(["a"], "/", inherit=["B", "C"]))
    assert [env.get(name) for name in "ABC"] == [None, "2", None]


@pytest.mark.parametrize(
    ("nodes", "cpus", "env", "threads"),
    [
        ([0, 1], (), {}, None),
        ([0, 1, 1, 1], (), {}, "2"),
        ([0] + [1] * 9, (), {}, "1"),
        ([0, 1, 1], (), {"OMP_NUM_THREADS": "7"}, "7"),
        ([0, 1, 0, 1], ("0-9", "10-15"), {}, "3"),
        ([0, 1, 0, 1], ("0-7", "0-7"), {}, "2"),
    ],
)
def test_ranks_that_share_a_node_share_its_cores(nodes, cpus, env, threads):
    job_map = map_of(nodes, Layout(2, cpus) if cpus else None)
    assert last_rank_on(job_map=job_map, env=env).get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(("others", "expected"), [(6, None), (7, "1")])
def test_ranks_yield_only_on_a_crowded_node(others, expected):
    env = last_rank_on(NODE.replace(other_ranks=others))
    assert env.get("OMPI_MCA_mpi_yield_when_idle") == expected


@pytest.mark.parametrize(
    ("inherited", "cuda", "rocr"),
    [
        ({}, "2,3", "2,3"),
        ({"CUDA_VISIBLE_DEVICES": "7,6,5,4"}, "5,4", "5,4"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c,GPU-d"}, "GPU-c,GPU-d", "2,3"),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, "2,3", "6,7"),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7", "ROCR_VISIBLE_DEVICES": "4,5,6,7"}, "6,7", "6,7"),
    ],
)
def test_gpus_index_into_the_daemons_list_whatever_the_callers(inherited, cuda, rocr):
    job_map, callers = map_of([0, 1], Layout(1, gpus=("2-3",))), {"CUDA_VISIBLE_DEVICES": "3,2,1,0"}
    env = last_rank_on(NODE.replace(environ=inherited), job_map, env=callers)
    lists = [env[f"{vendor}_VISIBLE_DEVICES"] for vendor in ("CUDA", "ROCR", "HIP")]
    assert lists == [cuda, rocr, "0,1"]


def test_a_caller_cannot_renumber_the_gpus_that_it_is_given():
    job_map = map_of([0, 1], Layout(1, gpus=("0",)))
    env = last_rank_on(job_map=job_map, env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
    assert env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


BATCH = {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0,1"}


@pytest.mark.parametrize(
    ("scheduler", "callers_host", "callers", "daemons", "seen"),
    [
        ({}, False, "1", "0,1", "1"),
        ({}, False, "", "0,1", ""),
        ({}, True, None, "0,1", "0,1"),
        (BATCH, True, "1", "0,1", "1"),
        (BATCH, False, "0,1", "0,1,2", "0,1,2"),
        (BATCH, False, "0,1", None, None),
        (BATCH, False, "1", "0,1", "1"),
        (BATCH, False, "1", "2,3", "2,3"),
        (BATCH, False, "", "2,3", ""),
        (BATCH | {"SLURM_STEP_GPUS": "0,1"}, False, "0", "0,1", "0,1"),
    ],
)
def test_a_users_list_of_gpus_holds_everywhere_and_a_grant_on_its_own_node(
    scheduler, callers_host, callers, daemons, seen
):
    def listing(text):
        return {} if text is None else {"CUDA_VISIBLE_DEVICES": text}

    node = NODE.replace(callers_host=callers_host, environ=listing(daemons))
    assert last_rank_on(node, env=scheduler | listing(callers)).get("CUDA_VISIBLE_DEVICES") == seen
