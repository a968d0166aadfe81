"""Gathers all that is wrong with a command line, so that one message can name it."""

from pyrun.protocol.errors import UsageError


class Refusals:
    """`with refusals:` notes a UsageError that its block raises, and goes on after the block."""

    def __init__(self) -> None:
        self.errors: list[UsageError] = []

    def add(self, error: UsageError) -> None:
        if all(error.args != known.args for known in self.errors):
            self.errors.append(error)

    def explain(self, index: int, text: str) -> None:
        """Put the likeliest cause of one of them ahead of its remedy."""
        self.errors[index].remedy = f"{text}\nOtherwise: {self.errors[index].remedy}"

    def as_one(self) -> UsageError:
        if len(self.errors) == 1:
            return self.errors[0]
        each = (f"{n}. {e.message} {e.remedy}".strip() for n, e in enumerate(self.errors, 1))
        return UsageError(
            f"{len(self.errors)} things in this command need a change.", "\n".join(each)
        )

    def check(self) -> None:
        if self.errors:
            raise self.as_one()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, UsageError):
            self.add(error)
        return isinstance(error, UsageError)
