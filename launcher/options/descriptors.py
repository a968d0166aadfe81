"""pyrun's own open files, by names under which other processes can open them.

Ranks do not inherit pyrun's descriptors. An argument may name one, as a shell's <(...) and >(...)
make them; ranks on this host open the same files through /proc.
"""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pyrun.launcher.invocation import Invocation
from pyrun.protocol.job import App, LogFile, portable


def descriptor_words(apps: Sequence[App]) -> dict[str, str]:
    """Each such argument, with what other processes of this host must be given in its place."""
    words = {}
    for word in (word for app in apps for word in app.argv if "/fd/" in word):
        option, slash, rest = word.partition("/")
        folder, _, number = (slash + rest).rpartition("/")
        # With a blank it is a script, which may open a descriptor of that number itself.
        if folder in ("/dev/fd", "/proc/self/fd") and " " not in option and _is_inherited(number):
            words[word] = f"{option}/proc/{os.readlink('/proc/self')}/fd/{number}"
    return words


def _is_inherited(number: str) -> bool:
    try:
        # The standard three are the rank's own. Whatever pyrun has opened is not inheritable.
        return int(number) > 2 and os.get_inheritable(int(number))
    except (ValueError, OverflowError, OSError):
        return False


def with_batch_log(invocation: Invocation, behind_tee: Mapping[int, list[int]]) -> Invocation:
    """Name the files that our output goes to, for daemons that outlive us."""
    shown, files = invocation.display, dict[int, list[LogFile]]()
    labelled = bool(shown.prefix or shown.collate or shown.output_ranks or shown.logs)
    for stream in 1, 2:
        for descriptor in behind_tee.get(stream, [stream]):
            with suppress(OSError):
                if stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
                    path = portable(os.readlink(f"/proc/self/fd/{descriptor}"))
                    files.setdefault(stream, []).append(LogFile(path, found.st_ino, labelled))
    return invocation.replace(spec=invocation.spec.replace(batch_log=files))
