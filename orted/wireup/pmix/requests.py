"""PMIx's directives as pyrun's requests, and pyrun's refusals as PMIx's statuses."""

from collections import defaultdict

from pyrun.orted.wireup.pmix import abi
from pyrun.orted.wireup.spawn_info import from_pmix
from pyrun.protocol import errors, names
from pyrun.protocol.calls import Reply
from pyrun.protocol.job import App
from pyrun.protocol.pmix import WILDCARD, Namespace, Proc
from pyrun.protocol.services import Spawn
from pyrun.protocol.text import encode

_STATUSES = {
    errors.AccessError: abi.ERR_NO_PERMISSIONS,
    errors.AlreadyExistsError: abi.ERR_EXISTS,
    errors.DisconnectedError: abi.ERR_UNREACH,
    errors.LimitError: abi.ERR_OUT_OF_RESOURCE,
    errors.MappingError: abi.ERR_OUT_OF_RESOURCE,
    errors.NotFoundError: abi.ERR_NOT_FOUND,
    errors.UsageError: abi.ERR_BAD_PARAM,
    errors.WaitTimeoutError: abi.ERR_TIMEOUT,
}
# Open MPI's default range is the session, which is left to the name server's own default.
_SCOPES: dict[object, str] = {
    abi.RANGE_LOCAL: names.LOCAL,
    abi.RANGE_NAMESPACE: names.LOCAL,
    abi.RANGE_GLOBAL: names.GLOBAL,
}
# Open MPI asks for the session, which under its own launcher is over when the job is.
_LIFETIMES: dict[object, names.Lifetime] = {abi.PERSIST_INDEF: "universe", abi.PERSIST_PROC: "rank"}


def status(replies: list[Reply]) -> int:
    for reply in replies:
        if reply.refusal:
            return _STATUSES.get(type(reply.refusal.error()), abi.ERROR)
    return abi.SUCCESS


def publish(values: abi.Values) -> list[names.Publish]:
    persistence = values.get("pmix.persist")
    scope = _SCOPES.get(values.get("pmix.range"))
    lifetime, once = _LIFETIMES.get(persistence, "job"), persistence == abi.PERSIST_FIRST_READ
    return [
        names.Publish(name, *_stored(value), scope, lifetime, once)
        for name, value in values.items()
        if not name.startswith("pmix.")
    ]


def ports_visited(publishes: list[names.Publish]) -> list[bytes]:
    """Open MPI begins MPI_Comm_connect by publishing PORT:connect, for the port's owner to read."""
    keys = (each.name.rpartition(":") for each in publishes if each.once)
    return [encode(port) for port, _, side in keys if side == "connect"]


def _stored(value: int | str | bytes | None) -> tuple[bytes, names.Form]:
    if isinstance(value, str):
        return encode(value), "text"
    if isinstance(value, bytes):
        return value, "bytes"
    raise errors.UsageError("Only strings and bytes can be published.")


def published_value(published: names.Published) -> tuple[int, str | bytes]:
    if published.form == "text":
        return abi.STRING, abi.read_text(published.value)
    return abi.BYTE_OBJECT, published.value


def lookup(keys: list[str], directives: abi.Values) -> list[names.Lookup]:
    limit = directives.get("pmix.timeout")
    timeout = limit if isinstance(limit, int) and limit > 0 else None
    waits = "pmix.wait" in directives
    return [names.Lookup(key, _scopes(directives), timeout if waits else 0) for key in keys]


def unpublish(keys: list[str], directives: abi.Values) -> list[names.Unpublish]:
    scopes = _scopes(directives)
    return [names.Unpublish(key, scopes) for key in keys] or [names.Unpublish(None, scopes)]


def _scopes(directives: abi.Values) -> list[str]:
    scope = _SCOPES.get(directives.get("pmix.range"))
    return [scope] if scope else []


def spawn(job_directives: abi.Values, listed: list[abi.AppStruct]) -> Spawn:
    apps, keys = [], []
    for app in listed:
        directives = job_directives | abi.read_values(app.info, app.ninfo)
        argv = [abi.read_text(app.cmd), *abi.read_strings(app.argv)[1:]]
        cwd = str(directives.get("pmix.wdir") or abi.read_text(app.cwd))
        variables = (text.partition("=") for text in abi.read_strings(app.env))
        apps.append(App(argv, cwd, {name: value for name, _, value in variables}))
        keys.append(from_pmix(directives))
    return Spawn(apps, [app.maxprocs for app in listed], keys=keys)


def shares(
    participants: list[Proc], local_jobs: list[Namespace], node: str
) -> list[tuple[Namespace, int]]:
    """How many of the participants are this server's clients, for each job that has some."""
    ranks: dict[str, set[int]] = defaultdict(set)
    for name, rank in participants:
        ranks[name].add(rank)
    counted = []
    for job in local_jobs:
        here, named = job.map.ranks_on(node), ranks[job.name]
        if count := len(here) if WILDCARD in named else len(named.intersection(here)):
            counted.append((job, count))
    return counted
