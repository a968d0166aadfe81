"""Turns the arguments of `me.spawn` into the request for a child job."""

import os
from collections.abc import Iterable, Mapping, Sequence

from pyrun.client.arguments import command_words, integer, path, several, text
from pyrun.client.request import build_app
from pyrun.protocol.errors import UsageError
from pyrun.protocol.hostlist import expand
from pyrun.protocol.services import Spawn


def spawn_request(
    argv: Sequence[str | os.PathLike[str]],
    np: int,
    hosts: str | Iterable[str],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
) -> Spawn:
    if not isinstance(env, Mapping):
        raise UsageError(f"The environment must be a dict of variables, not {env!r:.80}.")
    app = build_app(
        command_words(argv),
        os.environ,
        cwd=None if cwd is None else path("directory", cwd),
        env={text("variable's name", name): text("variable", env[name]) for name in env},
    )
    listed = expand(hosts) if isinstance(hosts, str) else several("hosts", hosts)
    named = [text("host", host) for host in listed]
    return Spawn([app], [integer("number of ranks", np, 1, 1 << 31)], [named])
