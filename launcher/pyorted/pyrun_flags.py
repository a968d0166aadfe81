"""Subcommands that take some of pyrun's own options, in every spelling that pyrun takes."""

import os
from collections.abc import Sequence
from typing import Any

import click

from pyrun.launcher.options.flags import Flag
from pyrun.launcher.options.reader import OptionReader


class FlagOption(click.Option):
    """One of pyrun's flags, for click's help and completion. Its values stay text."""

    def __init__(self, flag: Flag) -> None:
        short = [name for name in flag.names if len(name) == 2]
        super().__init__(
            [*short, flag.names[0], flag.key],
            metavar=flag.values[0],
            type=click.Path(readable=False) if flag.kind == "file" else str,
            multiple=True,
            help=flag.help,
        )
        self.flag = flag


class CommandWithFlags(click.Command):
    """Its function gets `given`: the values of those flags, by key, as pyrun would read them."""

    def __init__(self, *args: Any, flags: Sequence[Flag], **named: Any) -> None:
        super().__init__(*args, **named)
        self._flags = flags
        self.params += map(FlagOption, flags)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        reader, words, respelled = OptionReader(self._flags), iter(args), []
        for word in words:
            name, equals, value = word.partition("=")
            if flag := reader.find(name):
                following = value if equals else next(words, None)
                respelled += [flag.names[0]] if following is None else [flag.names[0], following]
            else:
                respelled.append(word)
        return super().parse_args(ctx, respelled)

    def invoke(self, ctx: click.Context) -> Any:
        reader = OptionReader(self._flags)
        reader.read([])
        for flag in self._flags:
            for value in ctx.params.pop(flag.key):
                reader.read_flag(flag.names[0], value)
        reader.read_variables(os.environ)
        reader.refusals.check()
        ctx.params["given"] = reader.options | reader.sections[0].options
        return super().invoke(ctx)
