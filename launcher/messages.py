"""pyrun's own words on stderr, and the blocking writes that all its output goes through."""

import os
import select

from pyrun.protocol.errors import PyrunError

STDERR = 2
_STYLES = {
    "alarm": "1;31",  # Bold red.
    "warning": "33",  # Yellow.
    "good": "32",  # Green.
    "heading": "36",  # Cyan.
    "strong": "1",
    "faint": "2",
}


def write_all(descriptor: int, data: bytes) -> None:
    """Write, and wait if need be. O_NONBLOCK is shared with our caller, so it stays as found."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            poller = select.poll()
            poller.register(descriptor, select.POLLOUT)
            poller.poll()


def write_text(text: str) -> None:
    try:
        write_all(STDERR, text.encode(errors="backslashreplace"))
    except OSError:
        pass  # There is nowhere left to say so.


def say(text: str) -> None:
    write_text(f"pyrun: {printable(text)}\n")


def show_error(error: PyrunError) -> None:
    say(f"{error.message}\n{error.remedy}".rstrip())


def painted(text: str, style: str, descriptor: int) -> str:
    """The text in colour, if it is for a terminal whose user has not declined that."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not os.isatty(descriptor):
        return text
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def printable(text: str) -> str:
    """Text from users, ranks or hosts, with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(
        letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1]
        for letter in text
    )
