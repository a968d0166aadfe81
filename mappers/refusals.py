"""Why an app does not fit: the numbers that clash, and the flag that would help."""

from pyrun.mappers.gpu_lists import flaws
from pyrun.mappers.hosts import brief
from pyrun.mappers.mapper import AppRequest
from pyrun.mappers.slots import Room
from pyrun.protocol.errors import MappingError
from pyrun.protocol.phrases import counted
from pyrun.protocol.placement import Placement

_LIST_THEM = "list the devices in CUDA_VISIBLE_DEVICES: for another host, in its own login."


def does_not_fit(app: AppRequest, count: int, rooms: list[Room], placed: int) -> MappingError:
    """The refusal for `count` ranks that should go to `rooms`, where only `placed` can."""
    placement = app.placement
    asked = f"{counted(count, 'rank')} {'was' if count == 1 else 'were'} asked for"
    if len(placement.apps) > 1:
        asked += f" in app {app.index}"
    hosts = brief(room.name for room in rooms)
    shared = any(room.node.offer.used_slots or any(room.node.history) for room in rooms)
    left = " left" if shared else ""
    fewer = f"Use -n {placed}" if placed and count == app.count else "Ask for fewer ranks"
    if short := [room for room in rooms if len(room.node.free_gpus) < placement.gpus_per_node]:
        has = len(short[0].node.free_gpus)
        return MappingError(
            f"--gpus-per-node asks for {placement.gpus_per_node}, but {short[0].name} has "
            f"{counted(has, 'GPU')}{left}.{narrowed(short, app.placement)}",
            f"Use --gpus-per-node {has}, or other hosts."
            if has
            else f"Leave out --gpus-per-node, or {_LIST_THEM}",
        )
    slots = sum(room.slot_limit for room in rooms)
    if slots < count or all(room.limit == room.slot_limit for room in rooms):
        return _too_few_slots(app, asked, f"{left} on {hosts}", min(slots, count), placed, fewer)
    per_rank = placement.gpus_per_rank
    if per_rank and any(room.limit == room.gpu_limit(per_rank) < room.slot_limit for room in rooms):
        gpus = sum(len(room.node.free_gpus) for room in rooms)
        return MappingError(
            f"{asked} with {counted(per_rank, 'GPU')} each, but there is room for {placed:,}"
            f"{left} on {hosts}, with {counted(gpus, 'GPU')} in all."
            f"{narrowed(rooms, app.placement)}",
            f"{fewer}, lower --gpus-per-rank, or add hosts."
            if gpus
            else f"Leave out --gpus-per-rank, or {_LIST_THEM}",
        )
    return _too_few_cpus(app, asked, rooms, f"{placed:,}{left} on {hosts}", fewer)


def narrowed(rooms: list[Room], placement: Placement) -> str:
    """A further sentence, if the caller's list of GPUs leaves out some of a node's."""
    lists = placement.gpu_lists.here if placement.gpu_lists else {}
    if flaw := next(flaws(lists), None):
        return f" {flaw}"
    for room in rooms:
        if room.node.gpus < sum(not gpu.integrated for gpu in room.node.devices):
            names = ",".join(gpu.name for gpu in room.node.devices)
            return f" Of the GPUs {names} of {room.name}, your own list has {room.node.gpus}."
    return ""


def _too_few_slots(
    app: AppRequest, asked: str, where: str, slots: int, placed: int, fewer: str
) -> MappingError:
    hosts = app.placement.apps[app.index].hosts or app.placement.granted
    source = f" (from {hosts.origin})" if hosts and hosts.origin else ""
    policy = app.rules.policy
    per_node = policy.per_object or policy.per_device
    judged_by_cpus = policy.deals or (per_node and policy.defaults != "openmpi")
    if "allocation" in source and judged_by_cpus and not policy.oversubscribe:
        return MappingError(
            f"{asked}, but there is room for {placed:,}{where}{source}, at a CPU for each rank.",
            "Ask the scheduler for more CPUs (with Slurm, --cpus-per-task), or pass "
            "--oversubscribe to let ranks share them.",
        )
    if policy.oversubscribe or (policy.deals and policy.oversubscribe is None):
        return MappingError(
            f"{asked}, but max_slots allows {placed:,}{where}{source}.",
            f"{fewer}, add hosts, or raise max_slots.",
        )
    if slots > placed and app.rules.policy.per_object:
        problem = f"the pattern gets only {placed:,} into the slots"
    else:
        problem = f"there {'is' if slots == 1 else 'are'} {counted(slots, 'slot')}"
    remedy = f"{fewer}, add hosts, or pass --oversubscribe."
    if "allocation" in source and not per_node:
        remedy = (
            "A slot is a task that the scheduler granted. Ask it for more, or say how many ranks "
            f"each node gets with -N, or pass --oversubscribe. {fewer} for a smaller job."
        )
    return MappingError(f"{asked}, but {problem}{where}{source}.", remedy)


def _too_few_cpus(
    app: AppRequest, asked: str, rooms: list[Room], room_for: str, fewer: str
) -> MappingError:
    rules = app.rules
    share = "let ranks share CPUs with --bind-to "
    share += f"{rules.policy.bind_to or rules.cpu}:overload-allowed"
    if rules.map_by == "pe-list":
        return MappingError(
            f"{asked}, but the list has {counted(len(rules.policy.cpu_list), 'CPU')}, "
            f"which makes room for {room_for}.",
            f"{fewer}, list more CPUs, or {share}.",
        )
    kinds = [room.node.hardware for room in rooms if room.node.hardware]
    cpus, level = sum(kind.cpu_count for kind in kinds), rules.home or "package"
    largest = max(
        kind.masks.count(rules.cpu, each)
        for kind in set(kinds)
        for each in kind.masks.levels[level] or [kind.masks.whole]
    )
    if largest < rules.width:
        return MappingError(
            f"Each rank needs {rules.width} {rules.cpu}s within one {level}, but the largest on "
            f"{brief(room.name for room in rooms)} has {largest}.",
            f"Give each rank at most {largest}"
            + ("." if level == "package" else ", or map by slot."),
        )
    within = f" within one {level}" if rules.width > 1 else ""
    if rules.width > 1:
        remedy = f"{fewer}, or give each fewer CPUs."
    else:
        remedy = f"{fewer}, pass --bind-to none, or {share}."
    return MappingError(
        f"{asked}, each bound and using up {counted(rules.width, rules.cpu)}{within}, but there "
        f"is room for {room_for}, with {counted(cpus, rules.cpu)} in all.",
        remedy,
    )
