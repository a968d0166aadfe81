"""Launch messages for the tests of what a node does with one."""

from collections import Counter

from pyrun.protocol.job import App, JobSpec
from pyrun.protocol.jobmap import JobMap, Layout
from pyrun.protocol.placement import Placement
from pyrun.protocol.tree import Launch


def map_of(nodes, layout=None):
    """A map with rank i on node `nodes[i]`. The nodes are n0, n1..., and first used in order."""
    counts = Counter(nodes)
    return JobMap(
        ",".join(f"n{node}" for node in counts),
        [len(nodes)],
        [(1, [number for node in nodes for number in (node, 1, 1)])],
        [layout or Layout(count) for count in counts.values()],
        [number for node in counts for number in (node, 1)],
    )


def launch_of(job_map, app=None, master_port=29400, preput=None, launch=None, **spec):
    apps = [app or App(["program"], "/")]
    job = JobSpec(apps, Placement(), **spec)
    made = Launch(7, 0, "family@7", job, job_map, 12, None, preput or {}, "10.0.0.1", master_port)
    return made.replace(**launch or {})
