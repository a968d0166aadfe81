"""-H, host files, and what platforms say through variables."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrun.mappers.hostfile import parse_host_option, parse_hostfile
from pyrun.mappers.mapping import universe_hosts
from pyrun.protocol.errors import LimitError, MappingError, UsageError
from pyrun.protocol.placement import Host
from support.maps import cpus, dry_map, hosts, placement

CLEAN = "# two hosts\nash slots=2\nbirch slots=1 max_slots=3\n"


@pytest.fixture
def hostfile(tmp_path):
    def write(content):
        path = tmp_path / "hosts"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


def test_every_launchers_form_is_read():
    text = """
        ash slots=4
        birch cpu=2 max-slots=8
        cedar:4
        elm:2 user=kim binding=core ifhn=10.0.0.1
        kim@fir port=2222 count=2
        oak
        run-worker-0.run.team.svc
        oak
        cedar:1
        fd00::17 slots=2
        [fd00::18]:2
        gpu[01,09] slots=8
        10.0.0.7 max_slots=3
    """
    assert parse_hostfile(text, "f").hosts == [
        Host("ash", 4),
        Host("birch", 2, max_slots=8),
        Host("cedar", 5),
        Host("elm", 2, "kim", binding="core"),
        Host("fir", 2, "kim", 2222),
        Host("oak", mentions=2),
        Host("run-worker-0.run.team.svc"),
        Host("fd00::17", 2),
        Host("fd00::18", 2),
        Host("gpu01", 8),
        Host("gpu09", 8),
        Host("10.0.0.7", 3, max_slots=3),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.partition("\n")[2],
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("\n", "  \n\n   "),
        CLEAN.replace("=", " = "),
        CLEAN.replace("slots", "SLOTS"),
        CLEAN.rstrip(),
        CLEAN.replace("two", "zwei größere").encode("latin-1"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_hosts(saved, hostfile):
    expected = [Host("ash", 2), Host("birch", 1, max_slots=3)]
    assert universe_hosts(placement(["--hostfile", hostfile(saved)])) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b slots=many", "'many' is not a count"),
        ("b slots=-1", "'-1' is not a count"),
        ("b slot=2", "keyword 'slot' is not known"),
        ("b 4", "'4' is not of the form"),
        ("b,4", "one host"),
        ("b;4", "not a host name"),
        ("b:2 slots=2", "twice"),
        ("b slots=3 max_slots=2", "more than its max_slots=2"),
        ("a slots=2", "already on line 1"),
        ("b port=70000", "not a port"),
        ("b[3-1]", "backwards"),
        ("b:2:3", "not a host name"),
        ("-oProxyCommand", "not a host name"),
        ("-l@b", "not a user name"),
        ("$(date)", "not a host name"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(line, cause):
    with pytest.raises(UsageError) as refusal:
        parse_hostfile(f"a\n\n{line}\n", "hosts")
    assert refusal.value.message.startswith("hosts, line 3")
    assert cause in refusal.value.message


@pytest.mark.parametrize(
    ("content", "cause"), [("# none\n", "names no host"), (CLEAN.encode("utf-16"), "UTF-8")]
)
def test_a_file_without_readable_hosts_is_refused(content, cause, hostfile):
    with pytest.raises(UsageError, match=cause):
        placement(["--hostfile", hostfile(content)])


@pytest.mark.parametrize("line", ["-f /dev/zero", "-H n[1-99999999999]", "-n 16777217"])
def test_what_is_past_a_limit_is_refused(line):
    with pytest.raises(LimitError):
        placement(line)


def test_the_host_option_takes_ranges_counts_users_and_addresses():
    given = parse_host_option(["n[1,3]:2 kim@a", "[fd00::1]:3,a,b:*"])
    assert given.hosts == [
        *(Host("n1", 2), Host("n3", 2), Host("a", None, "kim", mentions=2)),
        *(Host("fd00::1", 3), Host("b")),
    ]


def test_the_host_option_selects_from_a_host_file(hostfile):
    path = hostfile("a slots=2\nkim@b slots=3 port=22\nc\n")
    assert universe_hosts(placement(f"-f {path} -H b,a:1")) == [
        Host("b", 3, "kim", 22),
        Host("a", 1),
    ]
    with pytest.raises(UsageError, match=r"-H names d, but .* has only a,b,c"):
        placement(f"-f {path} -H d")


@pytest.mark.parametrize(
    "variable",
    [
        "OMPI_MCA_orte_default_hostfile",
        "PRTE_MCA_prte_default_hostfile",
        "HYDRA_HOST_FILE",
        "I_MPI_HYDRA_HOST_FILE",
    ],
)
def test_a_platform_names_the_host_file_unless_the_user_names_hosts(variable, hostfile):
    env = {variable: hostfile(CLEAN)}
    assert hosts(dry_map("", env)) == "ash ash birch"
    assert hosts(dry_map("-H oak", env)) == "oak"
    with pytest.raises(UsageError, match=variable):
        placement("", {variable: "missing"})


def test_a_platform_gives_bare_hosts_their_count(hostfile):
    path = hostfile("a\nb\nc slots=1\n")
    assert hosts(dry_map(f"-f {path} --mca orte_set_default_slots 2")) == "a a b b c"
    with pytest.raises(MappingError):
        dry_map(f"--hostfile {path} -n 6", {"OMPI_MCA_orte_set_default_slots": "2"})
    assert hosts(dry_map(f"-f {path} -n 6", {"I_MPI_PERHOST": "2"})) == "a a b b c c"


@pytest.mark.parametrize(
    "env",
    [
        {"OMPI_MCA_rmaps_base_oversubscribe": "yes"},
        {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"},
    ],
)
def test_a_platform_allows_oversubscribing(env):
    assert hosts(dry_map("-H a:1 -n 2 --map-by node", env)) == "a a"
    with pytest.raises(MappingError):
        dry_map("-H a:1 -n 2 --nooversubscribe", env)


def test_a_binding_from_a_variable_yields_to_the_command_line():
    env = {"OMPI_MCA_hwloc_base_binding_policy": "none"}
    assert cpus(dry_map("-n 1 --defaults openmpi", env)) == [None]
    assert cpus(dry_map("-n 1 --bind-to core", env)) == [[0]]


PIECES = [*"ab12 \t\n:@=[]-,#.%", "slots", "max_slots", "user", "port", "::", "999999999999"]


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=20))
def test_any_text_gives_hosts_or_our_error(text):
    for parse in (parse_host_option, lambda text: parse_hostfile(text, "f")):
        try:
            names = [host.name for host in parse(text).hosts]
        except (UsageError, LimitError) as error:
            assert error.remedy and error.message.isprintable()
        else:
            assert len(set(names)) == len(names) > 0
            assert not any(name.startswith("-") or set(name) & set("[], @") for name in names)
