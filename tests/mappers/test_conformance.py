"""What other launchers and Slurm were seen to do; conformance/README.md has the rules."""

import json

import pytest

from pyrun.launcher.display.map_view import map_as_json
from pyrun.launcher.options.command_line import parse
from pyrun.mappers.mapping import universe_hosts
from pyrun.protocol.errors import PyrunError
from support.maps import CONFORMANCE, cases, dry_run_map, placement
from support.needs import need_hwloc


def arguments(case):
    need_hwloc()
    topology = CONFORMANCE / "topologies" / f"{case['topology']}.xml"
    return [
        "--defaults",
        "openmpi",
        "--dry-run",
        "--json",
        "--topology",
        str(topology),
        *case["args"],
    ]


def rows(text):
    ranks = json.loads(text)["ranks"]
    assert [each["rank"] for each in ranks] == list(range(len(ranks)))
    return [[each["host"], each["app"], each["cpus"]] for each in ranks]


def write_files(case, folder):
    for name, text in case["files"].items():
        (folder / name).write_text(text)


MAPPING = cases("mapping.jsonl")


@pytest.mark.parametrize("case", MAPPING, ids=lambda case: case["id"])
def test_ranks_go_where_open_mpi_puts_them(case, tmp_path, monkeypatch):
    write_files(case, tmp_path)
    monkeypatch.chdir(tmp_path)
    if "refused" in case:
        with pytest.raises(PyrunError) as refusal:
            dry_run_map(parse(arguments(case), {}).spec.placement)
        assert refusal.value.remedy
        return
    jobmap = dry_run_map(parse(arguments(case), {}).spec.placement)
    assert rows("".join(map_as_json(jobmap, "openmpi"))) == case["ranks"]
    for rank, (host, app, cpus) in enumerate(case["ranks"]):
        seat = jobmap.seat(rank)
        assert (jobmap.host_of(rank), seat.app, seat.cpus) == (host, app, cpus and tuple(cpus))


@pytest.mark.parametrize("case", MAPPING[::90], ids=lambda case: case["id"])
def test_the_command_itself_gives_the_same(case, pyrun):
    write_files(case, pyrun.cwd)
    result = pyrun(arguments(case)).expect(125 if "refused" in case else 0)
    assert "refused" in case or rows(result.stdout) == case["ranks"]


@pytest.mark.parametrize("case", cases("hydra.jsonl"), ids=lambda case: case["id"])
def test_ranks_go_where_hydra_and_intel_mpi_put_them(case, tmp_path, monkeypatch):
    write_files(case, tmp_path)
    monkeypatch.chdir(tmp_path)
    invocation = parse(arguments(case)[2:], case["env"])
    assert invocation.style == "hydra"
    placement = invocation.spec.placement
    whole = sorted(cpu for (cpu,) in placement.topology.hwthread)

    def allowed(ranks):
        return [[host, app, cpus or whole] for host, app, cpus in ranks]

    ours = rows("".join(map_as_json(dry_run_map(placement), "hydra")))
    assert allowed(ours) == allowed(case["ranks"])


@pytest.mark.parametrize("case", cases("slurm-env.jsonl"), ids=lambda case: case["request"])
def test_slots_are_those_that_slurm_granted(case):
    granted = universe_hosts(placement("", case["env"]))
    assert [[host.name, host.slots] for host in granted] == case["nodes"]
