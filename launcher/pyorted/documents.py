"""The records of a head as `--json` shows them. Programs rely on these keys: only add to them."""

from typing import Any

from pyrun.protocol.names import Published
from pyrun.protocol.registry import SegmentSize, SubscriptionState, TriggerState
from pyrun.protocol.standby import NAME_PREFIX
from pyrun.protocol.status import JobStatus, NodeStatus, RankUsage, Status

Document = dict[str, Any]


def kind(status: Status) -> str:
    if status.resident:
        return "resident"
    return "standby" if status.name.startswith(NAME_PREFIX) else "one-shot"


def universe(status: Status) -> Document:
    return {
        "name": status.name,
        "state": status.state,
        "resident": status.resident,
        "standby": kind(status) == "standby",
        "host": status.host,
        "pid": status.pid,
        "release": status.release,
        "started": status.started,
        "now": status.now,
        "running": status.running,
        "queued": status.queued,
        "nodes": list(map(node, status.nodes)),
        "contact_file": status.contact_file,
        "log": status.log,
    }


def node(status: NodeStatus) -> Document:
    return {
        "name": status.name,
        "state": status.state,
        "slots": status.slots,
        "used": status.used,
        "cores": status.cores,
        "pid": status.pid,
        "used_cpus": status.used_cpus,
        "used_gpus": status.used_gpus,
        "reason": status.reason,
    }


def job(status: JobStatus) -> Document:
    return {
        "job": status.job,
        "title": status.title,
        "state": status.state,
        "size": status.size,
        "hosts": status.hosts,
        "parent": status.parent,
        "restarts": status.restarts,
        "submitted": status.submitted,
        "launched": status.launched,
    }


def rank(host: str, usage: RankUsage) -> Document:
    return {
        "host": host,
        "rank": usage.rank,
        "pid": usage.pid,
        "state": usage.state,
        "returncode": usage.returncode,
        "cpu": usage.cpu,
        "memory": usage.memory,
    }


def segment(found: SegmentSize, entries: list[Document]) -> Document:
    return {"name": found.name, "entries": entries, "size": found.size}


def trigger(state: TriggerState) -> Document:
    return {
        "segment": state.segment,
        "name": state.name,
        "counters": [
            {"tokens": c.tokens, "key": c.key, "at_least": c.at_least, "at_most": c.at_most}
            for c in state.counters
        ],
        "counts": state.counts,
        "once": state.once,
        "fired": state.fired,
        "job": state.job,
        "rank": state.rank,
    }


def subscription(state: SubscriptionState) -> Document:
    return {
        "id": state.id,
        "segment": state.segment,
        "trigger": state.trigger,
        "queries": state.queries,
        "job": state.job,
        "rank": state.rank,
        "backlog": state.backlog,
    }


def name(published: Published, value: object) -> Document:
    return {
        "name": published.name,
        "value": value,
        "form": published.form,
        "scope": published.scope,
        "job": published.job,
        "rank": published.rank,
        "run": published.run,
    }
