"""Saying which daemons did not start, at which step, and what to do about it."""

import sys

from pyrun.orted.launchers.ssh_log import HAS_REMOTE_COMMAND
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.hostlist import fold
from pyrun.protocol.membership import StartFailure
from pyrun.protocol.settings import UniverseSettings

_CUT_OFF = ("kex_exchange_identification", "Connection closed by", "Connection reset by")
_LINES = 6  # Of what ssh or srun said,
_GROUPS = 5  # for this many different failures.


class StartError(PyrunError):
    def __init__(self, message: str, remedy: str, failures: list[StartFailure]) -> None:
        super().__init__(message, remedy)
        self.failures = failures


def explain(failures: list[StartFailure], settings: UniverseSettings) -> StartError:
    groups = explain_each(failures, settings)
    paragraphs = [
        f"No daemon started on {fold(hosts)}: {why}" for hosts, why, _ in groups[:_GROUPS]
    ]
    if rest := sorted(host for hosts, _, _ in groups[_GROUPS:] for host in hosts):
        paragraphs.append(f"Nor on {fold(rest)}.")
    remedies = dict.fromkeys(remedy for _, _, remedy in groups[:_GROUPS] if remedy)
    return StartError("\n".join(paragraphs), "\n".join(remedies), failures)


def explain_each(
    failures: list[StartFailure], settings: UniverseSettings
) -> list[tuple[list[str], str, str]]:
    """The hosts, the cause and the remedy, for each way in which daemons failed to start."""
    alike: dict[object, list[StartFailure]] = {}
    for failure in sorted(failures, key=lambda each: (each.step == "parent", each.hosts)):
        last_line = failure.words.rpartition("\n")[2].replace(failure.hosts[0], "")
        alike.setdefault((failure.step, failure.timed_out, last_line), []).append(failure)
    explained = []
    for group in alike.values():
        hosts = sorted({host for failure in group for host in failure.hosts})
        cause, remedy = _step(group[0], settings)
        words = "".join(f"\n    {line}" for line in group[0].words.splitlines()[-_LINES:])
        explained.append((hosts, f"{cause}{':' + words if words else '.'}", remedy))
    return explained


def _step(failure: StartFailure, settings: UniverseSettings) -> tuple[str, str]:
    python = " ".join(settings.remote_python or [sys.executable])
    late = f" within {settings.start_timeout:g} s" if failure.timed_out else ""
    longer = " A slow start needs a longer --start-timeout." if failure.timed_out else ""
    match failure.step:
        case "launcher" if HAS_REMOTE_COMMAND in failure.words:
            return (
                "ssh's configuration sets a RemoteCommand, which leaves no room for the daemon",
                "Put `-o RemoteCommand=none` after ssh in --ssh-command.",
            )
        case "launcher" if failure.words.startswith(_CUT_OFF):
            return (
                "the connection was closed before a login, there or at a jump host",
                f"Check that `ssh {failure.hosts[0]} true` works. If a gateway is only busy "
                "(MaxStartups), reach it by ProxyJump, or give a longer --start-timeout.",
            )
        case "launcher":
            check = f"`ssh {failure.hosts[0]} true` works without asking anything"
            if failure.launcher != "ssh":
                check = f"{failure.launcher} can run a command there"
            what = f"did not get through{late}" if late else "failed"
            return f"{failure.launcher} {what}", f"Check that {check}.{longer}"
        case "interpreter":
            return (
                f"{failure.launcher} got there, but the interpreter {python} did not run",
                "Give --remote-python a Python, 3.11 or later, that those hosts have.",
            )
        case "stdin":
            return (
                f"{failure.launcher} got there, but did not pass on stdin, which carries the key",
                "Give `kubectl exec` or `docker exec` its -i; do not give ssh -n or -f.",
            )
        case "import":
            return (
                f"{python} could not import pyrun{late}",
                f"Install pyrun-orte there, or name another Python with --remote-python.{longer}",
            )
        case "connect":
            return (
                f"it could not connect back to {failure.address}{late}",
                "Behind a firewall, or with several networks, see --interface and --port-range.",
            )
        case "listen":
            return "it could not listen for the daemons below it", ""
        case "lost":
            return "it was lost while the others were starting", ""
        case "parent":
            return "not tried, as the daemon that was to start it failed", ""
