"""Programs that use the rank API, for tests of it."""

from textwrap import dedent

from .programs import python

_PRELUDE = """\
import contextlib, pyrun

@contextlib.contextmanager
def raises(kind, *facts):
    try:
        yield
    except kind as error:
        assert all(fact in str(error) for fact in facts), error
    else:
        raise AssertionError(f"no {kind.__name__}")
"""


def rank_program(code):
    """As `programs.python`, with `me` from pyrun.init(), and `raises(kind, *facts)`."""
    return python(f"{_PRELUDE}me = pyrun.init()\n{dedent(code)}")


def aio_program(code):
    """The same as the body of a coroutine, with `me` from pyrun.aio.init()."""
    body = "".join(f"    {line}\n" for line in dedent(code).splitlines())
    main = f"async def main():\n    me = await pyrun.aio.init()\n{body}"
    return python(f"{_PRELUDE}import asyncio\n{main}asyncio.run(main())")
