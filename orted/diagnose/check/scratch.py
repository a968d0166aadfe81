"""For --check: whether this host's TMPDIR can take what a job ships. It belongs in a thread."""

import os

from pyrun.orted.system.ship import MAKE_ROOM, name_of_copy, scratch_root
from pyrun.protocol.check import Finding, Topic
from pyrun.protocol.folder import free_space
from pyrun.protocol.job import App, JobSpec
from pyrun.protocol.ship import size_text

_TOPIC: Topic = "scratch"
_MUCH_MEMORY = 0.1  # Of the host's.


def inspect_scratch(spec: JobSpec) -> list[Finding]:
    if not (shipping := spec.shipping):
        return []
    try:
        folder = scratch_root()
        disk, free = os.statvfs(folder), free_space(folder)
    except OSError:
        return [
            Finding(_TOPIC, "failed", "No temporary folder can be written.", "Set TMPDIR there.")
        ]
    size, findings = size_text(shipping.size), []

    def failed(text: str, remedy: str = MAKE_ROOM) -> None:
        findings.append(Finding(_TOPIC, "failed", text, remedy))

    if free is not None and free < shipping.size:
        failed(f"{folder} has only {size_text(free)} free, for {size} to ship.")
    elif disk.f_files and disk.f_favail < shipping.count:
        failed(f"{folder} can take only {disk.f_favail:,} more files, of {shipping.count:,}.")
    elif shipping.size > _MUCH_MEMORY * _memory() and _is_in_memory(folder):
        text = f"{folder} is in memory, so the {size} to ship are lacking for the ranks."
        findings.append(Finding(_TOPIC, "warning", text, "Set TMPDIR there to a disk."))
    if disk.f_flag & os.ST_NOEXEC and any(_runs_a_copy(app, spec) for app in spec.apps):
        failed(f"{folder} is mounted noexec, so a shipped program cannot run.", "Set TMPDIR there.")
    return findings or [Finding(_TOPIC, "ok", f"{folder} has room for the {size} to ship")]


def unseen(app: App, spec: JobSpec) -> Finding | None:
    """If the app's directory, program or script is among the files that --check does not send."""
    streamed = spec.shipping.streamed if spec.shipping else []
    for word in ".", *app.argv[: 1 + app.python]:
        name = name_of_copy(os.path.join(app.cwd, word), spec.shipping)
        if name and ("." in streamed or name.split("/")[0] in streamed):
            text = f"{app.argv[app.python]} was not looked at: --check sends only small files."
            return Finding("program", "warning", text, "To check it, ship it by itself.")
    return None


def _runs_a_copy(app: App, spec: JobSpec) -> bool:
    program = app.argv[0]
    name = name_of_copy(os.path.join(app.cwd, program), spec.shipping)
    return bool(name and spec.shipping and ("/" in program or name in spec.shipping.sources))


def _memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _is_in_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    with open("/proc/self/mountinfo", "rb") as mounts:
        rows = [line.split() for line in mounts]
    return any(row[2] == number and row[row.index(b"-") + 1] == b"tmpfs" for row in rows)
