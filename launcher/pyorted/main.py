"""The `pyorted` command: its subcommands, and how their errors become exit statuses."""

import os
import signal
import sys

import click

from pyrun.launcher.display.messages import show_error
from pyrun.launcher.pyorted import (
    attach,
    detached,
    info,
    jobs,
    lifecycle,
    links,
    registry,
    results,
    secret,
    serve,
    stack,
    top,
)
from pyrun.protocol.errors import REFUSED, PyrunError
from pyrun.protocol.version import RELEASE


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    commands=[
        lifecycle.start,
        lifecycle.status,
        lifecycle.stop,
        serve.serve,
        jobs.ps,
        top.top,
        jobs.kill,
        detached.wait,
        detached.logs,
        stack.stack,
        attach.attach,
        registry.registry,
        registry.names,
        results.results,
        links.links,
        secret.secret,
        info.info,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(RELEASE, message="pyorted %(version)s")
def pyorted() -> None:
    """Keep pyrun's daemons running, so that jobs start in milliseconds, and look into any run.

    \b
    Example:
      pyorted start work -H node[01-16]
      pyrun --universe work -n 64 ./solver
      pyorted ps
      pyorted stop work

    A UNIVERSE is a name, the pid of a running pyrun, or the path of a contact file. Without one,
    the tools take PYRUN_UNIVERSE, or else what you have running on this host.

    \b
    To complete commands in bash (likewise in zsh):
      eval "$(_PYORTED_COMPLETE=bash_source pyorted)"
    """


def main() -> None:
    try:
        status = pyorted.main(prog_name="pyorted", standalone_mode=False)
    except PyrunError as error:
        show_error(error, "pyorted")
        status = REFUSED
    except click.ClickException as error:
        error.show()
        status = REFUSED
    except click.Abort:  # A shell stops its script only if the signal is what ended us.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        status = 128 + signal.SIGINT
    sys.exit(status)
