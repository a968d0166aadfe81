"""Reads an application file (--app, -configfile): each line is a program, after its options.

Words are quoted as in a shell. A word that starts with # begins a comment, and a backslash at the
end of a line continues it.
"""

import codecs
import os
import shlex
from collections.abc import Iterator

from pyrun.launcher.options.reader import OptionReader, Section
from pyrun.launcher.options.refusals import Refusals
from pyrun.mappers.textfile import read_file
from pyrun.protocol.errors import UsageError

MAX_APP_FILE = 1 << 20


def read_app_file(path: str, reader: OptionReader) -> None:
    """Give the reader the file's programs. The command line's options go before the first."""
    data = read_file(path, "application file", MAX_APP_FILE)
    if b"\0" in data:
        raise UsageError(f"The application file {path} is not plain text.", "Save it as UTF-8.")
    first: Section | None = reader.sections[0]
    for number, line in _lines(os.fsdecode(data.removeprefix(codecs.BOM_UTF8))):
        try:
            words = _words(line)
            if words[-1:] == [":"]:  # Hydra's files may keep the command line's separators.
                words.pop()
            if words:
                _read_line(words, reader, first)
                first = None
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error.message}", error.remedy) from None
    if first:
        raise UsageError(
            f"The application file {path} names no program.",
            "Write one program a line, such as: -n 2 ./solver",
        )


def _read_line(words: list[str], reader: OptionReader, first: Section | None) -> None:
    known = len(reader.sections) - bool(first)
    earlier, reader.refusals = reader.refusals, Refusals()
    try:
        reader.read(words, first)
        reader.refusals.check()
    finally:
        reader.refusals = earlier
    if reader.options.get("help") or reader.options.get("version"):
        raise UsageError("--help and --version belong on the command line.", "Remove it.")
    for section in reader.sections[known:]:
        if not section.argv:
            raise UsageError("There is no program.", "Put it after its options, on the same line.")
        if section.argv[0].replace("-", "").replace(",", "").isdigit() and section.argv[1:]:
            raise UsageError(
                f"It starts with the ranks {section.argv[0]}, as srun's --multi-prog files do.",
                "Write how many ranks run the program instead, such as: -n 6 ./solver",
            )


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its continuations, and the number at which it starts."""
    parts: list[str] = []
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate([*lines, ""], 1):
        continued = line.rstrip().endswith("\\") and not line.lstrip().startswith("#")
        parts.append(line.rstrip()[:-1] if continued else line)
        if not continued:
            yield number - len(parts) + 1, "".join(parts)
            parts = []


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.whitespace += "\N{NO-BREAK SPACE}"  # What a line copied from a web page has.
    lexer.commenters = ""  # shlex would also cut a word such as colour=#fff.
    words = []
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError as error:
        raise UsageError(f"{error}.", "Quote words as in a shell.") from None
    return words
