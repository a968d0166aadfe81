"""`pyorted info`: the components that are installed."""

import platform
import sys
from typing import Any

import click

from pyrun.launcher.pyorted.display import cell, json_option, screen_width, show, show_json, table
from pyrun.mappers.components import Framework
from pyrun.protocol.version import PROTOCOL, RELEASE


@click.command()
@json_option
def info(as_json: bool) -> None:
    """List the mappers, allocation sources, platforms and launchers, with those of plug-ins."""
    from pyrun.mappers.allocations import ALLOCATIONS
    from pyrun.mappers.mapper import MAPPERS
    from pyrun.mappers.platforms import PLATFORMS
    from pyrun.orted.launchers import LAUNCHERS

    frameworks: dict[str, Framework[Any]] = {
        "mappers": MAPPERS,
        "allocations": ALLOCATIONS,
        "platforms": PLATFORMS,
        "launchers": LAUNCHERS,
    }
    if as_json:
        listings = {
            key: [
                {"name": c.name, "package": c.package, "summary": c.summary} for c in each.listing()
            ]
            for key, each in frameworks.items()
        }
        show_json({"release": RELEASE, "protocol": PROTOCOL, "python": sys.executable, **listings})
        return
    lines = [f"pyrun {RELEASE}, protocol {PROTOCOL}"]
    lines.append(cell(f"Python {platform.python_version()} at {sys.executable}"))
    for framework in frameworks.values():
        rows = [[each.name, each.package, each.summary] for each in framework.listing()]
        lines += ["", f"{framework.kind.capitalize()}s ({framework.flag})"]
        lines += table("NAME PACKAGE SUMMARY", rows, elastic=["SUMMARY"], width=screen_width())
    show(*lines)
