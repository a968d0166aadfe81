"""Reading the files that users name, and the text that says where ranks go, as people save it."""

import os
from collections.abc import Iterator

from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import excerpt

MAX_BYTES = 64 << 20


def read_file(path: str, kind: str, limit: int = MAX_BYTES) -> bytes:
    """The bytes of a file that the user named. `kind` is what to call it, such as "host file"."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit
            data = b"" if too_large else file.read(limit + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"The {kind} {path!r} cannot be read: {cause}.", "Check its name."
        ) from None
    if too_large or len(data) > limit:
        raise LimitError(
            f"The {kind} {path!r} is larger than {limit >> 20} MiB.",
            "Check its name. Large data needs a shared file system.",
        )
    return data


def read_text(path: str, kind: str) -> str:
    data = read_file(path, kind)
    # A comment in some other encoding does no harm; anywhere else, the parsers refuse the mark.
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text:
        raise UsageError(f"The {kind} {path!r} is not plain text.", "Save it as UTF-8.")
    return text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that say something, without comments, and with no blanks around any `=`."""
    for number, whole in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        line = whole.partition("#")[0].strip()
        if "=" in line:
            line = "=".join(part.strip() for part in line.split("="))
        if line:
            yield number, line


def at_line(error: UsageError | LimitError, name: str, number: int, line: str) -> Exception:
    """The same error, saying where."""
    return type(error)(f"{name}, line {number} ({excerpt(line)}): {error.message}", error.remedy)


def kernel_text(path: str) -> str:
    """From /sys or /proc. What containers and virtual machines leave out reads as empty."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
