"""A mapper in a package of its own.

    pip install ./examples/mapper_package
    pyrun --dry-run -H a:2,b:2,c:2 --map-by snake ./solver      # ranks on a b c c b a

If a rank's work grows with its number, as in a triangular matrix, this evens out the nodes.
"""

from pyrun.mappers.mapper import AppRequest, Mapper, Policy, RankOrder


class Snake(Mapper):
    """Deals ranks to the nodes forwards, then backwards."""

    def bid(self, policy: Policy, /) -> int | str:
        return 10 if policy.map_by in (None, "snake") else "it maps by snake"

    def place(self, app: AppRequest) -> RankOrder:
        fits = app.count <= sum(room.slots for room in app.rooms)
        left = [room.slots if fits else room.limit for room in app.rooms]
        turn = list(range(len(left)))
        order: list[int] = []
        while len(order) < app.count and (turn := [index for index in turn if left[index]]):
            for index in turn:
                left[index] -= 1
            order += turn
            turn.reverse()
        return RankOrder(order[: app.count])
