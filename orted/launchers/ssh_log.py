"""What ssh's messages say about a login that failed: whether trying again is safe, and why not.

An sshd with too many logins under way (MaxStartups) closes further connections before it has sent
its version. Those are worth another try. A login that was rejected is not, for repeating it can
earn a ban. Through a jump host the two end in the same words, so ssh runs with -v: that is the one
option which it hands on to the jump's own ssh, and which beats `LogLevel QUIET` there.
"""

import re

HAS_REMOTE_COMMAND = "command-line and remote command"  # If its configuration sets one.
_OWN_LINE = re.compile(rb"^.*\r\n", re.MULTILINE)  # Only ssh itself ends its lines so.
_VERBOSE = re.compile(
    rb"^(debug\d: |OpenSSH_\d|Authenticated (to|using) |Transferred: |Bytes per second: ).*\r\n",
    re.MULTILINE,
)
_CUT_OFF = re.compile(rb"_exchange_identification: |^Connection (closed|reset) by ", re.MULTILINE)
_BY_A_SERVER = re.compile(  # Rather than by a proxy command, which may have ended for any reason.
    rb"Connection established|_exchange_identification: (read: |banner line)"
    rb"|_exchange_identification: .*\nConnection closed by (?!UNKNOWN)"
)
_FOR_GOOD = re.compile(rb"denied|authentication failures|host key verif|open failed", re.IGNORECASE)
_PROXY = re.compile(rb"Executing proxy command: (.*)")
_KEPT = 1 << 16


def without_ssh_lines(data: bytes) -> bytes:
    return _OWN_LINE.sub(b"", data)


class SshLog:
    """The stderr of one try. That of another program than ssh passes through unchanged."""

    def __init__(self) -> None:
        self._text = b""

    def feed(self, data: bytes) -> None:
        self._text = (self._text + data)[-_KEPT:]

    def words(self) -> bytes:
        """What a user should see."""
        words = _VERBOSE.sub(b"", self._text)
        if self._logins_without_success(b"SERVICE_ACCEPT received") and not _FOR_GOOD.search(words):
            return words + b"(The connection ended during authentication.)"  # As PAM may end it.
        return words

    def was_cut_off(self) -> bool:
        """Whether the connection was closed, with no sign of a login that failed."""
        # A debug line has the same words for any text that a server sends before its version.
        errors = _VERBOSE.sub(b"", b"".join(_OWN_LINE.findall(self._text)))
        return bool(
            _CUT_OFF.search(errors)
            and not _FOR_GOOD.search(errors)
            and not self._logins_without_success(b"Remote protocol version")
        )

    def was_turned_away(self) -> bool:
        """Whether it is certain that a server cut it off before a login."""
        return self.was_cut_off() and bool(_BY_A_SERVER.search(self._text))

    def proxy(self, host: str) -> bytes | None:
        """The ProxyCommand, less its target: hosts behind one gateway have the same."""
        found = _PROXY.search(self._text)
        return re.sub(rb"-W ?\S+", b"", found[1]).replace(host.encode(), b"") if found else None

    def _logins_without_success(self, beginning: bytes) -> bool:
        return self._text.count(beginning) > self._text.count(b"Authenticated to ")
