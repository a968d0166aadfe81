"""The `pyrun` command from its command line to its exit status."""

import _socket
import gc
import os
import signal

from pyrun.client.children import cannot_start, reap_head
from pyrun.launcher.display.messages import STDOUT, show_error, write_stream
from pyrun.launcher.forking import fork_head
from pyrun.launcher.invocation import Invocation
from pyrun.launcher.options.command_line import parse
from pyrun.launcher.session import CommandSession
from pyrun.launcher.watchdog import PATIENCE
from pyrun.protocol.channel import Channel
from pyrun.protocol.client import Create
from pyrun.protocol.errors import REFUSED, PyrunError
from pyrun.protocol.frames import reuse_large_buffers


def main(argv: list[str], head: tuple[int, int] | None) -> int:
    """`head` is the pid and socket of one that was forked in case it is needed."""
    own = OwnHead(head)
    try:
        invocation = parse(argv, write=lambda text: write_stream(STDOUT, text))
        gc.freeze()
        gc.enable()
        reuse_large_buffers()
        return _carry_out(invocation, own)
    except PyrunError as error:
        show_error(error)
        return REFUSED
    except SystemExit as done:
        return int(done.code or 0)
    except BrokenPipeError:  # While we wrote help, or a map.
        return 128 + signal.SIGPIPE
    finally:
        own.dismiss()


def _carry_out(invocation: Invocation, own: "OwnHead") -> int:
    if invocation.check:
        return _check(invocation, own)
    if invocation.display.dry_run and not invocation.universe:
        from pyrun.launcher.display.mapped import show_dry_run

        pretend = invocation.settings.launcher == "local"
        show_dry_run(invocation.spec.placement, invocation.display, pretend)
        return 0
    if invocation.display.report is None or invocation.display.dry_run:
        return _open_session(invocation, own).run()
    from contextlib import suppress

    from pyrun.launcher.report_file import run_and_report

    folder = invocation.display.output_dir
    if folder and os.path.normpath(folder) == os.path.dirname(invocation.display.report):
        with suppress(OSError):  # Writing the report will tell.
            os.makedirs(folder, exist_ok=True)
    return run_and_report(invocation.display.report, lambda: _open_session(invocation, own))


def _open_session(invocation: Invocation, own: "OwnHead") -> CommandSession:
    if invocation.universe:
        from pyrun.client import heads

        patience = min(heads.PATIENCE, (invocation.spec.timeout or heads.PATIENCE) + PATIENCE)
        return CommandSession(invocation, heads.connect(invocation.universe, patience))
    return own.open_session(invocation)


def _check(invocation: Invocation, own: "OwnHead") -> int:
    from pyrun.client.heads import connect
    from pyrun.launcher.check import check

    if invocation.universe:
        return check(invocation, connect(invocation.universe))
    settings = invocation.settings.replace(best_effort=True)
    return check(invocation, own.create(invocation.replace(settings=settings)))


class OwnHead:
    """The head of a universe that lasts for one job."""

    def __init__(self, forked: tuple[int, int] | None) -> None:
        self._forked = forked
        self._channel: Channel | None = None
        self._session: CommandSession | None = None

    def open_session(self, invocation: Invocation) -> CommandSession:
        channel = self.create(invocation)
        assert self._forked
        self._session = CommandSession(invocation, channel, head=self._forked[0])
        return self._session

    def create(self, invocation: Invocation) -> Channel:
        from pyrun.mappers.mapping import universe_hosts

        hosts = universe_hosts(invocation.spec.placement)
        try:
            self._forked = _, descriptor = self._forked or fork_head()
        except OSError as error:
            raise cannot_start("the head", error.strerror) from None
        self._channel = Channel(_socket.socket(fileno=descriptor), "the head")
        # Tools find it under our pid; the rest is for a twin in another pid namespace.
        name = f"{os.getpid()}.{os.urandom(2).hex()}"
        recovering, verbose = invocation.spec.max_restarts > 0, invocation.display.verbose
        self._channel.send(
            Create(name, hosts, invocation.settings, recovering=recovering, want_steps=verbose)
        )
        return self._channel

    def dismiss(self) -> None:
        """Return when it is gone, and with it all that it started."""
        if self._forked:
            pid, descriptor = self._forked
            if self._channel:
                self._channel.close()
            else:
                os.close(descriptor)
                os.kill(pid, signal.SIGKILL)  # It holds nothing yet, and is slow to notice.
            if not (self._session and self._session.leaves_head):
                reap_head(pid)
