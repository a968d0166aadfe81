"""Backtraces as libraries print them, core patterns, and what counts as an error message."""

import os
import struct
import time

import pytest

from pyrun.orted.diagnose.crash import cores
from pyrun.orted.diagnose.crash.analysis import Analysis, Remains
from pyrun.orted.diagnose.crash.printed import Call, read_printed
from pyrun.orted.diagnose.crash.symbols import as_frames
from pyrun.orted.diagnose.reasons import error_in
from support.programs import script

UCX = b"""\
[a:7:0:7] Caught signal 11 (Segmentation fault: address not mapped to object at address (nil))
==== backtrace (tid:      7) ====
 0  /lib/x86_64-linux-gnu/libucs.so.0(ucs_handle_error+0x2dc) [0x7f32bd8dee9c]
 1  /lib/x86_64-linux-gnu/libucs.so.0(+0x2908c) [0x7f32bd8df08c]
 2  /lib/x86_64-linux-gnu/libc.so.6(+0x3c050) [0x7f32bda5b050]
 3  ./solver(+0x11c6) [0x556e132f21c6]
 4  ./solver(step+0x1c) [0x556e132f221c]
 5  ./solver() [0x40128c]
 6 0x0000000000001300 main()  /src/solver.c:16
=================================
"""


def test_the_faulting_frame_comes_first_and_the_others_point_into_their_calls():
    printed = read_printed(UCX)
    assert printed.native[:3] == [
        Call("./solver", 0x11C6),
        Call("./solver", 0x1B, "step", "step"),
        Call("./solver", 0x40128B),
    ]
    assert printed.native[3][3:] == ("main", "/src/solver.c", 16)
    assert printed.words == UCX.splitlines(keepends=True)[0]


def test_a_backtrace_may_be_cut_anywhere():
    for cut in range(len(UCX)):
        assert read_printed(UCX[cut:]).native in ([], read_printed(UCX).native)
        assert len(read_printed(UCX[:cut]).native) <= 4


def write_core(path, pid):
    """As much of one as says whose it is."""
    notes = b"".join(
        struct.pack("<III8s", 5, len(data), kind, b"CORE") + data
        for kind, data in [(3, struct.pack("<24xi4xi", pid, pid)), (6, struct.pack("<QQ", 9, 1))]
    )
    header = struct.pack("<16sH14xQ16xH6x", b"\x7fELF\2\1", 4, 64, 1)
    path.write_bytes(header + struct.pack("<I4xQQ8xQ16x", 4, 120, 0, len(notes)) + notes)


def found(pattern, folder, allowed=True):
    core = cores.find_core(pattern, 77, str(folder), time.time() - 5, allowed)
    if core.file:
        core.file.close()
    return core


def test_a_core_is_found_by_its_pattern_and_known_by_its_content(tmp_path):
    write_core(tmp_path / "[%].solver.1", 76)
    write_core(tmp_path / "[%].solver.2", 77)
    (tmp_path / "[%].cut.3").write_bytes(b"\x7fELF\2\1")
    os.mkfifo(tmp_path / "[%].pipe.4")
    assert found("[%%].%e.%t", tmp_path).path == f"{tmp_path}/[%].solver.2"
    assert found(f"{tmp_path}/[%%].%e.%t", "/").path == f"{tmp_path}/[%].solver.2"
    write_core(tmp_path / "core", 76)
    assert "is another process's" in found("core", tmp_path).note


def test_a_core_that_went_down_a_pipe_is_named(tmp_path, monkeypatch):
    systemd, apport = "|/lib/systemd/systemd-coredump %P %u", "|/usr/share/apport/apport -p%p"
    monkeypatch.setattr(cores, "_APPORTS_FOLDER", str(tmp_path))
    assert "coredumpctl debug 77" in found(systemd, "/").note
    assert "/var/crash" in found(apport, "/").note
    assert "/opt/collect" in found("|/opt/collect %p", "/").note
    assert found(systemd, "/", allowed=False) == found("", "/") == cores.Dumped()
    write_core(tmp_path / "core._solver.0.77", 77)
    assert found(apport, "/").path == f"{tmp_path}/core._solver.0.77"


async def test_systemds_core_is_fetched_for_gdb(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "core_pattern", lambda: "|/lib/systemd/systemd-coredump")
    script(tmp_path / "coredumpctl", 'echo "#0  $3_$4 () at a.c:5" >"${2#--output=}"')
    script(tmp_path / "gdb", 'for word; do :; done; /bin/cat "${word#--core=}"')
    analysis = Analysis(str(tmp_path), False, True, {})
    await analysis.examine(0, Remains(77, 11, 0, b"", None, "", str(tmp_path)))
    assert analysis.found[0].where == " at a.c:5 in dump_77"


@pytest.mark.parametrize(
    ("line", "is_error"),
    [
        ("ERROR on proc 0: Bond atoms missing (src/ntopo.cpp:60)", True),
        ("     Error in routine readpp (1):", True),
        ("Fatal error 12", True),
        ("input.dat: No such file or directory", True),
        ("L2 error: 0.0031", False),
        ("step 9, max error 4e-09", False),
        ("Iteration    Error    Time", False),
        ("12 passed, 0 failed", False),
        ("WARNING: could not read restart file", False),
        ("Abort(1) on node 1: application called MPI_Abort(MPI_COMM_WORLD, 1)", False),
    ],
)
def test_what_reads_like_an_error(line, is_error):
    assert error_in(f"step 1\n{line}\n".encode()) == line * is_error


def test_names_in_cpp_are_cut_to_what_fits_a_line():
    names = "std::vector<int, std::allocator<int> >::at(unsigned long) const", "G::operator()(int)"
    frames = as_frames([Call(function=name) for name in names], False)
    assert [each.function for each in frames] == ["G::operator()", "std::vector::at"]
