"""A PMIx client's first message, in which it says who it is.

libpmix turns a client away unless the ids there are those of its server. A container with a user
namespace has others, and so has a program under `sg`. By then the kernel has told us whose the
connection really is, so the relay puts in the ids that libpmix expects.
"""

import re
import struct

_HEADER = struct.Struct("=8sI4s")  # In the middle, the size of the rest.
_IDS = struct.Struct("=II")
_CLIENT = re.compile(
    rb"(native\0\0\0\0\x08)(.{8})"  # The security module, and its credential: the ids.
    rb"(\0[^\0]+\0.{4}"  # A plain client; its job and its rank.
    rb"[^\0]+\0[^\0]+\0.[^\0]+\0)",  # Its version, and how it packs and stores data.
    re.DOTALL,
)


def with_ids(greeting: bytes, uid: int, gid: int) -> bytes:
    """Any other form of greeting is left for libpmix to judge."""
    client, ids = _CLIENT.match(greeting, _HEADER.size), _IDS.pack(uid, gid)
    if not client or client[2] == ids:
        return greeting
    start, size, end = _HEADER.unpack_from(greeting)
    if _HEADER.size + size != len(greeting):
        return greeting
    # Later releases repeat the ids in a last part, with the client's pid, which is optional.
    body = client[1] + ids + client[3]
    return _HEADER.pack(start, len(body), end) + body
