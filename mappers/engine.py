"""The steps of mapping, in order: hosts, defaults, placing, binding, ranking, GPUs."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby, islice

from pyrun.mappers import ranking
from pyrun.mappers.gpus import assign_gpus
from pyrun.mappers.hardware import Hardware, masks_of
from pyrun.mappers.mapper import MAPPERS, AppRequest, Counts, Mapper, RankOrder
from pyrun.mappers.pinning import pin
from pyrun.mappers.refusals import does_not_fit
from pyrun.mappers.rules import Rules, resolve
from pyrun.mappers.slots import Node, Room, rooms_by_app
from pyrun.protocol.errors import LimitError, MappingError, PyrunError
from pyrun.protocol.hostlist import fold, fold_numbers
from pyrun.protocol.jobmap import JobMap, Layout, Sweep
from pyrun.protocol.placement import MAX_RANKS, NodeOffer, Placement, RankEntry
from pyrun.protocol.topology import LEVELS, Topology

# A node's layout, and its turns in each app's ranking.
_Outcome = tuple[Layout, list[ranking.Turns]]


def build_map(placement: Placement, offers: Sequence[NodeOffer]) -> JobMap:
    if first_few := _likely_nodes(placement, offers):
        try:
            return map_on(placement, first_few)
        except MappingError:
            pass  # They lack CPUs or GPUs, which later nodes may have.
    return map_on(placement, offers)


def _likely_nodes(placement: Placement, offers: Sequence[NodeOffer]) -> list[NodeOffer]:
    """For a small job that fills a large universe in order: if it fits these, it goes there."""
    app, *others = placement.apps
    policy = placement.policy
    if others or not app.count or 4 * app.count > len(offers):
        return []
    chooses_hosts = app.hosts or placement.granted or placement.nnodes or policy.mapper
    spreads = policy.span or policy.per_object or policy.map_by not in (None, "slot", *LEVELS)
    if chooses_hosts or spreads or policy.oversubscribe or policy.deals:
        return []
    open_ = (offer for offer in offers if offer.slots is None or offer.used_slots < offer.slots)
    first_few = list(islice(open_, app.count))
    return first_few if all(offer.slots is not None for offer in first_few) else []


def map_on(placement: Placement, offers: Sequence[NodeOffer]) -> JobMap:
    """The map by the full rules, with no short cut."""
    mapper = MAPPERS.select(placement.policy, placement.policy.mapper)
    rooms = rooms_by_app(placement, offers)
    nodes = list(dict.fromkeys(room.node for each in rooms for room in each))
    rules = resolve(placement.policy)
    _attach_hardware(nodes, rules)
    counts = [
        app.count or _natural_count(mapper, AppRequest(placement, rules, index, rooms[index]))
        for index, app in enumerate(placement.apps)
    ]
    if sum(counts) > MAX_RANKS:
        raise LimitError(
            f"The job would have {sum(counts):,} ranks, and the most is {MAX_RANKS:,}.",
            "Ask for fewer with -n.",
        )
    uncounted_seq = rules.map_by == "seq" and not any(app.count for app in placement.apps)
    if (sum(counts) <= 2 or uncounted_seq) and rules != resolve(placement.policy, small_job=True):
        rules = resolve(placement.policy, small_job=True)
        _attach_hardware(nodes, rules)

    used: dict[Node, int] = {}  # In the order in which they first got a rank, with their index.
    orders: list[list[Node] | None] = []
    for index, count in enumerate(counts):
        app = AppRequest(placement, rules, index, rooms[index], count, sum(counts[:index]))
        orders.append(_place(mapper, app, used))
    return _assemble(placement, rules, counts, used, orders)


def _attach_hardware(nodes: Sequence[Node], rules: Rules) -> None:
    if not rules.uses_hardware:
        return
    by_identity: dict[tuple[int, tuple[int, ...]], Hardware] = {}  # Hashing a topology is slow.
    by_value: dict[tuple[Topology, tuple[int, ...]], Hardware] = {}
    for node in nodes:
        topology, used = _topology_of(node), node.offer.used_cpus
        if (id(topology), used) not in by_identity:
            hardware = by_value.get((topology, used))
            if hardware is None:
                hardware = Hardware(node.offer.name, masks_of(topology), rules, used)
                by_value[topology, used] = hardware
            by_identity[id(topology), used] = hardware
        node.hardware = by_identity[id(topology), used]


def _topology_of(node: Node) -> Topology:
    if node.topology is None:
        raise MappingError(
            f"The topology of {node.offer.name} is not known.", "Describe it with --topology."
        )
    return node.topology


def _natural_count(mapper: Mapper, app: AppRequest) -> int:
    count = mapper.natural_count(app)
    if count is not None:
        return max(1, count)
    placement, rooms = app.placement, app.rooms
    count = sum(room.idle_slots for room in rooms if room.node.gpus >= placement.gpus_per_node)
    if app.rules.width > 1:
        nodes = (room.node for room in rooms)
        cpus = (min(node.hardware.cpu_count, node.usable_cpus) for node in nodes if node.hardware)
        count = min(count, sum(each // app.rules.width for each in cpus))
    if placement.gpus_per_rank:
        each_has = (min(r.idle_limit, r.node.gpus // placement.gpus_per_rank) for r in rooms)
        count = min(count, sum(each_has))
    if placement.apps[app.index].hosts is None:  # It gets what the other apps leave.
        count -= sum(other.count or 0 for other in placement.apps)
    return max(1, count)


def _place(mapper: Mapper, app: AppRequest, used: dict[Node, int]) -> list[Node] | None:
    """Book one app's ranks on its nodes. Returns each rank's node, if the mapper fixed that."""
    for room in app.rooms:
        room.refresh(app.placement)
    answer = _ask(mapper, app)
    if isinstance(answer, RankOrder):
        order = [app.rooms[index].node for index in answer.rooms]
        counts = [(app.rooms[index], count) for index, count in Counter(answer.rooms).items()]
    else:
        order = None
        counts = [pair for pair in zip(app.rooms, answer.per_room, strict=True) if pair[1]]
    _check_fit(app, counts)
    for room, count in counts:
        node = room.node
        node.history += (0,) * (app.index - len(node.history)) + (count,)
        used.setdefault(node, len(used))
    return order


def _ask(mapper: Mapper, app: AppRequest) -> Counts | RankOrder:
    """Another package's mapper runs in the head, where its bug must fail only this job."""
    try:
        answer = mapper.place(app)
        if isinstance(answer, RankOrder):
            sound = len(answer.rooms) <= app.count and set(answer.rooms) <= {*range(len(app.rooms))}
        else:
            each = answer.per_room
            sound = len(each) == len(app.rooms) and sum(each) <= app.count
            sound = sound and all(type(count) is int and count >= 0 for count in each)
        problem = "" if sound else "its answer does not match the ranks and hosts that it was given"
    except PyrunError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem:
        raise MappingError(
            f"The mapper {type(mapper).__module__}.{type(mapper).__name__} failed: {problem}.",
            "Report it to the mapper's authors.",
        )
    return answer


def _check_fit(app: AppRequest, counts: list[tuple[Room, int]]) -> None:
    for room, count in counts:
        if count > room.limit:
            raise does_not_fit(app, count, [room], room.limit)
    placed = sum(count for _, count in counts)
    if placed < app.count:
        raise does_not_fit(app, app.count, app.rooms, placed)


def _assemble(
    placement: Placement,
    rules: Rules,
    counts: list[int],
    used: dict[Node, int],
    orders: list[list[Node] | None],
) -> JobMap:
    outcomes = _outcomes(placement, rules, used, orders)
    sweeps: list[Sweep] = []
    for index, order in enumerate(orders):
        if order is None:
            sweeps += ranking.sweeps([turns[index] for _, turns in outcomes])
        else:
            sweeps.append(ranking.sweep_of_order([used[node] for node in order]))
    layouts: dict[Layout, int] = {}
    numbers: dict[int, int] = {}  # By identity first, as hashing a layout costs its ranks.
    for layout, _ in outcomes:
        if id(layout) not in numbers:
            numbers[id(layout)] = layouts.setdefault(layout, len(layouts))
    runs: list[int] = []
    for number, alike in groupby(numbers[id(layout)] for layout, _ in outcomes):
        runs += number, len(list(alike))
    return JobMap(fold(node.offer.name for node in used), counts, sweeps, list(layouts), runs)


def _outcomes(
    placement: Placement, rules: Rules, used: dict[Node, int], orders: list[list[Node] | None]
) -> list[_Outcome]:
    pinned: dict[Node, list[RankEntry]] = {}
    if rules.map_by == "rankfile" and rules.bind:
        each_rank = (node for order in orders for node in order or ())
        for node, entry in zip(each_rank, placement.rank_entries, strict=False):
            pinned.setdefault(node, []).append(entry)
    known: dict[object, _Outcome] = {}
    outcomes = []
    for node in used:
        node.history += (0,) * (len(orders) - len(node.history))
        gpus = None
        if placement.wants_gpus:
            gpus = id(node.offer.topology), tuple(node.allowed_gpus), node.offer.used_gpus
        pinning = node.pinning and (node.pinning, id(node.topology), node.offer.used_cpus)
        kind = node if pinned else (node.hardware, node.history, gpus, pinning)
        if kind not in known:
            bindings, turns = _bind_and_rank(node, rules, pinned.get(node))
            if node.pinning:
                masks, name = masks_of(_topology_of(node)), node.offer.name
                bindings = pin(node.pinning, masks, sum(node.history), name, node.offer.used_cpus)
            known[kind] = _layout(node, bindings, placement), turns
        outcomes.append(known[kind])
    return outcomes


def _bind_and_rank(
    node: Node, rules: Rules, entries: list[RankEntry] | None
) -> tuple[list[int], list[ranking.Turns]]:
    """The bindings of a node's ranks, by local rank (none if unbound), and its turns."""
    hardware = node.hardware
    turns = [ranking.plain_turns(rules.rank_by, count) if count else () for count in node.history]
    if hardware is None:
        return [], turns
    if entries:
        return hardware.pin(node.offer.name, entries), turns
    bindings = []
    for index, placed in enumerate(hardware.place(node.history)):
        if placed and rules.rank_level:
            objects = hardware.masks.levels[rules.rank_level]
            placed, turns[index] = ranking.order_by_objects(rules.rank_by, placed, objects)
        bindings += [binding for _, binding in placed]
    return bindings if any(bindings) else [], turns


def _layout(node: Node, bindings: list[int], placement: Placement) -> Layout:
    count, gpus_per_rank = sum(node.history), placement.gpus_per_rank
    booked = node.free_gpus[: placement.gpus_per_node]
    shared = fold_numbers(node.allowed_gpus if placement.takes_all_gpus else booked)
    shown = (shared,) * count if booked else ()
    if not (bindings or gpus_per_rank):
        return Layout(count, gpus=shown, shared_gpus=shared)
    masks = node.hardware.masks if node.hardware else masks_of(_topology_of(node))
    cpus = {binding: masks.cpus(binding) for binding in set(bindings)}
    texts = {binding: fold_numbers(each) for binding, each in cpus.items()}
    gpus = []
    if gpus_per_rank:
        each_rank = bindings or [0] * count
        gpus = assign_gpus(masks, node.devices, node.free_gpus, each_rank, gpus_per_rank)
    taken = fold_numbers(sorted({cpu for each in cpus.values() for cpu in each}))
    return Layout(
        count,
        tuple(map(texts.__getitem__, bindings)),
        shown or tuple(map(fold_numbers, gpus)),
        taken,
        shared,
    )
