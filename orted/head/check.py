"""The head's part of `pyrun --check`: who is there, whether the job maps, and what hosts find."""

from collections.abc import Iterator

from pyrun.mappers.mapping import universe_hosts, without_hosts
from pyrun.orted.head.nodes import Nodes
from pyrun.orted.head.queue import Queue
from pyrun.orted.head.start_failures import explain_each
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol import check
from pyrun.protocol.check import Finding, Findings
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.phrases import counted, name_hosts


def _absences(nodes: Nodes, universe: str, missing: list[str]) -> Iterator[Finding]:
    """Why these hosts are not in the universe."""
    unexplained = dict.fromkeys(missing)
    for hosts, cause, remedy in explain_each(nodes.unstarted, nodes.settings):
        if hosts := [host for host in hosts if host in unexplained]:
            for host in hosts:
                del unexplained[host]
            yield Finding("hosts", "failed", f"No daemon started: {cause}", remedy, hosts=hosts)
    for host in unexplained:
        if host in nodes.lost:
            cause, remedy = f"Lost. {nodes.lost[host]}", "See whether the host is up."
        else:
            cause, remedy = f"Not in the universe {universe}.", "`pyorted status` lists its hosts."
        yield Finding("hosts", "failed", cause, remedy, hosts=[host])


def install(exchange: Exchange, nodes: Nodes, queue: Queue, universe: str) -> None:
    async def serve(request: check.Check, _call: Incoming) -> Findings:
        spec = request.spec.replace(placement=await nodes.names.looked_up(request.spec))
        named = [host.name for host in universe_hosts(spec.placement)]
        hosts = [host for host in named or nodes.up if host in nodes.up]
        missing = [host for host in named if host not in nodes.up]
        findings, job_map = list(_absences(nodes, universe, missing)), None
        try:
            placement = without_hosts(spec.placement, missing) if missing else spec.placement
            await nodes.until_mappable(placement)
            job_map = queue.map_alone(placement)
        except PyrunError as error:
            if not missing:  # Or that is the cause, and has been said.
                findings.append(Finding("map", "failed", error.message, error.remedy))
        if job_map and not missing:
            mapped = f"{counted(job_map.size, 'rank')} on {name_hosts(job_map.hosts)}"
            findings.append(Finding("map", "ok", mapped))
        pieces = [Findings(findings)]
        if hosts:
            inspect = check.Inspect(spec, job_map, fold(hosts), check.INSPECT_TIME)
            pieces.append(await exchange.ask(nodes.root, inspect))
        if len(ports := pieces[-1].ports) > 1:
            connect = check.Connect(ports, check.CONNECT_TIME)
            pieces.append(await exchange.ask(nodes.root, connect))
        return check.merge_findings(pieces)

    exchange.handle(check.Check, serve)
