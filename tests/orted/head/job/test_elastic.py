import asyncio
from types import SimpleNamespace

from pyrun.orted.head.job import elastic
from pyrun.orted.head.start_failures import explain
from pyrun.protocol.membership import StartFailure
from pyrun.protocol.placement import Host
from pyrun.protocol.settings import UniverseSettings

WORDS = {"locked": "Permission denied (publickey).", "booting": "Connection refused"}


async def test_a_host_that_rejects_the_login_does_not_end_the_tries_for_another(monkeypatch):
    monkeypatch.setattr(elastic, "_FIRST_PAUSE", 0)
    tries = asyncio.Queue()

    async def start_daemons(hosts):
        tries.put_nowait([host.name for host in hosts])
        failures = [StartFailure([h.name], "launcher", "ssh", WORDS[h.name]) for h in hosts]
        raise explain(failures, UniverseSettings())

    names = SimpleNamespace(hosts=list(map(Host, WORDS)))
    nodes = SimpleNamespace(unstarted=[], left={}, up={}, names=names)
    nodes.start_more = nodes.start_daemons = start_daemons
    regaining = asyncio.create_task(elastic.regain_hosts(nodes, most=2))
    try:
        async with asyncio.timeout(10):
            assert await tries.get() == ["locked", "booting"]
            assert await tries.get() == ["booting"]
    finally:
        regaining.cancel()
