"""What a command, or the script that it runs, tells of a container's runtime.

It is for programs.py, and so reads the user's files in a thread.
"""

import os
import re

# These start the container from another process, which gets none of the caller's descriptors.
CLOSING = ("podman", "podman-hpc", "docker", "nerdctl")
_WITHOUT_VERB = ("bwrap", "ch-run", "shifter")
RUNTIMES = (*CLOSING, "apptainer", "singularity", "enroot", "sarus", *_WITHOUT_VERB)
_MAX_SCRIPT = 1 << 16


def runtime_among(words: list[str]) -> str:
    """One that is told to start something: its name alone may be any argument."""
    for at, name in enumerate(map(os.path.basename, words)):
        if name in _WITHOUT_VERB or (name in RUNTIMES and {"exec", "run", "start"} & {*words[at:]}):
            return name
    return ""


def closes_descriptors(words: list[str]) -> bool:
    """Whoever names PMI_FD, or podman's options for descriptors, has seen to it already."""
    kept = any("PMI_FD" in word or word.startswith("--preserve-fd") for word in words)
    return (
        not kept
        and bool(runtime_among(words))
        and any(os.path.basename(w) in CLOSING for w in words)
    )


def with_bind(argv: list[str], folder: str) -> list[str]:
    """The command, such that a container of Apptainer's or Singularity's in it sees the folder."""
    runtime = runtime_among(argv)
    if runtime not in ("apptainer", "singularity") or {*folder} & {":", ","}:
        return argv
    # A running instance takes no binds, and a writable image gets no mount points.
    if any(word in ("-w", "--writable") or word.startswith("instance://") for word in argv):
        return argv
    at = list(map(os.path.basename, argv)).index(runtime) + 1
    while argv[at].startswith("-"):
        at += 1
    if argv[at] not in ("exec", "run"):
        return argv
    return [*argv[: at + 1], "--bind", folder, *argv[at + 1 :]]


def words_of_script(path: str) -> list[str]:
    """Roughly: quotes and the shell's operators count as blanks, and comments are left out."""
    try:
        with open(path, "rb", buffering=0) as file:
            text = os.fsdecode(file.read(_MAX_SCRIPT))
    except (OSError, ValueError):
        return []
    if "\0" in text or not any(name in text for name in RUNTIMES):
        return []
    return re.findall(r"""[^\s"'`;|&()=]+""", re.sub(r"(?m)(?:^|\s)#.*", "", text))
