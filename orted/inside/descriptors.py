"""Letting go of the files that a process has inherited."""

import os


def close_all_but(*kept: int) -> None:
    """Close each descriptor except these and the standard three.

    It goes by those that are open. A Python built for an old C library closes a range one number
    at a time, which takes minutes where the limit on open files is 2**30, as in containers.
    """
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *kept}:
        try:
            os.close(number)
        except OSError:  # That of the listing itself.
            pass
