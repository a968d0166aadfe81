"""However users spoil an input, they get a value or an error of ours, and no traceback."""

import random

import pytest

from pyrun.client.tables import read_table
from pyrun.protocol.errors import UsageError
from support.parsers import PARSERS, try_input

PIECES = [*"01 -+:,;=.[]{}\"'#\n\r\t\0/", "..", "9" * 30, "1e999", "\udcff", "\u00b2", "null", ""]


def spoiled(text, draw):
    for _ in range(draw.randint(1, 3)):
        at = draw.randint(0, len(text))
        text = text[:at] + draw.choice(PIECES) + text[at + draw.choice([0, 0, 1, 2, 5]) :]
    return text


@pytest.mark.parametrize("name", PARSERS)
def test_a_spoiled_input_gives_a_value_or_our_own_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, sound = PARSERS[name]
    for text in sound:
        run(text)
    draw = random.Random(name)
    for _ in range(150):
        text = spoiled(draw.choice(sound), draw)
        print(ascii(text))  # The last one is what failed.
        try_input(name, text)


def test_a_table_whose_first_row_is_only_white_space_is_refused(tmp_path):
    (tmp_path / "cases.csv").write_text("\v\n\na,b\n1,2\n")
    with pytest.raises(UsageError, match="names in the first row"):
        read_table(str(tmp_path / "cases.csv"))
