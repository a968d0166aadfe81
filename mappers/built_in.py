"""The mappers that pyrun comes with."""

from itertools import groupby

from pyrun.mappers.dealing import Pace, deal, fill
from pyrun.mappers.hosts import brief
from pyrun.mappers.mapper import AppRequest, Counts, Mapper, RankOrder
from pyrun.mappers.refusals import narrowed
from pyrun.mappers.slots import Room
from pyrun.protocol.errors import MappingError
from pyrun.protocol.hostlist import expand, natural
from pyrun.protocol.phrases import counted
from pyrun.protocol.placement import MAX_RANKS, Policy, RankEntry
from pyrun.protocol.topology import LEVELS

PRIORITY = 10


class RoundRobin(Mapper):
    """By slot, by node, or by a level of the hardware."""

    def bid(self, policy: Policy, /) -> int | str:
        if policy.per_object or policy.per_device:
            return "it takes no count for each object"
        if policy.map_by not in (None, "slot", "node", *LEVELS):
            return f"it maps by slot, node, {', '.join(LEVELS)}"
        return PRIORITY

    def place(self, app: AppRequest) -> Counts:
        rules = app.rules
        slots = [room.slots for room in app.rooms]
        limits = [room.limit for room in app.rooms]
        one_each = [1] * len(slots)
        fits = app.count <= sum(slots)
        if rules.home and rules.policy.span:
            return Counts(deal(app.count, slots if fits else limits, list(map(_pace, app.rooms))))
        # Whoever asks for so many nodes wants ranks on all of them.
        if rules.map_by == "node" or (app.placement.nnodes and rules.map_by != rules.policy.map_by):
            return Counts(deal(app.count, slots if fits else limits, one_each))
        if fits:
            return Counts(fill(app.count, slots))
        beyond = [limit - each for limit, each in zip(limits, slots, strict=True)]
        rest = deal(app.count - sum(slots), beyond, one_each)
        return Counts([each + more for each, more in zip(slots, rest, strict=True)])


def _pace(room: Room) -> Pace:
    return _objects(room) if room.rounds is None else room.rounds


def _objects(room: Room) -> int:
    return len(room.node.hardware.homes) if room.node.hardware else 1


class PerResource(Mapper):
    """So many ranks on each node, or on each object of a level: ppr:N:X, -N."""

    def bid(self, policy: Policy, /) -> int | str:
        return PRIORITY if policy.per_object or policy.per_device else "it needs ppr:N:X or -N"

    def natural_count(self, app: AppRequest) -> int:
        return sum(self._pattern(app, room) for room in app.rooms)

    def place(self, app: AppRequest) -> Counts:
        patterns = [self._pattern(app, room) for room in app.rooms]
        if app.count > sum(patterns):
            patterns = [self._pattern(app, room, within_quota=False) for room in app.rooms]
        if app.count > sum(patterns):
            raise self._too_few_objects(app, sum(patterns))
        counts, left, checked = [], app.count, set()
        for room, pattern in zip(app.rooms, patterns, strict=True):
            if left and room.node.hardware not in checked:
                checked.add(room.node.hardware)
                self._check_cpus(app, room, pattern // _objects(room))
            wanted = min(pattern, left, room.idle_limit)
            # Other jobs must not change the pattern: a node that is too busy for it is left out.
            busy = room.node.offer.used_slots and room.limit < wanted
            if app.placement.takes_all_gpus:
                busy = busy or len(room.node.free_gpus) < room.node.gpus
            counts.append(0 if busy else min(wanted, room.limit))
            left -= counts[-1]
        return Counts(counts)

    def _pattern(self, app: AppRequest, room: Room, within_quota: bool = True) -> int:
        policy, node = app.rules.policy, room.node
        if policy.per_object:
            return min(MAX_RANKS + 1, policy.per_object * _objects(room))
        if app.placement.gpus_per_node and policy.per_device != "cpu":
            return app.placement.gpus_per_node
        if policy.per_device == "gpu" and not node.gpus:
            raise MappingError(
                f"One rank for each GPU was asked for, but {room.name} shows none."
                f"{narrowed([room], app.placement)}",
                "Give --nproc-per-node a number, or check CUDA_VISIBLE_DEVICES and its kin.",
            )
        if policy.per_device == "cpu" or not node.gpus:
            return max(1, (node.usable_cpus if within_quota else node.cpus) // app.rules.width)
        if app.placement.takes_all_gpus and any(node.devices[i].alone for i in node.allowed_gpus):
            return 1
        return max(1, node.gpus // (app.placement.gpus_per_rank or 1))

    def _check_cpus(self, app: AppRequest, room: Room, per_object: int) -> None:
        rules, hardware = app.rules, room.node.hardware
        if not (hardware and rules.bind and rules.demanded) or rules.policy.overload:
            return
        fewest = min(hardware.masks.count(rules.cpu, home) for home in hardware.homes)
        if fewest < per_object * rules.width:
            where = f"a {rules.home} of {room.name}" if rules.home else room.name
            raise MappingError(
                f"Binding {counted(per_object, 'rank')} to {counted(rules.width, rules.cpu)} each "
                f"takes {per_object * rules.width}, but {where} has {fewest}.",
                "Ask for fewer, or let ranks share CPUs with --bind-to core:overload-allowed.",
            )

    def _too_few_objects(self, app: AppRequest, holds: int) -> MappingError:
        policy = app.rules.policy
        each = policy.per_object or f"one a {policy.per_device}"
        remedy = f"Use -n {holds}, add hosts, or put more ranks on each {app.rules.map_by}."
        if app.placement.granted and policy.per_object and app.rules.map_by == "node":
            remedy += f" For srun's -N {each}, write --nnodes {each}."
        return MappingError(
            f"{counted(app.count, 'rank')} were asked for, but {each} for each {app.rules.map_by} "
            f"of {brief(room.name for room in app.rooms)} makes {holds:,}.",
            remedy,
        )


class Dealt(Mapper):
    """Round the hosts, each taking its count or -ppn, and round again: as Hydra and PALS do."""

    def bid(self, policy: Policy, /) -> int | str:
        return PRIORITY + 1 if policy.deals else "it needs --defaults hydra or pals"

    def natural_count(self, app: AppRequest) -> int:
        return sum(turn for _, turn in self._round(app))

    def place(self, app: AppRequest) -> Counts | RankOrder:
        turns, apps = self._round(app), app.placement.apps
        free = [room.limit for room in app.rooms]
        if app.rules.policy.per_object:
            # Other jobs must not change the pattern: a node that is too busy for it is left out.
            wanted = min(app.count, app.rules.policy.per_object)
            busy = (room.node.offer.used_slots and room.limit < wanted for room in app.rooms)
            free = [0 if is_busy else each for is_busy, each in zip(busy, free, strict=True)]
        # Programs on the same hosts go on where the one before stopped.
        goes_on = apps[app.index].hosts in (None, apps[app.index - 1].hosts)
        skip = app.first_rank % (sum(turn for _, turn in turns) or 1) if goes_on else 0
        if not skip and apps[app.index].sequence is None:
            counts = fill(app.count, [min(turn, free[index]) for index, turn in turns])
            if sum(counts) == app.count:
                return Counts(counts)
        order: list[int] = []
        while turns and len(order) < app.count:
            for index, turn in turns:
                passed = min(skip, turn)
                taken = min(turn - passed, free[index], app.count - len(order))
                skip, free[index] = skip - passed, free[index] - taken
                order += [index] * taken
            turns = [(index, turn) for index, turn in turns if turn and free[index]]
        return RankOrder(order)

    def _round(self, app: AppRequest) -> list[tuple[int, int]]:
        """Each turn's room, and how many ranks it takes."""
        per_node = app.rules.policy.per_object
        if (sequence := app.placement.apps[app.index].sequence) is None:
            return [(index, per_node or room.idle_slots) for index, room in enumerate(app.rooms)]
        indexes = {room.name: index for index, room in enumerate(app.rooms)}
        runs = groupby(name for name in expand(sequence) if name in indexes)
        return [(indexes[name], per_node or len(list(run))) for name, run in runs]


class CpuList(Mapper):
    """On listed CPUs of each node: --cpu-list, PE-LIST=."""

    def bid(self, policy: Policy, /) -> int | str:
        return PRIORITY if policy.map_by == "pe-list" else "it needs a list of CPUs"

    def natural_count(self, app: AppRequest) -> int:
        return len(app.rules.policy.cpu_list)

    def place(self, app: AppRequest) -> Counts:
        listed = len(app.rules.policy.cpu_list)
        counts = fill(app.count, [min(listed, room.limit) for room in app.rooms])
        if sum(counts) < app.count and app.rules.policy.overload:
            beyond = [room.limit - each for room, each in zip(app.rooms, counts, strict=True)]
            rest = deal(app.count - sum(counts), beyond, [1] * len(counts))
            counts = [each + more for each, more in zip(counts, rest, strict=True)]
        return Counts(counts)


class Sequential(Mapper):
    """Each rank on the next entry of a list of hosts: seq."""

    def bid(self, policy: Policy, /) -> int | str:
        return PRIORITY if policy.map_by == "seq" else "it maps by seq"

    def natural_count(self, app: AppRequest) -> int:
        return len(self._names(app))

    def place(self, app: AppRequest) -> RankOrder:
        names = self._names(app)
        if app.count > len(names):
            raise MappingError(
                f"{counted(app.count, 'rank')} were asked for, but mapping by seq gives one to "
                f"each entry of the list, which has {len(names)}.",
                f"Use -n {len(names)}, or name a host once for each rank that it should get.",
            )
        indexes = {room.name: index for index, room in enumerate(app.rooms)}
        return RankOrder([_index(name, indexes, "The sequence") for name in names[: app.count]])

    def _names(self, app: AppRequest) -> list[str]:
        sequence = app.placement.apps[app.index].sequence
        return [room.name for room in app.rooms] if sequence is None else expand(sequence)


class RankFile(Mapper):
    """Each rank on the host and CPUs that a rank file gives it."""

    def bid(self, policy: Policy, /) -> int | str:
        return PRIORITY if policy.map_by == "rankfile" else "it needs a rank file"

    def natural_count(self, app: AppRequest) -> int:
        return len(app.placement.rank_entries) - sum(a.count or 0 for a in app.placement.apps)

    def place(self, app: AppRequest) -> RankOrder:
        indexes = {room.name: index for index, room in enumerate(app.rooms)}
        entries = app.placement.rank_entries[app.first_rank : app.first_rank + app.count]
        return RankOrder([self._room(entry, indexes) for entry in entries])

    def _room(self, entry: RankEntry, indexes: dict[str, int]) -> int:
        relative = natural(entry.host[2:]) if entry.host.startswith("+n") else None
        if relative is not None and relative < len(indexes):
            return relative
        return _index(entry.host, indexes, entry.where)


def _index(name: str, indexes: dict[str, int], who: str) -> int:
    if name not in indexes:
        raise MappingError(
            f"{who} names {name}, but the job has {counted(len(indexes), 'host')}: "
            f"{brief(indexes)}.",
            "Name one of these, or add it with -H or --hostfile.",
        )
    return indexes[name]
