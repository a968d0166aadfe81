"""When to stay on the CPU for a message that is about to come.

In a run of short calls, going to sleep and waking with cold caches costs a fifth of their rate.
But where the CPUs are busy, lingering only delays the other side, so each miss makes it rarer.
"""

SECONDS = 0.001  # Well above a round trip between two sides that both sleep.
_RAREST = 256


class Lingering:
    def __init__(self) -> None:
        self._pause = self._left = 1  # In chances that are let pass.

    def is_due(self) -> bool:
        self._left -= 1
        return self._left < 0

    def paid(self) -> None:
        self._pause = max(self._pause // 2, 1)

    def missed(self) -> None:
        self._left, self._pause = self._pause, min(4 * self._pause, _RAREST)
