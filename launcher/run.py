"""The `pyrun` command from its command line to its exit status."""

import _socket
import gc
import os
import signal

from pyrun.client.children import cannot_start, reap_head
from pyrun.launcher.display.messages import STDOUT, behind_tee, say, show_error, write_stream
from pyrun.launcher.display.tee import open_outputs_of_tees
from pyrun.launcher.forking import fork_head
from pyrun.launcher.invocation import Caller, Invocation
from pyrun.launcher.options.command_line import parse
from pyrun.launcher.options.descriptors import with_batch_log
from pyrun.launcher.session.job import JobSession
from pyrun.launcher.session.watchdog import PATIENCE
from pyrun.protocol.channel import Channel
from pyrun.protocol.client import Create
from pyrun.protocol.errors import REFUSED, PyrunError, UsageError
from pyrun.protocol.frames import reuse_large_buffers
from pyrun.protocol.job import App
from pyrun.protocol.record import Record


def main(argv: list[str], head: tuple[int, int] | None, caller: Caller | None = None) -> int:
    """`head` is the pid and socket of one that was forked in case it is needed."""
    own = OwnHead(head)
    try:
        behind_tee.update(open_outputs_of_tees(caller.pid if caller else os.getpid()))
        environ = caller.environ if caller else None
        invocation = parse(argv, environ, lambda text: write_stream(STDOUT, text))
        invocation = invocation.replace(caller=caller)
        gc.freeze()
        gc.enable()
        reuse_large_buffers()
        for note in invocation.notes:
            say(note)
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
    if invocation.detach and not invocation.display.dry_run:
        from pyrun.launcher.detach import detach

        return detach(invocation)
    if invocation.sweep:
        return _sweep(invocation, own)
    if invocation.display.dry_run and not invocation.universe:
        from pyrun.launcher.display.mapped import show_dry_run

        pretend = invocation.settings.launcher == "local"
        show_dry_run(invocation.spec.placement, invocation.display, pretend)
        return 0
    if invocation.display.report is None or invocation.display.dry_run:
        return _open_session(invocation, own).run()
    from contextlib import suppress

    from pyrun.launcher.session.report_file import run_and_report

    folder = invocation.display.output_dir
    if folder and os.path.normpath(folder) == os.path.dirname(invocation.display.report):
        with suppress(OSError):  # Writing the report will tell.
            os.makedirs(folder, exist_ok=True)
    return run_and_report(invocation.display.report, lambda: _open_session(invocation, own))


def _open_session(invocation: Invocation, own: "OwnHead") -> JobSession:
    if "SLURM_JOB_ID" in os.environ:
        invocation = with_batch_log(invocation, behind_tee)
    if invocation.universe:
        from pyrun.client import heads

        patience = min(heads.PATIENCE, (invocation.spec.timeout or heads.PATIENCE) + PATIENCE)
        return JobSession(invocation, heads.connect(invocation.universe, patience))
    # Copies, and jobs of a range of sizes, choose their nodes as they go.
    if invocation.standby and not (invocation.meeting or invocation.spec.placement.min_nodes):
        from pyrun.launcher.standby.daemons import take

        if daemons := take(_create("", invocation), invocation):
            return JobSession(invocation, daemons.channel, daemons.head)
    return own.open_session(invocation)


def _check(invocation: Invocation, own: "OwnHead") -> int:
    from pyrun.client.heads import connect
    from pyrun.launcher.check import check

    if invocation.universe:
        return check(invocation, connect(invocation.universe))
    settings = invocation.settings.replace(best_effort=True)
    return check(invocation, own.create(invocation.replace(settings=settings)))


def _sweep(invocation: Invocation, own: "OwnHead") -> int:
    from pyrun.client.heads import connect
    from pyrun.launcher.session.sweep import SweepSession, list_commands

    assert invocation.sweep
    if invocation.display.dry_run:
        list_commands(invocation.sweep)
        return 0
    channel = connect(invocation.universe) if invocation.universe else own.create(invocation)
    return SweepSession(invocation, channel, None if invocation.universe else own.pid).run()


def _create(name: str, invocation: Invocation) -> Create:
    from pyrun.mappers.mapping import universe_hosts

    spec, placement = invocation.spec, invocation.spec.placement
    if invocation.sweep:
        from pyrun.client.sweeps import own_hosts

        return Create(name, own_hosts(placement), invocation.settings, resident=True)
    return Create(
        *(name, universe_hosts(placement), invocation.settings),
        recovering=spec.may_restart,
        want_steps=invocation.display.verbose,
        node_range=(placement.min_nodes, placement.nnodes or 1) if placement.min_nodes else None,
    )


def _meet(name: str, invocation: Invocation) -> Record:
    from pyrun.client.credentials import read_credentials
    from pyrun.protocol.copies import Meet

    assert invocation.meeting
    if invocation.spec.elastic and not invocation.spec.shipping:
        _check_program(invocation.spec.apps[0])
    credentials = read_credentials(invocation.secret_file, os.environ)
    return Meet(name, invocation.meeting, credentials, invocation.settings)


def _check_program(app: App) -> None:
    """A copy that joined without its program would end a job that runs well."""
    from pyrun.orted.system.programs import examine

    found = examine(app, app.env.get("PATH", os.environ.get("PATH")), "")
    if not found.path or found.lacks_script:
        raise UsageError(
            f"Cannot run {app.argv[bool(found.path)]}: not found, or not executable.",
            "Check the path. This copy has not joined the job.",
        )


class OwnHead:
    """The head of a universe that lasts for one job; or a copy's own process, which may be one."""

    def __init__(self, forked: tuple[int, int] | None) -> None:
        self._forked = forked
        self._channel: Channel | None = None
        self._session: JobSession | None = None

    @property
    def pid(self) -> int | None:
        return self._forked[0] if self._forked else None

    def open_session(self, invocation: Invocation) -> JobSession:
        channel = self.create(invocation)
        self._session = JobSession(invocation, channel, head=self.pid)
        return self._session

    def create(self, invocation: Invocation) -> Channel:
        # Tools find it under our pid; the rest is for a twin in another pid namespace.
        name = f"{os.getpid()}.{os.urandom(2).hex()}"
        first = _meet(name, invocation) if invocation.meeting else _create(name, invocation)
        try:
            self._forked = _, descriptor = self._forked or fork_head()
        except OSError as error:
            raise cannot_start("the head", error.strerror) from None
        self._channel = Channel(_socket.socket(fileno=descriptor), "the head")
        self._channel.send(first)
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
