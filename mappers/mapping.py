"""The head's side of mapping: a placement and the nodes' offers in, a map out."""

from collections.abc import Collection, Sequence

from pyrun.protocol.jobmap import JobMap, Layout
from pyrun.protocol.placement import AppPlacement, Host, NodeOffer, Placement


def universe_hosts(placement: Placement) -> list[Host]:
    return []


def needs_topology(placement: Placement) -> bool:
    return False


def map_job(placement: Placement, nodes: Sequence[NodeOffer]) -> JobMap:
    sizes = [app.count or nodes[0].cores for app in placement.apps]
    return JobMap(nodes[0].name, sizes, [(1, [0, 1, sum(sizes)])], [Layout(sum(sizes))], [0, 1])


def without_hosts(placement: Placement, lost: Collection[str]) -> Placement:
    return placement


def simple_placement(counts: Sequence[int], hosts: Sequence[str] | None = None) -> Placement:
    return Placement([AppPlacement(count) for count in counts])
