"""`python -I -S gate.py DAEMON PATH ARGV...`: a rank of --gdb, until gdb has attached to it."""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import sys
import time

_PR_SET_NAME, _PR_SET_PTRACER = 15, 0x59616D61


def _read(name: str) -> bytes:
    with open(f"/proc/self/{name}", "rb") as file:
        return file.read()


def main() -> None:
    daemon, path, *argv = sys.argv[1:]
    for number in _signal.SIGINT, _signal.SIGPIPE, _signal.SIGXFSZ:  # Python has changed these.
        _signal.signal(number, _signal.SIG_DFL)
    # Yama lets only ancestors trace a process, and the descendants of one that it names.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (int(daemon), 0, 0, 0)))
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"pyrun-gate")  # The daemon waits for this.
    while b"\nTracerPid:\t0\n" in _read("status"):
        time.sleep(0.05)
    given = dict(entry.partition(b"=")[::2] for entry in _read("environ").split(b"\0") if entry)
    try:
        os.execve(path, argv, given)
    except OSError as error:
        print(f"pyrun: Cannot run {path} under gdb: {error.strerror}.", file=sys.stderr)
        sys.exit(126)


if __name__ == "__main__":
    main()
