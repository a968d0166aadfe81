"""`pyorted secret`: a secret for a job that has one copy of pyrun on each node."""

import secrets

import click

from pyrun.launcher.pyorted.display import show


@click.command()
def secret() -> None:
    """Print a new random secret, for copies of pyrun on nodes that share no home folder.

    \b
    Example:
      kubectl create secret generic pyrun --from-literal=secret="$(pyorted secret)"

    Give every copy the same one, in PYRUN_SECRET or in a file that --secret-file names. Whoever has
    it can run programs as you while your job runs.
    """
    show(secrets.token_hex(32))
