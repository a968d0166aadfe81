"""The life of a daemon's process: its event loop, its signals, its log and its exit."""

import asyncio
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop

from pyrun.orted import snapshot
from pyrun.orted.inside.descendants import become_subreaper
from pyrun.orted.inside.signals import survive_all
from pyrun.protocol.errors import REFUSED, PyrunError
from pyrun.protocol.frames import reuse_large_buffers

_GARBAGE = 5000  # Objects between collections. Python's own 700 costs a tenth of each short job.
_tasks: set[asyncio.Task[None]] = set()


def run(main: Coroutine[Any, Any, None], name: bytes) -> NoReturn:
    """Run a daemon to its end, and exit without the interpreter's slow shutdown.

    The status is 0 only if `main` returns, so that a service manager restarts one that failed.
    """
    status = REFUSED
    try:
        become_subreaper(name)  # For the orphans of a shepherd that is killed.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        survive_all()
        gc.freeze()
        gc.set_threshold(_GARBAGE)
        gc.enable()
        reuse_large_buffers()
        loop = uvloop.new_event_loop()
        loop.set_exception_handler(_on_loop_error)
        loop.run_until_complete(main)
        status = 0
    except PyrunError as error:
        print(f"pyorted: {error}", file=sys.stderr, flush=True)
    except BaseException as error:
        log.bug("It ends this daemon.", error)
    finally:
        snapshot.remove()
        os._exit(status)


def on_termination(handler: Callable[[], None], also_sigint: bool = True) -> None:
    for number in (signal.SIGTERM, signal.SIGINT) if also_sigint else (signal.SIGTERM,):
        asyncio.get_running_loop().add_signal_handler(number, handler)


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that the daemon as a whole owns: it is kept alive, and its bug is shown."""
    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[None]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.bug("A background task failed.", error)


def _on_loop_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A callback has raised an exception, or a task has whose result nobody took."""
    log.bug(f"{context['message']}.", context.get("exception"))


class Log:
    """A resident daemon's account of itself, on stderr. That of a single job tells only of bugs."""

    enabled = False

    def __call__(self, text: str) -> None:
        if self.enabled:
            self._write(text)

    def bug(self, text: str, error: BaseException | None) -> None:
        lines = traceback.format_exception(error) if error else []
        self._write(f"A bug in pyrun: {text}\n{''.join(lines)}".rstrip())

    def _write(self, text: str) -> None:
        try:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)
        except OSError:
            pass  # A full disk is no reason to fail jobs.


log = Log()
