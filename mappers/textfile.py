"""Reading the small text files that say where ranks go, as people save them."""

from collections.abc import Iterator

from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import excerpt

MAX_BYTES = 64 << 20


def read_text(path: str, kind: str) -> str:
    """`kind` is what messages call the file, such as "host file"."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"The {kind} {path!r} cannot be read: {cause}.", "Check its name."
        ) from None
    if len(data) > MAX_BYTES:
        raise LimitError(
            f"The {kind} {path!r} is larger than {MAX_BYTES >> 20} MB.", "Check its name."
        )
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
