"""Slots: which hosts a job has, and how many ranks each of its apps may put on each.

Two numbers matter for a host. Its slots are filled before any host gets more. Its limit is never
passed: the slots if somebody stated them, and otherwise only what CPUs and GPUs demand.
"""

from collections.abc import Sequence

from pyrun.mappers.gpus import allowed_gpus, node_gpus
from pyrun.mappers.hardware import Hardware, History
from pyrun.mappers.hosts import brief
from pyrun.mappers.pinning_words import hydra_pinning
from pyrun.protocol.errors import MappingError
from pyrun.protocol.placement import MAX_RANKS, Host, NodeOffer, Placement
from pyrun.protocol.topology import Topology

UNLIMITED = MAX_RANKS


class Node:
    """A node of the job being mapped. `slots` and `limit` are for all of its apps together."""

    __slots__ = (
        "allowed_gpus",
        "cpus",
        "devices",
        "hardware",
        "history",
        "limit",
        "offer",
        "pinning",
        "slots",
        "topology",
        "usable_cpus",
    )

    def __init__(self, offer: NodeOffer, placement: Placement) -> None:
        self.offer = offer
        self.topology: Topology | None = placement.topology or offer.topology
        cores, threads = offer.cores, offer.threads
        if placement.topology:
            cores, threads = len(placement.topology.core), len(placement.topology.hwthread)
        self.cpus = threads if placement.policy.thread_cpus else cores
        # A quota lowers the counts that nobody stated, and never a limit.
        self.usable_cpus = min(self.cpus, (not placement.topology and offer.quota) or self.cpus)
        self.slots = self.limit = 0
        self.hardware: Hardware | None = None
        self.history: History = ()
        self.pinning = placement.policy.pinning
        self.devices = node_gpus(placement.topology, offer.topology)
        self.allowed_gpus = allowed_gpus(placement, offer, self.devices)

    @property
    def gpus(self) -> int:
        return len(self.allowed_gpus)

    @property
    def free_gpus(self) -> tuple[int, ...]:
        return tuple(index for index in self.allowed_gpus if index not in self.offer.used_gpus)


class Room:
    """What one app may do on one node. A mapper needs only `name`, `slots` and `limit`."""

    __slots__ = (
        "idle_limit",
        "idle_slots",
        "limit",
        "name",
        "node",
        "rounds",
        "slot_limit",
        "slots",
    )

    def __init__(self, node: Node, slots: int, limit: int) -> None:
        self.node = node
        self.name = node.offer.name
        # As if no other job or app were there: a job's size must not depend on the load.
        self.idle_slots, self.idle_limit = slots, limit
        self.slots, self.limit, self.slot_limit = slots, limit, limit
        self.rounds: tuple[int, ...] | None = None

    def refresh(self, placement: Placement) -> None:
        """Take off what other jobs and earlier apps hold, and what binding and GPUs rule out."""
        node, offer = self.node, self.node.offer
        placed = sum(node.history)
        slots = min(self.idle_slots, node.slots - placed)
        limit = min(self.idle_limit, node.limit - placed)
        if offer.used_slots:
            shared = max(node.cpus, node.slots) if offer.slots is None else offer.slots
            free = shared - offer.used_slots - placed
            slots = min(slots, free)
            if offer.slots is not None and not placement.policy.oversubscribe:
                limit = min(limit, free)
        self.slot_limit = limit = max(0, limit)
        if node.hardware:
            self.rounds = node.hardware.rounds(node.history)
            if self.rounds is not None:
                limit = min(limit, sum(self.rounds))
        if placement.gpus_per_rank:
            limit = min(limit, self.gpu_limit(placement.gpus_per_rank))
        if len(node.free_gpus) < placement.gpus_per_node:
            limit = 0
        self.limit = limit
        self.slots = max(0, min(slots, limit))

    def gpu_limit(self, gpus_per_rank: int) -> int:
        return max(0, len(self.node.free_gpus) // gpus_per_rank - sum(self.node.history))


def rooms_by_app(placement: Placement, offers: Sequence[NodeOffer]) -> list[list[Room]]:
    """Each app's rooms, in the order of its hosts."""
    policy = placement.policy
    named = [app.hosts.unfold() if app.hosts else None for app in placement.apps]
    granted = placement.granted.unfold() if placement.granted else None
    hosts = granted or [host for each in named for host in each or ()]
    chosen = _offers_for(hosts, offers) if hosts else offers
    if placement.nnodes:
        chosen = _first_nodes(chosen, placement, prefer_idle=not hosts)
    nodes = {offer.name: Node(offer, placement) for offer in chosen}

    def rooms_for(hosts: list[Host]) -> list[Room]:
        present = (host for host in hosts if host.name in nodes)
        return [_room(nodes[host.name], host, placement) for host in present]

    own = [None if each is None else rooms_for(each) for each in named]
    if granted:
        parts = rooms_for(granted)
    elif hosts:
        parts = [room for rooms in own for room in rooms or ()]
    else:
        parts = [_room(node, Host("", node.offer.slots), placement) for node in nodes.values()]
    for room in parts:
        room.node.slots += room.slots
        room.node.limit += room.limit
    for node in nodes.values():
        if node.offer.slots is not None and not policy.oversubscribe:
            node.limit = min(node.limit, node.offer.slots)
    return [
        [Room(node, node.slots, node.limit) for node in nodes.values()] if rooms is None else rooms
        for rooms in own
    ]


def _room(node: Node, host: Host, placement: Placement) -> Room:
    policy, slots = placement.policy, host.slots
    if slots is None:
        slots = host.mentions or (node.cpus if node.offer.slots is None else node.offer.slots)
    strict = policy.defaults == "openmpi" or policy.oversubscribe is False
    binding = host.slots is not None or strict
    limit = slots if binding and not policy.oversubscribe else UNLIMITED
    if host.max_slots is not None:
        limit = min(limit, host.max_slots)
    if host.slots is None and not host.mentions and node.offer.slots is None:
        slots = node.usable_cpus
    counted = host.name and (host.slots is not None or (host.mentions or 1) > 1)
    if placement.gpus_per_node and not counted:
        slots = placement.gpus_per_node
    if host.binding:
        source = f"binding={host.binding} of {host.name}"
        node.pinning = hydra_pinning(host.binding, None, source)
    return Room(node, min(slots, limit), limit)


def _offers_for(hosts: list[Host], offers: Sequence[NodeOffer]) -> list[NodeOffer]:
    by_name = {offer.name: offer for offer in offers}
    names = dict.fromkeys(host.name for host in hosts)
    missing = [name for name in names if name not in by_name]
    if missing:
        raise MappingError(
            f"The job names {brief(missing)}, but the universe has only {brief(by_name)}.",
            "Name hosts of the universe, or start one that has them.",
        )
    return [by_name[name] for name in names]


def _first_nodes(
    offers: Sequence[NodeOffer], placement: Placement, prefer_idle: bool
) -> list[NodeOffer]:
    least = placement.min_nodes or placement.nnodes or 1
    if len(offers) < least:
        raise MappingError(
            f"--nnodes asks for {'at least ' * bool(placement.min_nodes)}{least} nodes, but the "
            f"job has {len(offers)}: {brief(offer.name for offer in offers)}.",
            f"Use --nnodes {len(offers)}, or name more hosts with -H or --hostfile.",
        )
    ranked = sorted(offers, key=lambda offer: offer.used_slots) if prefer_idle else offers
    if prefer_idle and placement.gpus_per_node:
        wanted = placement.gpus_per_node
        ranked = sorted(ranked, key=lambda offer: len(Node(offer, placement).free_gpus) < wanted)
    names = {offer.name for offer in ranked[: placement.nnodes]}
    return [offer for offer in offers if offer.name in names]
