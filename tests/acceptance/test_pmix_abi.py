"""Our structures and codes, against the compiler's reading of PMIx's headers."""

import ctypes
import subprocess

from pyrun.orted.wireup.pmix import abi, upcalls
from pyrun.protocol.pmix import WILDCARD
from support.needs import need, need_program

STRUCTS = {
    "pmix_proc_t": abi.ProcStruct,
    "pmix_value_t": abi.ValueStruct,
    "pmix_info_t": abi.InfoStruct,
    "pmix_data_array_t": abi.DataArrayStruct,
    "pmix_pdata_t": abi.PdataStruct,
    "pmix_app_t": abi.AppStruct,
    "pmix_data_buffer_t": abi.DataBufferStruct,
    "pmix_query_t": abi.QueryStruct,
}


def test_layouts_codes_and_upcall_slots_are_the_headers():
    flags = subprocess.run([need_program("pkg-config"), "--cflags", "pmix"], capture_output=True)
    need(flags.returncode == 0, "libpmix-dev is not installed")
    facts = {f"PMIX_{name}": value for name, value in vars(abi).items() if _is_code(name, value)}
    facts["PMIX_RANK_WILDCARD"] = WILDCARD
    for name, struct in STRUCTS.items():
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            facts[f"offsetof({name}, {field})"] = getattr(struct, field).offset
    for slot, (name, _) in upcalls._UPCALLS.items():
        facts[f"offsetof(pmix_server_module_t, {name.replace('fence', 'fence_nb')})"] = 8 * slot
    source = "#include <stddef.h>\n#include <pmix_server.h>\n" + "".join(
        f'_Static_assert(({fact}) == {value}, "{fact}");\n' for fact, value in facts.items()
    )
    gcc = [need_program("gcc"), "-fsyntax-only", *flags.stdout.split(), "-x", "c", "-"]
    result = subprocess.run(gcc, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def _is_code(name, value):
    return name.isupper() and not name.startswith("_") and isinstance(value, int)


def test_what_is_written_is_read_back():
    arena = abi.Arena()
    written = [("a", abi.STRING, "é\udcff"), ("b", abi.BYTE_OBJECT, b"\0x"), ("c", abi.SIZE, 2**40)]
    assert abi.read_values(arena.infos(written), 3) == {key: value for key, _, value in written}
