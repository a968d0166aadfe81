"""Reporting the topologies of this node and all below it, merged so that each kind travels once."""

import asyncio
from functools import cache

from pyrun.mappers.machine import read_topology
from pyrun.orted.tree.children import Children
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.survey import Survey, Topologies
from pyrun.protocol.topology import Topology


def install(host: str, exchange: Exchange, children: Children) -> None:
    own = cache(read_topology)

    async def of_child(name: str) -> Topologies:
        try:
            found: Topologies = await exchange.ask(name, Survey())
        except DisconnectedError:
            return Topologies([])  # The head hears of the loss by itself.
        return found

    async def survey(_request: Survey, _call: Incoming) -> Topologies:
        below = asyncio.gather(*(of_child(child.name) for child in children.all))
        await asyncio.sleep(0)  # Let the children begin before we read our own.
        gpus = own().gpus
        alike = own().replace(gpus=tuple(gpu.replace(aliases=()) for gpu in gpus))
        kinds: dict[Topology, list[str]] = {alike: [host]}
        aliases = {host: tuple(gpu.aliases for gpu in gpus)} if gpus else {}
        for answer in await below:
            aliases |= answer.gpu_aliases
            for topology, names in answer.kinds:
                kinds.setdefault(topology, []).extend(names)
        return Topologies(list(kinds.items()), aliases)

    exchange.handle(Survey, survey)
