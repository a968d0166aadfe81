"""The address at which copies meet: whether it is ours, listening there, and reaching it."""

import asyncio
import os
import ssl
from collections.abc import Callable

from pyrun.orted.system.threads import in_thread
from pyrun.orted.tree.listener import Listener, PortsTakenError
from pyrun.protocol import tls
from pyrun.protocol.addresses import is_own_address
from pyrun.protocol.copies import Credentials, Meeting
from pyrun.protocol.dial import connect, why_unreachable
from pyrun.protocol.errors import AccessError, AlreadyExistsError
from pyrun.protocol.hello import OtherProtocolError
from pyrun.protocol.link import Link
from pyrun.protocol.record import Record
from pyrun.protocol.settings import UniverseSettings

_TO_ANSWER = 5.0  # Seconds, for one try.


class Unreachable(Exception):
    """Nobody answers at the endpoint, for now. Its argument says why, as a clause."""


class Endpoint:
    def __init__(
        self, meeting: Meeting, credentials: Credentials, settings: UniverseSettings
    ) -> None:
        self._meeting, self._credentials, self._settings = meeting, credentials, settings
        self._key = tls.derive_key(credentials.secret, meeting.run_id, credentials.schedulers_job)
        self._context = tls.context(self._key, server=False)
        self._listener: Listener | None = None

    async def is_ours(self) -> bool:
        """A pod knows its own name before the resolver does."""
        host, own = self._meeting.host.lower(), os.uname().nodename.lower()
        if f"{host}.".startswith(f"{own}.") or host == own.partition(".")[0]:
            return True
        if host == os.environ.get("SLURMD_NODENAME", "").lower():
            return True
        return await in_thread(is_own_address, self._meeting.host)

    def listen(self, on_visitor: Callable[[Link, Record], None]) -> Callable[[], None] | None:
        """Returns what stops it, or None if the port is taken."""
        port = self._meeting.port
        try:
            listener = Listener(self._settings.replace(launcher=None, port_range=(port, port)))
        except PortsTakenError:
            return None
        listener.open(self._key, on_visitor)
        self._listener = listener
        return listener.close

    def turned_away(self) -> str:
        """The address of the last visitor without the key, if there was one."""
        return self._listener.turned_away if self._listener else ""

    async def connect(self, here: bool = False) -> Link:
        """With `here`, to whatever has taken the port on this host."""
        meeting = self._meeting
        host = "localhost" if here and not self._settings.interfaces else meeting.host
        try:
            async with asyncio.timeout(_TO_ANSWER):
                return await connect(host, meeting.port, self._context, "the head")
        except OtherProtocolError as error:
            raise OtherProtocolError(error.message, "Install one release on all nodes.") from None
        except ssl.SSLCertVerificationError:
            raise self._other_key(here) from None
        except (OSError, UnicodeError) as error:
            foreign = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
            if foreign or (here and not isinstance(error, ConnectionRefusedError)):
                raise self.taken() from None
            silent = isinstance(error, TimeoutError)
            raise Unreachable(why_unreachable(None if silent else error)) from None

    def taken(self) -> AlreadyExistsError:
        return AlreadyExistsError(
            f"The copies cannot meet at {self._meeting.endpoint}: another program has that port.",
            "Give all copies another port, in --master-port or --rdzv-endpoint.",
        )

    def _other_key(self, here: bool) -> AccessError:
        meeting, credentials = self._meeting, self._credentials
        job = f", and the scheduler's job {credentials.schedulers_job}"
        other_port = " If it is another job's, give this one another port."
        by_ssh = " A copy that ssh starts from a batch job needs the job's id too: SLURM_JOB_ID."
        return AccessError(
            f"The head at {meeting.endpoint} has another secret than this copy, or belongs to "
            f"another job. This copy has the secret from {credentials.origin}, the rendezvous id "
            f"{meeting.run_id!r}{job * bool(credentials.schedulers_job)}.",
            "Give all copies the same --rdzv-id, and the same secret in PYRUN_SECRET or "
            f"--secret-file; `pyorted secret` prints a good one.{other_port if here else by_ssh}",
        )
