"""What the members of a new group tell each other, such as the context id that UCX needs.

Up to PMIx 5, libpmix packs all of that into one byte object. From PMIx 6 it hands us an info for
each local member, and wants those of all nodes back.
"""

from pyrun.orted.wireup.pmix import abi
from pyrun.orted.wireup.pmix.libpmix import Libpmix
from pyrun.protocol.pmix import Gathered, Proc
from pyrun.protocol.text import decode

_LAST_CONTEXT = 0xFFFFFFFF  # Counting down keeps clear of the numbers that libraries make up.
_ENDPOINTS, _INFO, _MEMBERS_ENDPOINTS = "pmix.grp.endpt", "pmix.grp.info", "pmix.pdata"


def local_share(library: Libpmix, infos: int, count: int) -> bytes:
    """From the upcall's arguments. The shares of all nodes can be joined end to end."""
    if library.major_version < 6:
        endpoints = abi.read_values(infos, count).get(_ENDPOINTS)
        return endpoints if isinstance(endpoints, bytes) else b""
    listed = abi.read_array(abi.InfoStruct, infos, count)
    return library.pack(
        [each for each in listed if decode(each.key) in (_INFO, _MEMBERS_ENDPOINTS)]
    )


def results(
    library: Libpmix, arena: abi.Arena, members: list[Proc], gathered: Gathered
) -> list[abi.Attribute]:
    """The upcall's answer, which lasts as long as the arena. Not for libpmix's thread."""
    context: abi.Attribute = "pmix.grp.ctxid", abi.SIZE, _LAST_CONTEXT - gathered.number
    answer = [context, ("pmix.grp.mbrs", abi.DATA_ARRAY, (abi.PROC, members))]
    if not gathered.data:
        return answer
    if library.major_version < 6:
        return [*answer, (_ENDPOINTS, abi.BYTE_OBJECT, abi.Gift(gathered.data))]
    endpoints: list[abi.Attribute] = []
    for info in library.unpack(gathered.data, arena):
        if decode(info.key) == _INFO:
            answer.append((_INFO, abi.DATA_ARRAY, info.value))
        else:
            endpoints.append((_ENDPOINTS, abi.DATA_ARRAY, info.value))
    if endpoints:  # In the answer they would be ignored.
        library.register_resources(endpoints)
    return answer
