import pytest

from pyrun.orted.node.environment import NodeContext, app_environment, rank_environment
from pyrun.protocol.job import App, Torchrun
from pyrun.protocol.jobmap import Layout
from pyrun.protocol.placement import Placement
from support.launches import launch_of, map_of

NODE = NodeContext("n1", cores=8, environ={}, core_of={cpu: cpu // 2 for cpu in range(16)})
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
        "5": "PYRUN_SIZE OMPI_COMM_WORLD_SIZE PMI_SIZE WORLD_SIZE SLURM_NTASKS SLURM_NPROCS",
        "1": "PYRUN_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID LOCAL_RANK SLURM_LOCALID"
        " GROUP_RANK SLURM_NODEID",
        "2": "PYRUN_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS LOCAL_WORLD_SIZE"
        " SLURM_NTASKS_PER_NODE",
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
    node = NODE.replace(callers_host=False, environ={"HOSTNAME": "n1"})
    callers = {"HOSTNAME": "login", "SSH_TTY": "/dev/pts/1", "DISPLAY": ":0"}
    env = last_rank_on(node, env=callers, app=App(["a"], "/", {"DISPLAY": "login:0"}))
    assert [env.get(name) for name in callers] == ["n1", None, "login:0"]


@pytest.mark.parametrize(
    ("callers_host", "step", "fabric"),
    [(False, {}, "ib0"), (True, {}, None), (False, {"SLURM_STEP_NODELIST": "n1"}, None)],
    ids=["a login's", "an earlier caller's", "an earlier caller's, through srun"],
)
def test_which_of_a_daemons_variables_are_its_hosts(callers_host, step, fabric):
    own = {"FABRIC": "ib0", "PATH": "/bin", "SLURM_JOB_ID": "1", **step}
    private = dict.fromkeys(["PYRUN_SECRET", "LC_CTYPE", "PMI_FD", "JOURNAL_STREAM"], "x")
    node = NODE.replace(callers_host=callers_host, environ=own | private)
    env = last_rank_on(node, env={"PATH": "/mine"})
    assert (env.get("FABRIC"), env["PATH"]) == (fabric, "/mine")
    assert not private.keys() & env.keys()


@pytest.mark.parametrize(
    ("job", "first_nodes"),
    [
        ("PBS_JOBID", "TMPDIR=/var/tmp/pbs.7.server PBS_NODENUM=0 NCPUS=4 CUDA_VISIBLE_DEVICES="),
        ("LSB_JOBID", "TMPDIR=/tmp/7.tmpdir CUDA_VISIBLE_DEVICES=2,3 CUDA_VISIBLE_DEVICES1=2"),
        ("PE_HOSTFILE", "TMPDIR=/tmp/7.1.all.q SGE_BINDING=0 SGE_HGR_gpu=1 ROCR_VISIBLE_DEVICES=1"),
        ("FLUX_JOB_ID", "TMPDIR=/tmp/jobtmp-0-f2b FLUX_URI=local:///a CUDA_VISIBLE_DEVICES=-1"),
    ],
)
def test_what_a_scheduler_set_for_the_first_node_reaches_no_other(job, first_nodes):
    first = dict(word.split("=") for word in first_nodes.split())
    node, callers = NODE.replace(callers_host=False), first | {job: "7"}
    assert not first.keys() & last_rank_on(node, env=callers).keys()
    own = dict.fromkeys(first, "5")
    assert own.items() <= last_rank_on(node.replace(environ=own), env=callers).items()
    assert first.items() <= last_rank_on(env=callers).items()
    assert last_rank_on(node, env={job: "7", "TMPDIR": "/scratch/7"})["TMPDIR"] == "/scratch/7"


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


@pytest.mark.parametrize(("own", "threads"), [("0-7", "4"), ("8-15", "8")])
def test_cores_may_differ_in_their_hardware_threads(own, threads):
    node = NODE.replace(cores=12, core_of={cpu: cpu // 2 if cpu < 8 else cpu for cpu in range(16)})
    job_map = map_of([0, 1, 0, 1], Layout(2, ("16", own)))
    assert last_rank_on(node, job_map)["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(
    ("ranks", "cpus", "quota", "threads"),
    [
        (1, (), 4, "4"),
        (1, (), 8, None),
        (2, (), 4, "2"),
        (6, (), 4, "1"),
        (1, ("0-15",), 3, "3"),
        (2, ("0-7", "8-15"), 4, "2"),
        (2, ("0-1", "2-3"), 4, "1"),
    ],
)
def test_ranks_share_a_cpu_quota(ranks, cpus, quota, threads):
    job_map = map_of([0, 1] * ranks, Layout(ranks, cpus))
    assert last_rank_on(NODE.replace(quota=quota), job_map).get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("tasks", "ranks", "threads"),
    [("2,1", 1, "6"), ("1,4", 2, "6"), ("1,2", 4, "3"), ("4,1", 4, "1"), ("1,1", 7, "1")],
)
@pytest.mark.parametrize("torchrun", [None, Torchrun(one_thread=True)])
def test_ranks_share_the_cpus_of_slurms_tasks(tasks, ranks, threads, torchrun):
    slurm = {"SLURM_JOB_NODELIST": "n[0-1]", "SLURM_TASKS_PER_NODE": tasks}
    slurm |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "6"}
    env = last_rank_on(job_map=map_of([0] + [1] * ranks), env=slurm, torchrun=torchrun)
    assert env["OMP_NUM_THREADS"] == threads


def test_slurms_cpus_do_not_count_on_a_node_outside_the_allocation():
    slurm = {"SLURM_JOB_NODELIST": "n0", "SLURM_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "6"}
    assert last_rank_on(env=slurm)["OMP_NUM_THREADS"] == "4"


@pytest.mark.parametrize(("slots", "threads"), [(8, "1"), (2, "4"), (1, None)])
def test_a_lone_rank_gets_its_slots_share_of_a_resident_node(slots, threads):
    env = last_rank_on(NODE.replace(name="n0"), map_of([0]), launch={"node_slots": slots})
    assert env.get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("host", "env", "coordinator"),
    [
        ("10.0.0.1", {}, "10.0.0.1:7"),
        ("fd00::1", {}, "[fd00::1]:7"),
        ("a", {"JAX_COORDINATOR_PORT": "8"}, "a:8"),
        ("a", {"JAX_COORDINATOR_ADDRESS": "mine:9"}, "mine:9"),
        ("a", {"JAX_COORDINATOR_ADDRESS": "outer:9", "OMPI_MCA_orte_hnp_uri": ""}, "a:7"),
    ],
)
def test_jax_is_told_where_to_meet(host, env, coordinator):
    env = last_rank_on(env=env, launch={"master_addr": host, "jax_port": 7})
    assert (env["JAX_COORDINATOR_ADDRESS"], env["OMPI_MCA_orte_hnp_uri"]) == (coordinator, "")


@pytest.mark.parametrize(
    ("gpus", "per_rank", "devices"),
    [((), 0, None), (("0-1", "2-3"), 2, "0,1"), (("0-3", "0-3"), 0, "2,3")],
)
def test_jax_gets_the_gpus_of_its_rank(gpus, per_rank, devices):
    job_map = map_of([0, 1, 0, 1], Layout(2, gpus=gpus))
    spec = launch_of(job_map).spec.replace(placement=Placement(gpus_per_rank=per_rank))
    env = last_rank_on(job_map=job_map, launch={"jax_port": 7, "spec": spec})
    assert env.get("JAX_LOCAL_DEVICE_IDS") == devices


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
