"""Splits a command line into options and programs, by the rules that mpirun's users expect.

Every name takes one dash or two, and _ for -. Nothing is abbreviated or bundled, and case matters.
All that follows a program is its own, up to a lone ":". click's parser can do none of this, so
the words are cut here.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pyrun.client.settings import MAX_NUMBER, to_seconds
from pyrun.launcher.options.flags import Flag, Kind
from pyrun.protocol.errors import UsageError

Options = dict[str, Any]  # By `Flag.key`.

# The others are what word processors make of the first. A program's name starts with none.
_DASHES = ("-", "\u2010", "\u2011", "\u2013", "\u2014", "\u2212")


class Section:
    """One program, and the options before it that are its own."""

    def __init__(self) -> None:
        self.options: Options = {}
        self.argv: list[str] = []


class MissingValue(UsageError):
    """The words ended where a flag's value should be."""

    flag: Flag


class OptionReader:
    """Reads the words of one command, which may come in several lots."""

    def __init__(self, flags: Iterable[Flag]) -> None:
        self.flags = list(flags)
        self.options: Options = {}  # Those of the whole job.
        self.spelled: dict[str, str] = {}  # How the user named each flag that was given, by key.
        self.sections: list[Section] = []
        self._by_name = {name.lstrip("-"): flag for flag in self.flags for name in flag.names}

    def read(self, words: Sequence[str], section: Section | None = None) -> None:
        """Add the sections that these words hold; the first of them goes on with `section`."""
        at = 0
        while at <= len(words):
            if section is None:
                section = Section()
                self.sections.append(section)
            at = self._read_options(words, at, section)
            if self.options.get("help") or self.options.get("version"):
                return
            end = next((i for i in range(at, len(words)) if words[i] == ":"), len(words))
            section.argv = list(words[at:end])
            at, section = end + 1, None

    def find(self, word: str) -> Flag | None:
        """The flag that a word names."""
        if not word.startswith("-"):
            return None
        return self._by_name.get(word[1:].removeprefix("-").replace("_", "-"))

    def read_flag(self, name: str, *values: str) -> None:
        """Go on as if this flag had been given before the first program."""
        self._read_options([name, *values], 0, self.sections[0])

    def default(self, name: str, variable: str, text: str) -> None:
        """Take a flag's value from a variable, unless the flag has been given."""
        flag = self.find(name)
        assert flag, name
        if text and flag.key not in self.spelled:
            self._store(flag, variable, convert(flag, variable, text), self.sections[0])

    def read_variables(self, environ: Mapping[str, str]) -> None:
        """Take the settings that were not given from PYRUN_<OPTION>."""
        for variable in environ:
            if variable.startswith("PYRUN_"):
                flag = self.find(variable.removeprefix("PYRUN").lower().replace("_", "-"))
                if flag and flag.setting and flag.variable == variable:
                    self.default(flag.names[0], variable, environ[variable])

    def _read_options(self, words: Sequence[str], at: int, section: Section) -> int:
        while at < len(words) and words[at].startswith(_DASHES):
            if words[at] == "--":
                return at + 1
            flag, name, texts = self._split(words[at])
            at += 1
            while len(texts) < len(flag.values):
                if len(texts) == 1 and "=" in texts[0]:  # -env NAME=VALUE for -env NAME VALUE.
                    texts = texts[0].split("=", 1)
                elif at == len(words) or (flag.kind != "text" and self.find(words[at])):
                    raise _missing_value(flag, name)
                else:
                    texts.append(words[at])
                    at += 1
            values = tuple(convert(flag, name, text) for text in texts) or (True,)
            self._store(flag, name, values if len(values) > 1 else values[0], section)
        return at

    def _split(self, word: str) -> tuple[Flag, str, list[str]]:
        """The flag, its name as typed, and the value if the word holds one: --np=2 or -n2."""
        name, equals, text = word.partition("=")
        if flag := self.find(name):
            if equals and not (flag.values or flag.setting or flag.kind == "switch"):
                raise UsageError(f"{name} takes no value.", f"Write {name} alone.")
            return flag, name, [text] if equals else []
        name = word.rstrip("0123456789")
        if (flag := self.find(name)) and len(flag.values) == 1 and len(name.lstrip("-")) <= 3:
            return flag, name, [word[len(name) :]]

        from pyrun.launcher.options.foreign_flags import unknown_flag

        raise unknown_flag(word, self.flags)

    def _store(self, flag: Flag, name: str, value: Any, section: Section) -> None:
        key, options = flag.key, section.options if flag.per_app else self.options
        if flag.repeats:
            options.setdefault(key, []).append(value)
        elif (earlier := options.setdefault(key, value)) != value:
            from_srun = (self.spelled[key] == "-c") != (name == "-c")
            raise UsageError(
                f"{self.spelled[key]} {earlier!r} and {name} {value!r} contradict each other.",
                "-c counts ranks, as in Open MPI. For srun's -c, write --cpus-per-rank."
                if from_srun
                else "Give only one of them.",
            )
        self.spelled[key] = name


def convert(flag: Flag, name: str, text: str) -> Any:
    """The value that `text` stands for; `name` is the flag or variable that it came with."""
    kind = flag.kind
    try:
        if not flag.values or isinstance(kind, tuple):
            return _word(kind, text)
        if kind in ("count", "index"):
            if not (kind == "count") <= int(text) <= MAX_NUMBER:
                raise ValueError
            return int(text)
        if kind == "seconds":
            return to_seconds(text)
        if not text and kind != "text" and not flag.setting:  # Empty overrules its variable.
            raise ValueError
        return text
    except ValueError:
        wanted = _wanted(kind) if flag.values else "yes or no"
        raise UsageError(f"{name} cannot be {text!r}.", f"Give {wanted}.") from None


def _word(kind: Kind, text: str) -> Any:
    """One of a flag's choices, or a switch's yes or no."""
    import click

    words = click.Choice(kind, case_sensitive=False) if isinstance(kind, tuple) else click.BOOL
    try:
        return words(text)
    except click.BadParameter:
        raise ValueError from None


def _wanted(kind: Kind) -> str:
    if isinstance(kind, tuple):
        return f"one of {', '.join(kind)}"
    return {
        "count": f"a whole number from 1 to {MAX_NUMBER}",
        "index": f"a whole number from 0 to {MAX_NUMBER}",
        "seconds": "a time in seconds, or one such as 90s, 5m, 2h or 1:30:00",
    }.get(kind, f"the name of a {kind}")


def _missing_value(flag: Flag, name: str) -> MissingValue:
    error = MissingValue(f"{name} lacks a value.", f"Write {name} {' '.join(flag.values)}.")
    error.flag = flag
    return error
