"""Waiting on a condition, with a deadline that says what was seen when it passes."""

import time

# Long, since it only ever passes in a failing test, and the machine may be very busy.
DEADLINE = 60.0


def until(condition, what="the condition", *, timeout=DEADLINE, seen=lambda: ""):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout:g} s for {what}.\n{seen()}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
