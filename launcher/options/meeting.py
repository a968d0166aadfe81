"""Where a copy meets the others: from torchrun's options, and then from its platform."""

import os
from collections.abc import Mapping

from pyrun.client.settings import MAX_PORT, to_seconds
from pyrun.launcher.options.placement_flags import node_counts
from pyrun.launcher.options.reader import OptionReader
from pyrun.mappers.allocations import ALLOCATIONS
from pyrun.mappers.hostfile import check_host_name
from pyrun.mappers.platforms import PLATFORMS, Place
from pyrun.mappers.variables import HOSTFILE_VARIABLES
from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.copies import Meeting
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import MAX_HOSTS, natural

_STATIC_PORT, _DYNAMIC_PORT = 29500, 29400
_STATIC_PATIENCE = 900.0
_BACKENDS = ("static", "c10d")
_MEETING_KEYS = ("node_rank", "rdzv_endpoint", "rdzv_backend")
# With any of these, the line itself says where all the job's ranks go.
_WHOLE_JOB_KEYS = ("np", "hosts", "hostfile", "rankfile")
# Settings of torchrun's that pyrun has no use for: it waits for the head as for the other copies.
_NEEDLESS = ("close_timeout", "heartbeat_timeout", "store_type", "rank", "use_libuv")


def read_meeting(reader: OptionReader, environ: Mapping[str, str]) -> Meeting | None:
    """None if this pyrun is the job's only one. Else the options are left to describe this node."""
    options, spelled = reader.options, reader.spelled
    told = [spelled[key] for key in _MEETING_KEYS if options.get(key, "") != ""]
    whole = [spelled[key] for key in _WHOLE_JOB_KEYS if key in spelled]
    whole += [spelled["universe"]] if options.get("universe") else []
    whole += ["':'"] * (len(reader.sections) > 1)
    # In a rank, the variables describe the job around it.
    in_rank = "PYRUN_RANK" in environ or "TORCHELASTIC_RUN_ID" in environ
    told = [name for name in told if name.startswith("-") or not (whole or in_rank)]
    place, source = (None, "") if whole or in_rank else _place(reader, environ)
    if not (told or (place and place.head) or _awaits_others(reader, environ, place, whole)):
        for key in _MEETING_KEYS:
            options.pop(key, None)
        return None
    least, most = (
        node_counts(options["nnodes"], spelled["nnodes"]) if "nnodes" in options else (0, 0)
    )
    alone = is_loopback(options.get("rdzv_endpoint", "").partition(":")[0])
    if not most and place and place.nodes and not alone:
        least = most = place.nodes
    if most < 2:
        return None
    if whole:
        raise UsageError(
            f"With {told[0]}, each node runs its own copy of this command, but {whole[0]} "
            "describes the whole job.",
            f"Leave out {whole[0]}, and count this node's ranks with --nproc-per-node. Or leave "
            f"out {', '.join(told)}, and run pyrun on one node only.",
        )
    if not 0 < least <= most <= MAX_HOSTS:
        raise UsageError(
            f"--nnodes cannot be {options['nnodes']!r}.", "Give a count from 1, or MIN:MAX."
        )
    if place and place.complete:
        _check_step(place, least, most, "nnodes" in options, bool(told), environ)
    meeting = _meeting(reader, place, source, least, most)
    spread = meeting.complete and environ.get("SLURM_STEP_NUM_NODES", "1") != "1"
    if spread and is_loopback(meeting.host):
        raise UsageError(
            f"srun's copies are on several nodes, and cannot meet at {meeting.host}.",
            "Leave out --rdzv-endpoint and --master-addr: pyrun finds the first node by itself.",
        )
    if is_loopback(meeting.host) and not is_loopback(environ.get("MASTER_ADDR") or meeting.host):
        reader.note(f"As under torchrun, the copies meet at {meeting.host}, not at MASTER_ADDR.")
    for key in ("master_addr", "master_port"):
        options.pop(key, None)
    options.update(nnodes=meeting.nodes, master_port=0)
    spelled.setdefault("nnodes", source)
    spelled.setdefault("master_port", "--master-port")
    if reader.style == "torchrun":
        options.setdefault("rdzv_id", Meeting.run_id)
    return _configured(meeting, reader)


def _place(reader: OptionReader, environ: Mapping[str, str]) -> tuple[Place | None, str]:
    forced = reader.options.get("platform") or None
    if forced == "none":
        return None, ""
    platform = PLATFORMS.select(environ, forced) if forced else PLATFORMS.best_built_in(environ)
    return (platform.read(environ), platform.title) if platform else (None, "")


def _awaits_others(
    reader: OptionReader, environ: Mapping[str, str], place: Place | None, whole: list[str]
) -> bool:
    """torchrun's node 0 may leave out --node-rank. But with hosts, pyrun starts the others."""
    if whole or "nnodes" not in reader.options:
        return False
    if place and not reader.options.get("master_addr") and reader.style == "torchrun":
        raise UsageError(
            f"This copy has node rank {place.node_rank}, but the copies have no place to meet.",
            "Give each --master-addr with the host of copy 0.",
        )
    if not reader.options.get("master_addr"):
        return False
    has_hosts = ALLOCATIONS.best_built_in(environ) or any(map(environ.get, HOSTFILE_VARIABLES))
    return bool(place) or (reader.style == "torchrun" and not has_hosts)


def _check_step(
    place: Place, least: int, most: int, counted: bool, told: bool, environ: Mapping[str, str]
) -> None:
    tasks = place.nodes or 1
    nodes = natural(environ.get("SLURM_STEP_NUM_NODES", "")) or tasks
    if tasks > nodes and (tasks > most or not counted):
        raise UsageError(
            f"srun has started {tasks} copies of this command on {nodes} "
            f"node{'s' * (nodes > 1)}, and each would start a node's ranks.",
            "Give srun --ntasks-per-node 1. For a separate job in each task, add --standalone.",
        )
    if tasks < least and not told:
        raise UsageError(
            f"--nnodes asks for {least} nodes, but srun has started this command on {tasks}.",
            f"Use --nnodes {tasks}, or give srun --nodes {least} --ntasks-per-node 1.",
        )


def _meeting(
    reader: OptionReader, place: Place | None, source: str, least: int, most: int
) -> Meeting:
    options, spelled = reader.options, reader.spelled
    backend = options.get("rdzv_backend") or "static"
    if backend not in _BACKENDS:
        raise UsageError(
            f"{spelled['rdzv_backend']} cannot be {backend!r}: pyrun's copies need no server.",
            "Give c10d, and the host of one of the copies as --rdzv-endpoint.",
        )
    rank = options.get("node_rank")
    if place and (rank is None or backend != "static"):
        rank = place.node_rank
    host, port = _endpoint(options.get("rdzv_endpoint", ""), spelled.get("rdzv_endpoint", ""))
    if rank is None and not host:
        rank = 0
    fixed = backend == "static" and rank is not None
    if not host:
        host, port = options.get("master_addr", "").strip("[]"), options.get("master_port")
    from_place = bool(not host and place and place.head)
    if from_place and place:
        host, port = place.head or "", port or place.port
    if not host and not fixed:
        raise UsageError(
            f"The {most} copies have no place to meet.", "Give each --rdzv-endpoint HOST:PORT."
        )
    port = port or (_STATIC_PORT if fixed else _DYNAMIC_PORT)
    if port > MAX_PORT:
        raise UsageError(f"{port} is not a port.", f"Give a master port from 1 to {MAX_PORT}.")
    if fixed and rank and rank >= most and not (place and place.complete and least < most):
        raise UsageError(
            f"This copy has node rank {rank}, but the job has {most} nodes.",
            f"Number them from 0 to {most - 1}, or raise --nnodes.",
        )
    run_id = options.get("rdzv_id", place.run_id if place and from_place else "") or Meeting.run_id
    return Meeting(
        *(host or "127.0.0.1", port, least, most, run_id, rank, fixed),
        serves=rank == 0 if fixed or from_place else None,
        complete=bool(place and place.complete and place.nodes == most),
        patience=_STATIC_PATIENCE if fixed else Meeting.patience,
        address=options.pop("local_addr", ""),
        source=source if from_place else "",
    )


def _endpoint(text: str, flag: str) -> tuple[str, int | None]:
    if not (text := text.strip()):
        return "", None
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]") or (":" in host and not host.endswith("]")):
        host, port = text, ""
    try:
        check_host_name(host := host.strip("[]"))
        if port and not 0 < (natural(port) or 0) <= MAX_PORT:
            raise UsageError("")
    except UsageError:
        raise UsageError(
            f"{flag} cannot be {text!r} in a job of several nodes.",
            "Give a host, and a port from 1 to 65535 that all copies know: node01:29400.",
        ) from None
    return host, int(port) if port else None


def _configured(meeting: Meeting, reader: OptionReader) -> Meeting:
    """With the settings of --rdzv-conf."""
    text, flag = reader.options.get("rdzv_conf", ""), reader.spelled.get("rdzv_conf")
    settings = {}
    for item in filter(str.strip, text.replace(";", ",").split(",")):
        key, _, value = map(str.strip, item.partition("="))
        try:
            if key == "is_host":
                yes = ("0", "false", "f", "no", "n", "1", "true", "t", "yes", "y").index(
                    value.lower()
                )
                meeting = meeting.replace(serves=yes > 4)
            elif key.endswith("timeout") or key.startswith("keep_alive"):
                settings[key] = to_seconds(value)
            elif key not in _NEEDLESS:
                reader.note(f"{key} in {flag} has no effect: pyrun has no such setting.")
        except ValueError:
            raise UsageError(
                f"In {flag}, {key} cannot be {value!r}.",
                "Give is_host 0 or 1, and times in seconds.",
            ) from None
    if {"keep_alive_interval", "keep_alive_max_attempt"} & settings.keys():
        silence = settings.get("keep_alive_interval", 5) * settings.get("keep_alive_max_attempt", 3)
        reader.default("--heartbeat-timeout", str(flag), str(silence))
    patience = settings.get("join_timeout", settings.get("timeout", meeting.patience))
    return meeting.replace(
        patience=max(patience, settings.get("read_timeout", 0)),
        last_call=settings.get("last_call_timeout", meeting.last_call),
    )


def describe(meeting: Meeting) -> str:
    number = f", as node rank {meeting.node_rank}" * meeting.fixed
    source = f" That is what {meeting.source} say." * bool(meeting.source)
    return (
        f"This copy, on {os.uname().nodename}, is for a job of {meeting.nodes} nodes. It meets the "
        f"others at {meeting.endpoint}{number}.{source}"
    )
