"""What torchrun takes for the program, and lines that call torchrun as a module of Python's."""

import os
from collections.abc import Sequence

from pyrun.launcher.options.flags import COMPATIBILITY, Flag
from pyrun.launcher.options.reader import OptionReader
from pyrun.protocol.job import App

LAUNCH = "torch.distributed.launch"
_MODULES = ("torch.distributed.run", LAUNCH)

USE_ENV = Flag(
    "--use-env",
    topic=COMPATIBILITY,
    help=f"With -m {LAUNCH}, do not give the script the argument --local-rank.",
)


def unwrapped(words: Sequence[str], reader: OptionReader) -> tuple[list[str], str] | None:
    """For `-m torch.distributed.run ...`: the words without it, and the module.

    With a count or hosts before it, each rank is meant to be a torchrun.
    """
    first = reader.sections[0]
    module = first.argv[0] if first.argv else ""
    placed = {"np", "per_node", "hosts", "hostfile", "map_by", "pernode"} & reader.spelled.keys()
    if "module" not in first.options or module not in _MODULES or placed:
        return None
    at = words.index(module)
    return [*(w for w in words[:at] if w != reader.spelled["module"]), *words[at + 1 :]], module


def is_script(program: str, directory: str) -> bool:
    """torchrun gives Python any file or folder. A program that says how it runs is left alone."""
    path = os.path.join(directory, program)
    if not os.path.isfile(path):
        return os.path.exists(os.path.join(path, "__main__.py"))
    try:
        with open(path, "rb") as file:
            start = file.readline(256)
    except OSError:
        return False
    foreign = start.startswith(b"#!") and b"python" not in start and not program.endswith(".py")
    return not (foreign or start.startswith(b"\x7fELF"))


def with_local_rank(app: App, arguments: int) -> App:
    """The program's first argument becomes --local-rank=N."""
    at = len(app.argv) - arguments
    argv = [*app.argv[:at], "--local-rank=", *app.argv[at:]]
    return app.replace(argv=argv, local_rank_at=-1 - arguments)
