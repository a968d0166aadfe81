"""Reporting the topologies of this node and all below it, merged so that each kind travels once."""

import asyncio

from pyrun.mappers.machine import own_topology
from pyrun.orted.tree.children import Children
from pyrun.orted.tree.exchange import Exchange, Incoming
from pyrun.protocol.errors import DisconnectedError
from pyrun.protocol.survey import Survey, Topologies
from pyrun.protocol.topology import Topology


def install(host: str, exchange: Exchange, children: Children) -> None:
    async def of_child(name: str) -> Topologies:
        try:
            found: Topologies = await exchange.ask(name, Survey())
        except DisconnectedError:
            return Topologies([])  # The head hears of the loss by itself.
        return found

    async def of_this_node() -> Topologies:
        gpus = own_topology().gpus
        alike = own_topology().replace(gpus=tuple(gpu.replace(aliases=()) for gpu in gpus))
        return Topologies([(alike, [host])], {host: tuple(g.aliases for g in gpus)} if gpus else {})

    async def survey(_request: Survey, _call: Incoming) -> Topologies:
        below = (of_child(child.name) for child in children.all)
        kinds: dict[Topology, list[str]] = {}
        aliases: dict[str, tuple[tuple[str, ...], ...]] = {}
        for answer in await asyncio.gather(*below, of_this_node()):  # They begin before we read.
            aliases |= answer.gpu_aliases
            for topology, names in answer.kinds:
                kinds.setdefault(topology, []).extend(names)
        return Topologies(list(kinds.items()), aliases)

    exchange.handle(Survey, survey)
