"""What --check says of an app that runs in a container: its runtime, its image and its options.

It reads the command line alone. Options that part the ranks are warnings, since the program may
not use MPI. Only Apptainer and Singularity are started, to run a shell that looks for the program.
"""

import hashlib
import os
import re
from itertools import pairwise

from pyrun.orted.diagnose.inquiry import run_tool
from pyrun.orted.system import containers
from pyrun.orted.system.programs import find
from pyrun.orted.system.python_command import is_python_name
from pyrun.orted.system.ship import name_of_copy
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.check import Finding
from pyrun.protocol.job import App, Shipping
from pyrun.protocol.record import Record

_SHORT = {"B": "bind", "H": "home", "o": "overlay", "S": "scratch", "W": "workdir", "c": "contain"}
_SHORT |= {"C": "containall", "e": "cleanenv", "i": "ipc", "p": "pid", "n": "net", "w": "writable"}
_WITH_VALUE = (
    *("add-caps", "app", "apply-cgroups", "authfile", "bind", "blkio-weight"),
    *("blkio-weight-device", "cdi-dirs", "cpu-shares", "cpus", "cpuset-cpus", "cpuset-mems", "cwd"),
    *("device", "dns", "docker-host", "drop-caps", "env", "env-file", "fusemount", "home"),
    *("hostname", "memory", "memory-reservation", "memory-swap", "mount", "netns-path", "network"),
    *("network-args", "no-mount", "overlay", "pem-path", "pids-limit", "pwd", "scratch"),
    *("security", "tmpdir", "workdir"),
)
# Apptainer's options that keep MPI's ranks apart: what they do, and whether only on one host.
_PARTING = (
    (("cleanenv", "containall", "compat"), "drops the variables that ranks join by", False),
    (("net",), "hides the sockets that Open MPI and pyrun.init() join by", False),
    (("contain", "ipc", "pid"), "keeps the ranks of one host from sharing memory", True),
)
_HASHED = 1 << 20  # An image file has its id and the time of its build near its start.
_PROBE = 'read -r _ _ ids </proc/self/uid_map; echo; echo "$ids $(command -v "$1")"'
_COLOUR = re.compile(r"\x1b\[\d*m")
_ALL_IDS = "4294967295"  # Are mapped only outside any user namespace.


class _Exec(Record):
    """`apptainer ... exec OPTIONS IMAGE PROGRAM ARGS`."""

    options: dict[str, str]  # Each as it was spelled, by its long name.
    start: list[str]  # The words after the runtime's name, up to the image.
    image: str
    program: list[str]  # Empty with `run`.


async def inspect_container(
    app: App, env: dict[str, str], ranks_here: int, shipping: Shipping | None
) -> list[Finding]:
    runtime = containers.runtime_among(app.argv)
    if not runtime or app.python or is_python_name(app.argv[0]):
        return []
    at = list(map(os.path.basename, app.argv)).index(runtime)
    word, *words = app.argv[at:]
    if not (path := await in_thread(find, word, app.cwd, env.get("PATH", os.defpath))):
        remedy = "Install it there, or load its module before you run pyrun."
        missing = Finding("program", "failed", f"Cannot run {word}: not found.", remedy, word)
        return [missing] if at else []  # The check of the app's own program tells of that.
    if runtime in ("docker", "podman", "nerdctl") and "run" in words:
        return _docker_options(runtime, words, ranks_here)
    if runtime not in ("apptainer", "singularity") or not (call := _read_exec(words)):
        return []
    findings = [
        _warning(f"{runtime} {call.options[name]} {harm}.", "Leave it out for an MPI program.")
        for names, harm, on_one_host in _PARTING
        for name in names
        if name in call.options and (ranks_here > 1 or not on_one_host)
    ]
    if call.image.startswith("instance://"):
        return findings
    if "://" in call.image:
        remedy = f"Fetch it once with `{runtime} pull`, and name the file."
        return [*findings, _warning(f"Each rank would fetch {call.image} by itself.", remedy)]
    image = await in_thread(_image, os.path.join(app.cwd, call.image))
    copies = env.get("PYRUN_SHIPPED")
    shipped = name_of_copy(image.subject, shipping) or (copies and image.subject.startswith(copies))
    if shipped and image.verdict == "failed":
        text = f"{call.image} was not looked at: --check sends only small files."
        return [*findings, _warning(text, "")]
    findings.append(image)
    # With these, starting it could change the image, or wait for another host's lock.
    if image.verdict == "ok" and {"writable", "overlay"}.isdisjoint(call.options):
        findings += await _try(runtime, path, call, app, env, ranks_here)
    return findings


def _read_exec(words: list[str]) -> _Exec | None:
    verb = next((word for word in words if word in ("exec", "run")), None)
    if verb is None:
        return None
    options, at = {}, words.index(verb) + 1
    before = words[: at - 1]
    while at < len(words) and (word := words[at]).startswith("-"):
        at += 1
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            if value != "false":
                options[name] = f"--{name}"
            at += name in _WITH_VALUE and not has_value
            continue
        for place, letter in enumerate(word[1:], 2):
            options[name := _SHORT.get(letter, letter)] = f"-{letter}"
            if name in _WITH_VALUE:
                at += place == len(word)
                break
    if at >= len(words):
        return None
    start = [*before, "exec", *words[len(before) + 1 : at + 1]]
    return _Exec(options, start, words[at], words[at + 1 :] if verb == "exec" else [])


def _image(path: str) -> Finding:
    path, digest = os.path.normpath(path), ""
    try:
        if not os.path.isdir(path):
            with open(path, "rb") as file:
                digest = f"{os.path.getsize(path)}:{hashlib.sha256(file.read(_HASHED)).hexdigest()}"
    except OSError as error:
        cause = f"Cannot read the image {path}: {os.strerror(error.errno or 0).lower()}."
        remedy = "Put it where all hosts see it, or send it with --ship."
        return Finding("program", "failed", cause, remedy, path)
    return Finding("program", "ok", f"image {path}", "", path, digest)


async def _try(
    runtime: str, path: str, call: _Exec, app: App, env: dict[str, str], ranks_here: int
) -> list[Finding]:
    start = [word for word in call.start if word != "--sharens"]  # Its instance would outlive us.
    program = call.program[0] if call.program else "/bin/sh"
    try:
        status, out, err = await run_tool(
            [path, *start, "/bin/sh", "-c", _PROBE, "sh", program], env, app.cwd
        )
    except OSError:
        return []  # The app's directory or its runtime is at fault, which has been told.
    if status:
        reason = _COLOUR.sub("", err).strip().rpartition("\n")[2]
        if "/bin/sh" in reason:
            return []  # An image need not have a shell.
        cause = f"{runtime} cannot start {call.image}: {' '.join(reason.split())}"
        remedy = f"Try `{runtime} exec {call.image} true` on that host."
        return [Finding("program", "failed", cause, remedy, call.image)]
    ids, _, found = out.removesuffix("\n").rpartition("\n")[2].partition(" ")
    if not found:
        remedy = "Check its path in the image, and the folders that you bind."
        return [Finding("program", "failed", f"{call.image} has no {program}.", remedy, program)]
    apart = ids not in ("", _ALL_IDS) and "sharens" not in call.options and ranks_here > 1
    if apart and not is_python_name(program):
        cause = "Each rank gets a user namespace of its own, where MPICH and UCX can fail."
        return [_warning(cause, "Give Apptainer --sharens, if it is 1.3 or later.")]
    return []


def _docker_options(runtime: str, words: list[str], ranks_here: int) -> list[Finding]:
    given = {*words, *map("=".join, pairwise(words))}
    lacks = []
    if given.isdisjoint(("--network=host", "--net=host")):
        lacks.append("--network=host")
    if ranks_here > 1 and "--ipc=host" not in given:
        lacks.append("--ipc=host")
    if "--env-host" not in given and not any("PMI" in word or "PYRUN" in word for word in words):
        lacks.append("--env-host" if runtime == "podman" else "-e for PMI_PORT, PMI_ID and others")
    cause = f"With these options of {runtime}'s, MPI's ranks cannot reach pyrun or each other."
    return [_warning(cause, f"Add {', '.join(lacks)}.")] if lacks else []


def _warning(text: str, remedy: str) -> Finding:
    return Finding("program", "warning", text, remedy)
