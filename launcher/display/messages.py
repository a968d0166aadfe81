"""pyrun's own words, and the blocking writes that all its output goes through."""

import os
import select

from pyrun.protocol.errors import PyrunError

STDOUT, STDERR = 1, 2
STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_NARROWEST = 20  # Columns. A terminal that nobody has sized claims to have none.
_STYLES = {
    "alarm": "1;31",  # Bold red.
    "warning": "33",  # Yellow.
    "good": "32",  # Green.
    "heading": "36",  # Cyan.
    "strong": "1",
    "faint": "2",
}

behind_tee: dict[int, list[int]] = {}  # Where each stream goes if its `tee` dies: see tee.py.


class WriteError(PyrunError):
    """Output is being lost."""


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
        except BrokenPipeError:
            if not behind_tee.get(descriptor):
                raise
            for output in behind_tee[descriptor]:
                try:
                    write_all(output, bytes(rest))
                except BrokenPipeError:
                    behind_tee[descriptor].remove(output)
                    raise
                except OSError:
                    pass  # Like tee, go on without a terminal that has hung up, or a full disk.
            return


def write_stream(stream: int, data: bytes | str) -> None:
    """For what must not be lost. Raises WriteError, or BrokenPipeError for a closed pipe."""
    try:
        write_all(stream, data.encode(errors="backslashreplace") if isinstance(data, str) else data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(f"Cannot write to {STREAM_NAMES[stream]}: {error.strerror}.") from None


def write_text(text: str) -> None:
    try:
        write_all(STDERR, text.encode(errors="backslashreplace"))
    except OSError:
        pass  # There is nowhere left to say so.


def say(text: str, command: str = "pyrun") -> None:
    lines = f"{command}: {printable(text)}".split("\n")
    write_text("".join(f"{piece}\n" for line in lines for piece in wrapped(line, STDERR) or [""]))


def show_error(error: PyrunError, command: str = "pyrun") -> None:
    say(f"{error.message}\n{error.remedy}".rstrip(), command)


def wrapped(line: str, descriptor: int, first: str = "", rest: str = "") -> list[str]:
    """Broken between words on a terminal, so that a flag or a path can be copied whole.

    In a log a sentence stays on one line, for grep. `first` and `rest` begin the lines.
    """
    if (columns := terminal_width(descriptor)) < _NARROWEST:
        return [first + line]
    import textwrap

    return textwrap.TextWrapper(
        columns, first, rest, break_long_words=False, break_on_hyphens=False
    ).wrap(line)


def terminal_width(descriptor: int) -> int:
    """0 for a file or a pipe."""
    try:
        return os.get_terminal_size(descriptor).columns
    except OSError:
        return 0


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
