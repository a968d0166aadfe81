"""This machine's IP addresses, and what tells it from other machines."""

import os
import socket
import struct

from pyrun.protocol.membership import Machine

_LOOPBACK = ("localhost", "localhost.localdomain", "::1")
_RTM_GETADDR = 22
_NLMSG_DONE = 3
_NLMSG_ERROR = 2
_DUMP_REQUEST = 0x301
_IFA_ADDRESS = 1
_IFA_LOCAL = 2  # On a point-to-point link ours, while IFA_ADDRESS is the peer's.
_IFA_LABEL = 3  # The interface's name, or an alias such as eth0:1. IPv6 has none.
_SCOPE_LINK = 253  # Of no use without the peer's own name for the interface.


def is_address(name: str) -> bool:
    return ":" in name or not name.strip("0123456789.")


def is_loopback(name: str) -> bool:
    return name in _LOOPBACK or (name.startswith("127.") and is_address(name))


def is_own_address(name: str) -> bool:
    try:
        family, kind, _, _, address = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    # With ip_nonlocal_bind any address can be bound, so the interfaces have the last word.
    bound = str(address[0])
    if is_loopback(bound) or bound in ("0.0.0.0", "::"):
        return True
    try:
        return any(bound == own for _, own in own_addresses())
    except OSError:  # A sandbox without netlink.
        return True


def this_machine() -> Machine:
    name = os.uname().nodename
    try:
        addresses = [address for _, address in own_addresses() if not is_loopback(address)]
    except OSError:
        addresses = []
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
            boot = file.read().decode().strip()
        # Containers share their kernel's boot. Mounts say nothing: a login may get its own.
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "uts", "ipc", "pid")]
    except OSError:
        return Machine("", name, addresses)
    return Machine(" ".join([name, boot, *spaces]), name, addresses)


def own_addresses() -> list[tuple[str, str]]:
    """Each interface's name with each of its addresses, IPv4 first, as `ip address` has them."""
    found: list[tuple[str, str]] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        kernel.send(struct.pack("IHHII8x", 24, _RTM_GETADDR, _DUMP_REQUEST, 0, 0))
        while True:
            for kind, message in _records(kernel.recv(1 << 16), "IH10x"):
                if kind in (_NLMSG_DONE, _NLMSG_ERROR):
                    return sorted(found, key=lambda pair: ":" in pair[1])
                family, scope, index = struct.unpack_from("B2xBI", message)
                attributes = dict(_records(message[8:], "HH"))
                if family in (socket.AF_INET, socket.AF_INET6) and scope != _SCOPE_LINK:
                    packed = attributes.get(_IFA_LOCAL) or attributes[_IFA_ADDRESS]
                    label = os.fsdecode(attributes.get(_IFA_LABEL, b"").rstrip(b"\0"))
                    name = label or socket.if_indextoname(index)
                    found.append((name, socket.inet_ntop(family, packed)))


def _records(data: bytes, header: str) -> list[tuple[int, bytes]]:
    """Netlink's messages and attributes alike: a length, a type and a body, padded to 4 bytes."""
    records, start = [], 0
    while start < len(data):
        length, kind = struct.unpack_from(header, data, start)
        records.append((kind, data[start + struct.calcsize(header) : start + length]))
        start += (length + 3) & ~3
    return records
