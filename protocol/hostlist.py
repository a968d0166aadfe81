"""Host lists and number lists in their short form: `node[01-16,20]` and `0-3,7`.

The grammar is Slurm's, with text allowed after a bracket too. Order and duplicates are meaning
here, so nothing is sorted or dropped: `expand(fold(names)) == names`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby, product

from pyrun.protocol.errors import LimitError, UsageError

MAX_HOSTS = 1 << 20
MAX_NAME = 255  # As in the DNS.
MAX_NUMBERS = 1 << 24

_DIGITS = "0123456789"
_MAX_DIGITS = 18
_MAX_INNER = 4
_SAMPLE = 32
_WORTH_FOLDING = 8

_Range = tuple[int, int, int]  # First, last, and the width that both are padded to.


def expand(text: str) -> list[str]:
    """The names that a host list stands for."""
    items = [_parse(item) for item in split_items(text)]
    if sum(map(_count, items)) > MAX_HOSTS:
        raise LimitError(
            f"The host list {excerpt(text)} names more than {MAX_HOSTS:,} hosts.",
            "Check its ranges.",
        )
    names: list[str] = []
    for texts, brackets in items:
        parts = [texts[:1]]
        for ranges, after in zip(brackets, texts[1:], strict=True):
            parts.append(
                [
                    str(number).zfill(width) + after
                    for first, last, width in ranges
                    for number in range(first, last + 1)
                ]
            )
        names += map("".join, product(*parts))
    return names


def split_items(text: str) -> list[str]:
    """The items of a host list, which commas and blanks outside brackets separate."""
    items: list[str] = []
    pieces: list[str] = []
    depth = 0
    for piece in text.replace(",", " ").split() if "[" not in text else _pieces(text):
        if piece or depth:
            pieces.append(piece)
            depth += piece.count("[") - piece.count("]")
        if pieces and depth <= 0:
            items.append(",".join(pieces))
            pieces, depth = [], 0
    return [*items, ",".join(pieces)] if pieces else items


def _pieces(text: str) -> list[str]:
    return [word for piece in text.split(",") for word in piece.split() or [""]]


def _parse(item: str) -> tuple[list[str], list[list[_Range]]]:
    """An item's literal texts, and the brackets between them."""
    first, *rest = item.split("[")
    texts, brackets = [first], []
    for part in rest:
        inside, closed, after = part.partition("]")
        if not closed:
            raise _bad_item(item, "a [ is not closed")
        try:
            brackets.append([_range(entry) for entry in inside.split(",")])
        except ValueError as error:
            raise _bad_item(item, str(error)) from None
        texts.append(after)
    if any("]" in text for text in texts):
        raise _bad_item(item, "a ] has no [")
    widest = (max(max(len(str(last)), width) for _, last, width in each) for each in brackets)
    if sum(map(len, texts)) + sum(widest) > MAX_NAME:
        raise _bad_item(item, f"a name has at most {MAX_NAME} characters")
    return texts, brackets


def _range(entry: str) -> _Range:
    low, dash, high = entry.partition("-")
    first, last = natural(low), natural(high if dash else low)
    if first is None or last is None:
        raise ValueError(f"{excerpt(entry)} is neither a number nor a range")
    if last < first:
        raise ValueError(f"the range {entry} runs backwards")
    return first, last, len(low)


def _count(item: tuple[list[str], list[list[_Range]]]) -> int:
    count = 1
    for ranges in item[1]:
        count *= sum(last - first + 1 for first, last, _ in ranges)
    return count


def _bad_item(item: str, cause: str) -> UsageError:
    return UsageError(
        f"In the host list {excerpt(item)}, {cause}.", "Write ranges like node[01-16,20]."
    )


def fold(names: Iterable[str]) -> str:
    """A short host list for these names.

    It is Slurm's own, unless folding another of the names' numbers (`n[01-16]-ib`), or several
    (`r[1-8]n[1-32]`), at least halves it. Slurm cannot read those forms: give it `fold_for_slurm`.
    """
    items = list(names)
    if len(items) == 1:
        return items[0]
    few = len(items) < _WORTH_FOLDING
    items = _fold_number(items, _trailing_number)
    plain = ",".join(items)
    if few:
        return plain
    position = 0
    while position < _MAX_INNER and len(items) > 1:
        cut = partial(_inner_number, position=position)
        sample = items[:_SAMPLE]  # Spares a long list that does not fold a pass for each number.
        if len(_fold_number(sample, cut)) < len(sample):
            items, position = _fold_number(items, cut), 0
        else:
            position += 1
    deep = ",".join(items)
    return deep if 2 * len(deep) <= len(plain) else plain


def fold_for_slurm(names: Iterable[str]) -> str:
    """A host list with brackets only at the ends of names, as `scontrol show hostlist` gives."""
    return ",".join(_fold_number(list(names), _trailing_number))


def _trailing_number(name: str) -> tuple[str, str, str]:
    prefix = name.rstrip(_DIGITS)
    return prefix, name[len(prefix) :], ""


def _inner_number(item: str, position: int) -> tuple[str, str, str]:
    """An item cut around one of the numbers ahead of its first bracket, counted from the last."""
    end = item.find("[") % (len(item) + 1)
    start = end
    for _ in range(position + 1):
        end = start
        while end and item[end - 1] not in _DIGITS:
            end -= 1
        start = len(item[:end].rstrip(_DIGITS))
    return item[:start], item[start:end], item[end:]


def _fold_number(items: list[str], cut: Callable[[str], tuple[str, str, str]]) -> list[str]:
    """Put neighbours that differ only in the number that `cut` finds into one bracket."""
    folded = []
    for (before, after, foldable), alike in groupby(map(cut, items), _surroundings):
        numbers = [number for _, number, _ in alike]
        if foldable and len(numbers) > 1:
            folded.append(f"{before}[{_ranges(numbers)}]{after}")
        else:
            folded += [before + number + after for number in numbers]
    return folded


def _surroundings(cut: tuple[str, str, str]) -> tuple[str, str, bool]:
    return cut[0], cut[2], 0 < len(cut[1]) <= _MAX_DIGITS


def _ranges(numbers: list[str]) -> str:
    entries = []
    first = last = numbers[0]
    for number in [*numbers[1:], ""]:
        if number != str(int(last) + 1).zfill(len(first)):
            entries.append(first if first == last else f"{first}-{last}")
            first = number
        last = number
    return ",".join(entries)


def fold_numbers(numbers: Iterable[int]) -> str:
    """`0-3,7` for 0, 1, 2, 3, 7, in the order given."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def expand_numbers(text: str, limit: int = MAX_NUMBERS) -> list[int]:
    """The numbers that `0-3,7` stands for, in the order written; at most `limit` of them."""
    if not text:
        return []
    try:
        ranges = [_range(entry.strip()) for entry in text.split(",")]
    except ValueError as error:
        raise UsageError(f"In {excerpt(text)}, {error}.", "Write numbers like 0-3,7.") from None
    if _count(([], [ranges])) > limit:
        raise LimitError(f"{excerpt(text)} is more than {limit:,} numbers.", "Check its ranges.")
    return [number for first, last, _ in ranges for number in range(first, last + 1)]


def natural(text: str) -> int | None:
    """The number that plain digits spell. `int` would also take `+1`, `1_0` and other scripts."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None


def excerpt(text: str) -> str:
    """A user's text for a message: quoted, short, and free of control characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
