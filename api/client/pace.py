"""How much file data may be under way. There is no I/O here.

Control messages share the links with it, and no queue on the way lets them pass. So the window is
kept to what the slowest link moves in a moment: it grows while answers come promptly, and shrinks
when they begin to wait.
"""

import math
from collections import deque

LEAST_WINDOW, MOST_WINDOW = 1 << 15, 1 << 23
_QUEUEING = 0.1  # Seconds that an answer may take beyond the quickest one.
_PIECES = 8  # In a window.
_LEAST_PIECE = 1 << 14
FILE_COST = 1 << 10  # Bytes that each file counts for besides its data: making it takes time too.


class Pace:
    def __init__(self) -> None:
        self.window = 2 * LEAST_WINDOW
        self._under_way: deque[tuple[float, int]] = deque()  # When each left, and its size.
        self._size = 0
        self._quickest = math.inf

    @property
    def has_room(self) -> bool:
        return self._size < self.window

    def piece_size(self) -> int:
        return max(self.window // _PIECES, _LEAST_PIECE)

    def sent(self, size: int, now: float) -> None:
        self._under_way.append((now, size))
        self._size += size

    def answered(self, now: float) -> None:
        """The oldest piece has been."""
        left, size = self._under_way.popleft()
        self._size -= size
        self._quickest = min(self._quickest, now - left)
        change = size if now - left <= self._quickest + _QUEUEING else -size // 2
        self.window = min(max(self.window + change, LEAST_WINDOW), MOST_WINDOW)
