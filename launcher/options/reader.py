"""Splits a command line into options and programs, by the rules that mpirun's users expect.

Every name takes one dash or two, and _ for -. Nothing is bundled, and case matters.
All that follows a program is its own, up to a lone ":". click's parser can do none of this, so
the words are cut here.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pyrun.client.settings import MAX_NUMBER, to_seconds
from pyrun.launcher.options.flags import Flag, Kind
from pyrun.launcher.options.refusals import Refusals
from pyrun.protocol.errors import UsageError

Options = dict[str, Any]  # By `Flag.key`.

# The others are what word processors make of the first. A program's name starts with none.
_DASHES = ("-", "\u2010", "\u2011", "\u2013", "\u2014", "\u2212")
_AFTER_COLON = (
    "It follows a lone ':', which begins another program. To give a program a ':', join it to its "
    "option, as in --range=:, or start the program by sh -c."
)


class Section:
    """One program, and the options before it that are its own."""

    def __init__(self) -> None:
        self.options: Options = {}
        self.argv: list[str] = []


class MissingValue(UsageError):
    """The words ended where a flag's value should be."""

    flag: Flag


class _Unreadable(Exception):
    """After the refusal that has just been noted, nobody can tell what the next word is."""


class OptionReader:
    """Reads the words of one command, which may come in several lots."""

    def __init__(
        self,
        flags: Iterable[Flag],
        one_program: Callable[["OptionReader"], bool] = lambda _: False,
        may_be_cut: Sequence[str] = (),
    ) -> None:
        """`one_program` says, from the first program's options, whether ":" is a plain argument.

        The start of a name in `may_be_cut` stands for it, and is noted in `cut_short`.
        """
        self._may_be_cut = may_be_cut
        self.cut_short: list[str] = []
        self._one_program = one_program
        self.flags = list(flags)
        self.options: Options = {}  # Those of the whole job.
        self.spelled: dict[str, str] = {}  # How the user named each flag that was given, by key.
        self.typed: dict[str, Flag] = {}  # Every name that the words hold, and its flag.
        self.sections: list[Section] = []
        self.style = ""  # Its name, once the words have been read.
        self.refusals = Refusals()
        self.notes: list[str] = []
        self._by_name = {name.lstrip("-"): flag for flag in self.flags for name in flag.names}

    def read(self, words: Sequence[str], section: Section | None = None) -> None:
        """Add the sections that these words hold; the first of them goes on with `section`.

        Wrong words are noted in `refusals`. Only one that hides where the program is, is raised.
        """
        at = 0
        while at <= len(words):
            if section is None:
                section = Section()
                self.sections.append(section)
            before, follows_colon = len(self.refusals.errors), at > 0
            try:
                at = self._read_options(words, at, section)
            except _Unreadable:
                at = -1
            if before < len(self.refusals.errors) and follows_colon:
                self.refusals.explain(before, _AFTER_COLON)
            if at < 0:
                raise self.refusals.as_one()
            if self.options.get("help") or self.options.get("version"):
                return
            end = next((i for i in range(at, len(words)) if words[i] == ":"), len(words))
            if end < len(words) and len(self.sections) == 1 and self._one_program(self):
                end = len(words)
            section.argv = list(words[at:end])
            at, section = end + 1, None

    def find(self, word: str) -> Flag | None:
        """The flag that a word names."""
        if not word.startswith("-"):
            return None
        return self._by_name.get(word[1:].removeprefix("-").replace("_", "-"))

    def read_flag(self, name: str, *values: str) -> None:
        """Go on as if this flag had been given before the first program."""
        typed = dict(self.typed)
        self._read_options(
            [f"{name}={values[0]}", *values[1:]] if values else [name], 0, self.sections[0]
        )
        self.typed = typed

    def note(self, text: str) -> None:
        """Tell the user this before the job starts, once."""
        if text not in self.notes:
            self.notes.append(text)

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
                    with self.refusals:
                        self.default(flag.names[0], variable, environ[variable])

    def _read_options(self, words: Sequence[str], at: int, section: Section) -> int:
        while at < len(words) and words[at].startswith(_DASHES):
            if words[at] == "--":
                return at + 1
            if not (found := self._split(words[at])):
                at = self._pass_unknown(words, at)
                continue
            flag, name, texts = found
            self.typed[name] = flag
            at += 1
            while len(texts) < len(flag.values):
                if flag.values == ["[RANKS]"] and not _names_ranks(words[at : at + 1]):
                    break
                if len(texts) == 1 and "=" in texts[0]:  # -env NAME=VALUE for -env NAME VALUE.
                    texts = texts[0].split("=", 1)
                elif at == len(words) or (flag.kind != "text" and self.find(words[at])):
                    self.refusals.add(_missing_value(flag, name))
                    raise _Unreadable
                else:
                    texts.append(words[at])
                    at += 1
            with self.refusals:
                if texts and not (flag.values or flag.setting or flag.kind == "switch"):
                    raise UsageError(f"{name} takes no value.", f"Write {name} alone.")
                if flag.key == "np" and "{" in texts[0] and len(self.sections) == 1:
                    self.options["np_template"], texts = texts[0], ["1"]  # For a sweep to fill in.
                values = tuple(convert(flag, name, text) for text in texts) or (True,)
                self._store(flag, name, values if len(values) > 1 else values[0], section)
        return at

    def _split(self, word: str) -> tuple[Flag, str, list[str]] | None:
        """The flag, its name as typed, and the value if the word holds one: --np=2 or -n2."""
        name, equals, text = word.partition("=")
        if flag := self.find(name):
            return flag, name, [text] if equals else []
        name = word.rstrip("0123456789")
        if (flag := self.find(name)) and len(flag.values) == 1 and len(name.lstrip("-")) <= 3:
            return flag, name, [word[len(name) :]]
        start = word.partition("=")[0].replace("_", "-")
        fitting = [each for each in self._may_be_cut if each.startswith(start)]
        if len(fitting) == 1 and (flag := self.find(fitting[0])):
            self.cut_short.append(word)
            return flag, fitting[0], [text] if equals else []
        return None

    def _pass_unknown(self, words: Sequence[str], at: int) -> int:
        from pyrun.launcher.options.foreign_flags import unknown_flag, words_taken

        self.refusals.add(unknown_flag(words[at], self.flags))
        taken = words_taken(words[at], words[at + 1]) if at + 1 < len(words) else None
        if taken is None:
            raise _Unreadable
        return at + 1 + taken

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


def _names_ranks(words: Sequence[str]) -> bool:
    """Whether the word after a flag that may take ranks is those, and not the program."""
    return any(w == "all" or (w[:1].isdigit() and not w.strip("0123456789,-")) for w in words)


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
