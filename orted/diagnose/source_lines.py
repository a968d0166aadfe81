"""The line of source that a report shows beside a frame. It is a user's file: use a thread."""

import os
from itertools import islice

_LONGEST = 200


def source_line(path: str, number: int) -> str:
    """Nothing if there is no such line, or no regular file: to open a pipe could hang."""
    if number < 1 or not os.path.isfile(path):
        return ""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return next(islice(file, number - 1, None), "").strip()[:_LONGEST]
    except OSError:
        return ""
