"""Where a job's ranks find rank 0: what its user asked for, and what rank 0's node makes of that.

An option, or a variable that the command line sets, is always obeyed. An exported MASTER_ADDR or
MASTER_PORT is obeyed if it can work: all of a shell's jobs inherit it, wherever they run.
"""

from pyrun.protocol.addresses import is_loopback
from pyrun.protocol.hostlist import excerpt, natural
from pyrun.protocol.job import JobSpec
from pyrun.protocol.jobmap import JobMap
from pyrun.protocol.services import Port, ReservePort, wants_ports


class Master:
    def __init__(self, spec: JobSpec, job_map: JobMap, spawned: bool) -> None:
        self._spec, self._hosts = spec, job_map.hosts
        self._address = "" if spawned or spec.master_addr else _exported(spec, "MASTER_ADDR")
        self._port = "" if spawned or spec.master_port else _exported(spec, "MASTER_PORT")

    def request(self, job: int) -> ReservePort | None:
        """What to ask rank 0's node before the launch, if anything."""
        spec, alone = self._spec, len(self._hosts) == 1
        wanted = spec.master_port or natural(spec.apps[0].env.get("MASTER_PORT", self._port)) or 0
        if not wants_ports(spec) or (alone and not (wanted or self._port or self._address)):
            return None
        address = self._address if alone or not is_loopback(self._address) else ""
        return ReservePort(job, wanted if 0 < wanted < 1 << 16 else 0, address)

    def settle(self, reserved: Port, address: str) -> tuple[str, int, list[str]]:
        """The address, the port, and what to tell the user. `address` is our own choice."""
        host, notices = self._hosts[0], []
        if reserved.has_address:
            address = self._address
        elif self._address and reserved.number:
            notices.append(
                f"MASTER_ADDR={excerpt(self._address)} would not lead all ranks to {host}, which "
                f"has rank 0, so they get {address}. To insist on it, give --master-addr."
            )
        if self._port and reserved.number not in (0, natural(self._port)):
            notices.append(
                f"MASTER_PORT={excerpt(self._port)} is not a free port on {host}, so the ranks "
                f"get {reserved.number}. To insist on it, give --master-port."
            )
        return self._spec.master_addr or address, self._spec.master_port or reserved.number, notices


def _exported(spec: JobSpec, name: str) -> str:
    app = spec.apps[0]
    passed_on = name not in app.env and (app.inherit is None or name in app.inherit)
    # torchrun's lines ask for a free port, and in a rank the variables are those of its own job.
    ours = spec.master_port == 0 or "TORCHELASTIC_RUN_ID" in spec.env
    return spec.env.get(name, "") if passed_on and not ours and "torch" not in spec.no_env else ""
