"""The command line, as the users of mpirun, Hydra, srun and torchrun write it."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pyrun.client.settings import MAX_NUMBER
from pyrun.launcher.options.all_flags import FLAGS
from pyrun.launcher.options.command_line import parse
from pyrun.protocol.errors import PyrunError, UsageError
from pyrun.protocol.job import STDIN_ALL, STDIN_NONE
from pyrun.protocol.settings import UniverseSettings


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(line, **environ):
    return parse(shlex.split(line), environ)


def refusal(line, **environ):
    with pytest.raises(UsageError) as caught:
        read(line, **environ)
    assert caught.value.remedy
    return str(caught.value)


def counts(invocation):
    return [app.count for app in invocation.spec.placement.apps]


@pytest.mark.parametrize(
    "flag", ["-n 2", "-np 2", "--np 2", "--n 2", "-c 2", "--np=2", "-np=2", "-n2", "-np2"]
)
def test_every_spelling_of_the_count_means_the_same(flag):
    assert counts(read(f"{flag} prog")) == [2]


def test_a_plain_command_has_the_defaults(tmp_path):
    invocation = read("prog", HOME="/home/kim")
    [app] = invocation.spec.apps
    assert (app.argv, app.cwd, app.env, app.inherit) == (["prog"], str(tmp_path), {}, None)
    assert invocation.spec.env == {"HOME": "/home/kim"}
    assert (invocation.spec.stdin, invocation.spec.timeout, invocation.spec.grace) == (0, None, 25)
    assert (invocation.settings, invocation.universe) == (UniverseSettings(), None)


def test_all_after_the_program_is_its_own():
    [app] = read("-n 2 prog -n 3 --help -- a:b '' --timeout").spec.apps
    assert app.argv == ["prog", "-n", "3", "--help", "--", "a:b", "", "--timeout"]


def test_two_dashes_end_the_options():
    assert read("-n 1 -- -odd-name -x").spec.apps[0].argv == ["-odd-name", "-x"]


def test_a_colon_separates_programs_with_their_own_options(tmp_path):
    invocation = read("-n 1 a 1 : -n 3 -wdir sub -env K v --timeout 5 b 2")
    first, second = invocation.spec.apps
    assert counts(invocation) == [1, 3]
    assert (first.argv, first.cwd, first.env) == (["a", "1"], str(tmp_path), {})
    assert (second.argv, second.cwd, second.env) == (["b", "2"], f"{tmp_path}/sub", {"K": "v"})
    assert invocation.spec.timeout == 5


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no program"),
        ("-n 2", "no program"),
        ("a :", "one side"),
        (": a", "one side"),
        ("''", "name is empty"),
        ("-n 0 a", "-n cannot be '0'"),
        ("-np two a", "-np cannot be 'two'"),
        ("-n", "-n lacks a value"),
        ("-n --tag-output a", "-n lacks a value"),
        ("-genv K", "Write -genv NAME VALUE"),
        ("-n 2 -np 3 a", "-n 2 and -np 3 contradict"),
        ("--check=1 a", "takes no value"),
        ("--timeout nan a", "time in seconds"),
        ("--timeout -1 a", "time in seconds"),
        ("--start-timeout 0 a", "more than 0"),
        ("--stdin first a", "all or none"),
        ("--output-ranks 7-4 a", "0,4-7"),
        ("--output job.log a", "> FILE"),
        ("-l --tag-output a", "two styles"),
        ("--no-env cuda a", "ompi, pmi"),
        ("--preload numpy/ a", "not a module"),
        ("--preload numpy --preload none a", "none alone"),
        ("--master-port 70000 a", "not a port"),
        ("--port-range 9-1 a", "50000-50100"),
        ("--ssh-args '\"open' a", "quoting"),
        ("-x =1 a", "variable's name"),
        ("-envall -envnone a", "contradict"),
        ("-m --no-python a", "contradict"),
        ("--name-server absent a", "'absent' cannot be read: No such file"),
        ("--tag-outptu a", "Did you mean --tag-output?"),
        ("--oversub a", "Did you mean --oversubscribe?"),
        ("--TIMEOUT 1 a", "Did you mean --timeout?"),
        ("-lv a", "no option '-lv'"),
        ("--zzzzzz a", "See --help"),
        ("-t 5 a", "--timeout"),
        ("-s a", "--ship"),
        ("-r 3 a", "--output-dir"),
        ("--multi-prog f", "--app FILE"),
        ("--partition=gpu a", "salloc"),
        ("-n 8 -c 2 a", "--cpus-per-rank"),
        ("--gpu-bind closest a", "--gpus-per-rank"),
        ("--hint=nomultithread a", "--use-hwthread-cpus"),
        ("\N{EN DASH}np 2 a", "typographic dash"),
        ("-np 2 \N{EM DASH}oversubscribe a", "typographic dash"),
    ],
)
def test_a_refusal_says_what_to_change(line, words):
    assert words in refusal(line)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0.5", 0.5), ("90s", 90), ("5m", 300), ("2h", 7200), ("1:30:05", 5405)],
)
def test_a_time_may_have_units(text, seconds):
    assert read(f"--timeout {text} a").spec.timeout == seconds


def test_options_reach_the_request():
    spec = read(
        "--stall-timeout 3 --grace 0 --keep-going --max-restarts 2 --no-env torch,omp --name n "
        "--preload numpy,scipy.linalg --preload pandas --master_addr=a --master_port=29500 "
        "--report r.json -v a.py"
    ).spec
    assert (spec.stall_timeout, spec.grace, spec.keep_going, spec.max_restarts) == (3, 0, True, 2)
    assert (spec.no_env, spec.preload) == (["torch", "omp"], ["numpy", "scipy.linalg", "pandas"])
    assert (spec.name, spec.master_addr, spec.master_port) == ("n", "a", 29500)
    assert spec.want_ranks and spec.want_steps and not spec.dry_run


@pytest.mark.parametrize(("word", "value"), [("3", 3), ("all", STDIN_ALL), ("None", STDIN_NONE)])
def test_stdin_goes_where_it_is_sent(word, value):
    assert read(f"--stdin {word} a").spec.stdin == value


def test_output_options_stay_with_the_client():
    display = read("-l --collate --output-ranks 0,4-7 --output-dir logs a").display
    assert (display.prefix, display.collate, display.output_dir) == ("label", True, "logs")
    assert [rank for rank in range(9) if display.shows(rank)] == [0, 4, 5, 6, 7]
    assert (
        read("--output TAG,timestamp,dir=logs a").display
        == read("--tag-output --timestamp-output --output-dir logs a").display
    )


def test_a_dry_run_asks_for_the_map():
    invocation = read("--dry-run --json a")
    assert invocation.spec.dry_run and invocation.spec.want_map and invocation.display.json


@pytest.mark.parametrize("flag", ["--name-server f", "--ompi-server file:f"])
def test_the_name_servers_file_travels_with_the_job(flag):
    Path("f").write_bytes(b"contact")
    assert read(f"{flag} a").spec.name_server == b"contact"


class TestVariablesForRanks:
    def env(self, line, **environ):
        return [app.env for app in read(line, **environ).spec.apps]

    @pytest.mark.parametrize(
        "flag", ["-x K=a=b", "-env K a=b", "-env K=a=b", "-genv K a=b", "--genv=K=a=b"]
    )
    def test_each_launchers_way_to_set_one(self, flag):
        assert self.env(f"{flag} prog") == [{"K": "a=b"}]

    def test_x_passes_on_by_name_and_by_prefix(self):
        got = self.env("-x A -x UNSET -x 'NCCL_*' p", A="1", NCCL_X="2", NCCL_Y="", B="3")
        assert got == [{"A": "1", "NCCL_X": "2", "NCCL_Y": ""}]

    def test_the_first_programs_x_holds_for_all_and_a_programs_own_value_wins(self):
        got = self.env("-x A=1 -genv B 1 -env C 1 p : -n1 -x A=2 -env B 2 q : -n1 r")
        assert got == [{"A": "1", "B": "1", "C": "1"}, {"A": "2", "B": "2"}, {"A": "1", "B": "1"}]

    def test_mca_settings_become_variables(self):
        assert self.env("-mca btl ^openib --prtemca a -1 --pmixmca gds hash p") == [
            {"OMPI_MCA_btl": "^openib", "PRTE_MCA_a": "-1", "PMIX_MCA_gds": "hash"}
        ]

    def test_open_mpis_list_of_variables_is_obeyed(self):
        [env] = self.env("--mca mca_base_env_list 'A=1;B' p", B="2")
        assert (env["A"], env["B"]) == ("1", "2")

    def test_what_is_inherited_can_be_narrowed_for_all_or_for_one(self):
        apps = read("-genvlist A,B p : -n1 -envnone q : -n1 -envall r : -n1 -envlist C s").spec.apps
        assert [app.inherit for app in apps] == [["A", "B"], [], None, ["C"]]

    def test_pwd_follows_the_working_directory(self):
        assert self.env("-wdir /srv p", PWD="/") == [{"PWD": "/srv"}]


class TestSettingsFromVariables:
    def test_a_variable_sets_its_option_unless_the_command_line_does(self):
        environ = {"PYRUN_TIMEOUT": "5m", "PYRUN_TAG_OUTPUT": "1", "PYRUN_INTERFACE": "ib0,eth0"}
        invocation = read("a", **environ)
        assert (invocation.spec.timeout, invocation.display.prefix) == (300, "tag")
        assert invocation.settings.interfaces == ["ib0", "eth0"]
        invocation = read("--timeout 0 -l --interface lo a", **environ)
        assert (invocation.spec.timeout, invocation.display.prefix) == (None, "label")
        assert invocation.settings.interfaces == ["lo"]
        assert read("--tag-output=no a", **environ).display.prefix is None

    def test_a_bad_variable_is_named(self):
        assert "PYRUN_GRACE cannot be 'soon'" in refusal("a", PYRUN_GRACE="soon")

    def test_a_ranks_own_variables_set_nothing(self):
        names = "RANK SIZE LOCAL_RANK LOCAL_SIZE NODE APPNUM JOB RESTART_COUNT"
        ranks = {f"PYRUN_{name}": "3" for name in names.split()}
        assert not {flag.variable for flag in FLAGS if flag.setting} & set(ranks)
        nested, plain = read("a", **ranks), read("a")
        assert nested.replace(spec=nested.spec.replace(env={})) == plain

    def test_an_outer_jobs_mca_settings_do_not_steer_a_nested_one(self):
        outer = {"OMPI_MCA_orte_output_filename": "logs"}
        assert read("a", **outer).display.output_dir == "logs"
        assert read("a", **outer, OMPI_COMM_WORLD_RANK="0").display.output_dir is None

    def test_hydras_time_limit_is_obeyed(self):
        assert read("a", MPIEXEC_TIMEOUT="7").spec.timeout == 7
        assert read("a", MPIEXEC_TIMEOUT="7", PYRUN_TIMEOUT="9").spec.timeout == 9

    def test_what_platforms_set_for_ssh_is_obeyed(self):
        got = read("a", OMPI_MCA_plm_rsh_agent="/opt/sh : rsh", OMPI_MCA_plm_rsh_args="-o A=10")
        assert (got.settings.ssh_command, got.settings.ssh_args) == (["/opt/sh"], ["-o", "A=10"])
        assert read("a", HYDRA_LAUNCH_EXTRA_ARGS="-p 22").settings.ssh_args == ["-p", "22"]

    def test_mca_keys_steer_the_launcher_and_win_over_variables(self):
        got = read(
            "-mca plm_rsh_args '-p 2' -mca plm rsh -mca plm_rsh_no_tree_spawn 1 "
            "-mca oob_tcp_if_include eth1 -mca orte_abort_on_non_zero_status 0 a",
            OMPI_MCA_plm_rsh_args="-p 1",
        )
        assert got.settings == UniverseSettings(
            "ssh", ssh_args=["-p", "2"], interfaces=["eth1"], fanout=MAX_NUMBER
        )
        assert got.spec.keep_going


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--nodes=1 --ntasks-per-socket=2", "--nnodes 1 --map-by ppr:2:package"),
        ("--kill-on-bad-exit=1", ""),
        ("--kill-on-bad-exit=0", "--keep-going"),
        ("--standalone", "--defaults torchrun --nnodes 1 -n 1 --master-port 0 --grace 30"),
        ("-mca rmaps_base_ranking_policy node", "--rank-by node"),
        ("-mca rmaps_base_ranking_policy node --rank-by slot", "--rank-by slot"),
        ("-mca rmaps_base_no_oversubscribe 1", "--nooversubscribe"),
        ("-mca rmaps_base_no_oversubscribe 1 --oversubscribe", "--oversubscribe"),
        ("-mca hwloc_base_use_hwthreads_as_cpus true", "--use-hwthread-cpus"),
        ("-mca hwloc_base_report_bindings 1", "--report-bindings"),
        ("-mca hwloc_base_report_bindings 0 -mca orte_tag_output 0", ""),
        ("-mca orte_tag_output 1", "--tag-output"),
        ("-mca orte_tag_output 1 -l", "-l"),
    ],
)
def test_another_launchers_words_ask_for_the_same_as_ours(theirs, ours):
    def asked(flags):
        invocation = read(f"{flags} a")
        return invocation.spec.replace(apps=[], torchrun=None), invocation.display

    assert asked(theirs) == asked(ours)


def test_daemon_options_reach_the_settings():
    assert read(
        "--launcher local --ssh-command 'kubectl exec {host} -- {argv}' --ssh-args -v "
        "--remote-python 'conda run python' -iface ib0 --port-range 5000:5010 --fanout 4 "
        "--start-timeout 2m --heartbeat-timeout 3 a"
    ).settings == UniverseSettings(
        "local",
        ["kubectl", "exec", "{host}", "--", "{argv}"],
        ["-v"],
        ["conda", "run", "python"],
        ["ib0"],
        (5000, 5010),
        4,
        120,
        3,
    )


def test_a_running_universe_takes_no_options_for_starting_daemons():
    assert "--fanout would say how" in refusal("--universe u --fanout 4 a")
    assert "PYRUN_UNIVERSE joins" in refusal("--fanout 4 a", PYRUN_UNIVERSE="u")
    assert read("--universe u a", PYRUN_FANOUT="4").universe == "u"
    assert read("--universe '' --fanout 4 a", PYRUN_UNIVERSE="u").universe is None


def test_python_programs_get_an_interpreter():
    apps = read("a.py 1 : -n1 -m pkg.mod -q : -n1 --no-python a.py").spec.apps
    assert [(app.argv, app.python) for app in apps] == [
        ([sys.executable, "a.py", "1"], True),
        ([sys.executable, "-m", "pkg.mod", "-q"], True),
        (["a.py"], False),
    ]
    assert read("--remote-python /opt/py a.py").spec.apps[0].argv == ["/opt/py", "a.py"]
    chosen = read("--remote-python /opt/py --python 'env/python -X dev' -wdir /srv a.py")
    assert chosen.spec.apps[0].argv == [f"{os.getcwd()}/env/python", "-X", "dev", "a.py"]


class TestTorchrunLines:
    @pytest.mark.parametrize(
        "flags",
        [
            "--standalone",
            "--nnodes=1 --node_rank=0",
            "--rdzv-backend=c10d --rdzv-endpoint=localhost:0 --rdzv_id 7 --nnodes 1",
        ],
    )
    def test_one_for_a_single_node_runs_as_it_is(self, flags):
        placement = read(f"{flags} --nproc_per_node=2 train.py").spec.placement
        assert placement == read("--defaults torchrun --nnodes 1 -N 2 train.py").spec.placement

    def test_its_variables_count_unless_the_line_is_not_torchruns(self):
        assert read("t.py", PET_MASTER_PORT="1234").spec.master_port == 1234
        assert read("t.py", PET_NNODES="2", PET_NODE_RANK="1").meeting.node_rank == 1
        assert counts(read("-n 3 t.py", PET_NNODES="2", PET_NODE_RANK="1")) == [3]


def test_no_two_flags_share_a_name():
    names = [name.lstrip("-") for flag in FLAGS for name in flag.names]
    assert sorted(names) == sorted(set(names))
    assert not [name for name in names if "_" in name]


_NAMES = [name for flag in FLAGS for name in flag.names if flag.key not in ("help", "version")]
# No "/" and no "..": whatever is taken for a file's name stays inside the test's own folder.
_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="/."), max_size=6)
_VALUES = _TEXT | st.sampled_from(
    ["1", "2", "0", "-1", "9" * 5000, "1e400", "²", ":", "--", "a", "a:2", "a=b", "a.py", "core"]
)
_WORDS = (
    st.sampled_from(_NAMES) | _VALUES | st.builds("{}={}".format, st.sampled_from(_NAMES), _VALUES)
)
_PAIRS = st.lists(st.tuples(st.sampled_from(_NAMES), _VALUES), max_size=3).map(
    lambda pairs: [*(word for pair in pairs for word in pair), "prog"]
)
_VARIABLES = [flag.variable for flag in FLAGS if flag.setting] + ["MPIEXEC_TIMEOUT", "PET_NNODES"]


@settings(
    max_examples=250,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(_WORDS, max_size=8) | _PAIRS,
    st.dictionaries(st.sampled_from(_VARIABLES), _VALUES, max_size=1),
)
def test_any_command_line_gives_a_request_or_our_own_error(words, environ):
    try:
        invocation = parse(words, environ)
    except PyrunError as error:
        assert error.message
    else:
        assert all(app.argv and os.path.isabs(app.cwd) for app in invocation.spec.apps)


class TestSrunsLetters:
    ALLOCATION = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node[01-02]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_NTASKS": "8",
        "SLURM_TASKS_PER_NODE": "4(x2)",
        "SLURM_JOB_CPUS_PER_NODE": "12(x2)",
        "SLURM_CPUS_PER_TASK": "3",
    }

    @pytest.mark.parametrize(
        ("line", "remedy"),
        [
            ("-c 3 a", "--cpus-per-rank"),
            ("--ntasks-per-node=4 -c 2 a", "--cpus-per-rank"),
            ("-N 1 --ntasks=2 a", "--nnodes"),
            ("--mpi=pmix -N 2 a", "--nnodes"),
            ("-x node02 a", "-H"),
            ("-x 'node[02-05]' a", "-H"),
        ],
    )
    def test_a_line_of_sruns_is_not_read_as_mpiruns(self, line, remedy):
        assert remedy in refusal(line, **self.ALLOCATION)
        read(line)

    @pytest.mark.parametrize(
        "line", ["-c 8 a", "-c 2 a", "-N 4 a", "-N 2 -n 4 a", "-x UNSET -x node02=1 -x 'A_*' a"]
    )
    def test_a_line_of_mpiruns_is_taken(self, line):
        assert not read(line, **self.ALLOCATION).notes

    def test_a_line_that_may_be_either_gets_a_word(self):
        (note,) = read("-N 2 a", **self.ALLOCATION).notes
        assert "8 tasks" in note
