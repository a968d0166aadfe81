"""Requests that no client of ours would send cost only their sender."""

import resource
from contextlib import closing

import pytest

from pyrun.client.heads import connect
from pyrun.launcher.options.command_line import parse
from pyrun.protocol import client, tree
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.job import ShippedFile
from pyrun.protocol.placement import AppPlacement, HostList, Policy, RankEntry
from pyrun.protocol.topology import Topology
from support.universes import pretend, resident, until_told
from support.waiting import DEADLINE, until

HUGE = 1 << 62


def wrong_specs(spec):
    (app,), placement = spec.apps, spec.placement
    hosts = [("a[", [(1,) + (None,) * 6]), ("a", [(HUGE, -1, None, None, 0, 0, "?")]), ("", [])]
    policies = [
        *({"map_by": "?"}, {"bind_to": "?"}, {"rank_by": "?"}, {"mapper": "?"}),
        *({"map_by": "seq"}, {"map_by": "rankfile"}, {"map_by": "core", "cpus_per_rank": -1}),
        *({"map_by": "node", "per_object": -1}, {"cpu_list": [-1]}, {"per_device": "?"}),
    ]
    placements = [
        *({"apps": [AppPlacement(count)]} for count in (-1, HUGE)),
        *({"apps": [AppPlacement(1, HostList(*each))]} for each in hosts),
        *({"policy": Policy(**each)} for each in policies),
        *({"apps": []}, {"nnodes": -1}, {"gpus_per_rank": -1}),
        {"policy": Policy("rankfile"), "rank_entries": [RankEntry("a", [(-1, "?")])]},
        {"policy": Policy(bind_to="core"), "topology": Topology(*[()] * 7)},
        {"policy": Policy(bind_to="core"), "topology": Topology(*[((100_000,),)] * 7)},
    ]
    apps = [{"argv": []}, {"argv": ["\0"]}, {"argv": [""]}, {"cwd": "\0"}, {"env": {"=": "\0"}}]
    for changes in [
        *({"placement": placement.replace(**each)} for each in placements),
        *({"apps": [app.replace(**each)]} for each in apps),
        *({"apps": []}, {"apps": [app, app]}, {"env": {"PATH": "\0"}}, {"umask": -1}),
        *({"limits": {99: (1, 1)}}, {"limits": {resource.RLIMIT_NOFILE: (0, 0)}}),
        *({"terminal": (-1, HUGE)}, {"stdin": -9}, {"stdin": HUGE}, {"master_port": -1}),
        *({"timeout": 1e300}, {"max_restarts": -1}),
        *({"ship": [ShippedFile("", -1, b"")]}, {"name_server": b"?"}, {"no_env": ["?"]}),
    ]:
        yield spec.replace(**changes)


def against_the_protocol(spec):
    """The head hangs up on these, and on no others."""
    for changes in {"grace": -1.0}, {"timeout": float("nan")}:
        yield client.Submit(1, spec.replace(**changes))
    yield from (tree.StopRanks(1, 0, 9), client.Ready(), client.SubmitAlike(1, spec.apps, "", []))


@pytest.mark.slow
def test_no_request_harms_another_job_or_keeps_a_slot(pyrun, tmp_path):
    spec = parse(["-np", "1", "true"], pyrun.env).spec
    answered = [client.Submit(1, each) for each in wrong_specs(spec)]
    forbidden = list(against_the_protocol(spec))
    with resident(pyrun, pretend("a:4")) as universe:
        bystander, _ = universe.running(until_told("go"))
        for request in answered + forbidden:
            with closing(connect(universe.address)) as head:
                head.send(request)
                if any(request is each for each in forbidden):
                    with pytest.raises(DisconnectedError):
                        head.receive(DEADLINE)
                else:
                    while not isinstance(answer := head.receive(DEADLINE), client.Finished):
                        assert answer, f"Nothing came of {request}."
            assert bystander.running, f"{request}\n{bystander.so_far()}"
        until(lambda: len(universe.json("ps")["jobs"]) == 1, seen=lambda: universe.json("ps"))
        assert universe.nodes()["a"]["used"] == 1
        (tmp_path / "go").touch()
        bystander.finished().expect(0)


def test_a_job_of_far_too_many_ranks_is_refused_before_a_daemon_spends_memory_on_it(pyrun):
    limited = pyrun.under("prlimit", "--nofile=1000", f"--as={1 << 30}")
    with resident(limited) as universe:
        universe.pyrun("-np", 16_000_000, "true").expect(125, "descriptors", "ulimit")
        universe.pyrun.ok("-np", 1, "true")
