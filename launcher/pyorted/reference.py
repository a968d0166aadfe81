"""The reference page of `pyorted`, made from its commands."""

import inspect
from collections.abc import Iterator

import click

from pyrun.launcher.options.help import markdown_table
from pyrun.launcher.pyorted.main import pyorted


def reference() -> str:
    """The text of docs/pyorted.md."""
    lines = [
        "# Commands of `pyorted`",
        "",
        "<!-- Generated: python -m pyrun.launcher.pyorted.reference > docs/pyorted.md -->",
        "",
        *_description(pyorted),
        "[service.md](service.md) is the guide. The options for hosts and daemons have the",
        "spellings and the variables that they have in [options.md](options.md).",
        "",
        *_sections(click.Context(pyorted, info_name="pyorted")),
    ]
    return "\n".join(lines)


def _sections(ctx: click.Context) -> Iterator[str]:
    command = ctx.command
    if isinstance(command, click.Group):
        for name, member in command.commands.items():
            yield from _sections(click.Context(member, ctx, name))
        return
    usage = " ".join([ctx.command_path, *command.collect_usage_pieces(ctx)])
    yield from (f"## `{ctx.command_path}`", "", "```", usage, "```", "", *_description(command))
    options = (each for each in command.params if isinstance(each, click.Option))
    records = filter(None, (option.get_help_record(ctx) for option in options))
    rows = [[f"`{names}`", meaning] for names, meaning in records]
    yield from markdown_table(["Option", "Meaning"], rows)


def _description(command: click.Command) -> Iterator[str]:
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b\n"):  # click's mark for lines that it must not wrap.
            yield from ("```", paragraph[2:], "```", "")
        else:
            yield from (paragraph.replace("*", "\\*"), "")


if __name__ == "__main__":
    print(reference(), end="")
