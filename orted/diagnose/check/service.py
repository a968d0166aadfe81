"""Serves Inspect and Connect: for this node and those below it, within the time given."""

import asyncio
import os
import platform
import sys
from collections.abc import AsyncIterator, Awaitable, Collection

from pyrun.mappers.slurm_step import in_step
from pyrun.orted.diagnose.check.containers import inspect_container
from pyrun.orted.diagnose.check.files import inspect_app
from pyrun.orted.diagnose.check.limits import inspect_limits
from pyrun.orted.diagnose.check.network import open_port, try_peers
from pyrun.orted.diagnose.check.scratch import inspect_scratch, unseen
from pyrun.orted.diagnose.check.site import inspect_site
from pyrun.orted.diagnose.inquiry import OWN_SHARE, ask_children
from pyrun.orted.diagnose.observed import ObservedNode
from pyrun.orted.inside import cleanup
from pyrun.orted.system import ship
from pyrun.orted.system.host_variables import on_another_host
from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.exchange import Incoming
from pyrun.protocol.check import Connect, Finding, Findings, Inspect, merge_findings
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import expand
from pyrun.protocol.job import App, JobSpec
from pyrun.protocol.version import RELEASE

_TO_CLEAR = 1.0  # Seconds, for the shipped files.
_SILENT = Finding(
    "hosts", "failed", "The daemon stopped answering.", "See whether the host is up or overloaded."
)
_SLOW = Finding(
    "program", "failed", "Reading its files took too long.", "See whether a file server hangs."
)


class CheckService:
    def __init__(self, daemon: ObservedNode) -> None:
        self._daemon = daemon

    def inspect(self, request: Inspect, _call: Incoming) -> Awaitable[Findings]:
        return self._everywhere(request, set(expand(request.hosts)))

    def connect(self, request: Connect, _call: Incoming) -> Awaitable[Findings]:
        return self._everywhere(request, request.ports)

    async def _everywhere(self, request: Inspect | Connect, hosts: Collection[str]) -> Findings:
        daemon = self._daemon

        async def here() -> Findings:
            if daemon.name not in hosts:
                return Findings()
            timeout = request.time_left * OWN_SHARE
            if isinstance(request, Connect):
                own = Findings(await try_peers(daemon.name, request.ports, timeout))
            else:
                own = await self._inspect(request, timeout, alone=len(hosts) == 1)
            return own.replace(findings=[f.replace(hosts=[daemon.name]) for f in own.findings])

        children = [c for c in daemon.children.all if any(name in hosts for name in c.names)]
        (below, unheard), own = await asyncio.gather(
            ask_children(daemon, children, request, request.time_left), here()
        )
        if silent := [name for name in unheard if name in hosts]:
            below.append(Findings([_SILENT.replace(hosts=silent)]))
        return merge_findings([own, *below])

    async def _inspect(self, request: Inspect, timeout: float, alone: bool) -> Findings:
        name, spec = self._daemon.name, request.spec
        versions = f"Python {platform.python_version()} and pyrun {RELEASE}"
        findings = [Finding("python", "ok", f"{versions} at {sys.executable}", digest=versions)]
        ranks = request.map.count_on(name) if request.map else 0
        try:
            async with asyncio.timeout(timeout):
                findings += await in_thread(inspect_site, spec, ranks)
                await _inspect_apps(spec, _apps_on(name, request), ranks, findings)
        except TimeoutError:
            findings.append(_SLOW)
        except PyrunError as error:
            findings.append(Finding("program", "failed", error.message, error.remedy))
        findings += inspect_limits(spec, ranks)
        return Findings(findings, {} if alone else {name: open_port(self._daemon)})


def _apps_on(host: str, request: Inspect) -> list[App]:
    """Those that the map puts there. A spare host may get any whose own hosts include it."""
    spec = request.spec
    if request.map and (seats := request.map.on(host)):
        return [spec.apps[number] for number in sorted({seat.app for seat in seats})]
    return [
        app
        for app, placed in zip(spec.apps, spec.placement.apps, strict=False)
        if not placed.hosts or host in expand(placed.hosts.names)
    ]


async def _inspect_apps(
    spec: JobSpec, apps: list[App], ranks: int, findings: list[Finding]
) -> None:
    """Adds to `findings`, so that what was found in time is kept."""
    folder, inherited = "", spec.env
    callers_host = spec.host == os.uname().nodename
    if not callers_host:
        inherited = on_another_host(spec.env, os.environ, in_step(os.environ))
    if spec.shipping:
        findings += await in_thread(inspect_scratch, spec)
        folder, _ = await in_thread(
            ship.unpack, spec.ship, undo=lambda late: cleanup.remove(late[0])
        )
    try:
        for app in apps:
            env = {k: v for k, v in inherited.items() if app.inherit is None or k in app.inherit}
            if skipped := unseen(app, spec):
                findings.append(skipped)
                continue
            started = app
            if folder:
                started = await in_thread(
                    ship.use_copies, app, spec.ship, folder, spec.shipping, env, callers_host
                )
            async for found in _inspect_one(started, spec, env | started.env, ranks):
                if folder:  # Its name differs from host to host.
                    text, subject = (
                        t.replace(folder, "(shipped)") for t in (found.text, found.subject)
                    )
                    found = found.replace(text=text, subject=subject)
                findings.append(found)
    finally:
        if folder:
            async with asyncio.timeout(_TO_CLEAR):
                await in_thread(cleanup.remove, folder)


async def _inspect_one(
    app: App, spec: JobSpec, env: dict[str, str], ranks: int
) -> AsyncIterator[Finding]:
    async for found in inspect_app(app, spec.named_preloads, env):
        yield found
    for found in await inspect_container(app, env, ranks, spec.shipping):
        yield found


def install(daemon: ObservedNode) -> None:
    service = CheckService(daemon)
    daemon.exchange.handle(Inspect, service.inspect)
    daemon.exchange.handle(Connect, service.connect)
