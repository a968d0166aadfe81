"""The parts of fetching that a job cannot easily be made to reach."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pyrun.client.destination import Destination
from pyrun.client.fetching import is_chosen
from pyrun.client.pace import LEAST_WINDOW, MOST_WINDOW, Pace
from pyrun.protocol.ship import Entry


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{top}/x", "a//x", ".", "..", "", "a\0"])
def test_no_name_from_a_host_leads_out_of_the_directory(tmp_path, name):
    (tmp_path / "home").mkdir()
    name = name.format(top=tmp_path)
    with closing(Destination(str(tmp_path / "home"))) as home:
        for add in home.write, home.add_link, lambda name, _: home.add_folder(name):
            with pytest.raises(OSError, match="leads out"):
                add(name, b"data")
    assert list(tmp_path.rglob("*")) == [tmp_path / "home"]


def test_a_link_from_one_host_is_not_followed_for_the_files_of_another(tmp_path):
    (tmp_path / "home").mkdir()
    with closing(Destination(str(tmp_path / "home"))) as home:
        home.add_link("up", b"..")
        home.add_folder("up/made")
    assert os.listdir(tmp_path) == ["home"] and (tmp_path / "home/up/made").is_dir()


def bring(home, text):
    with closing(Destination(str(home))) as destination:
        destination.write("out/result", text.encode())
        destination.finish("out/result", Entry("", 0o644, len(text), 0))


def test_jobs_that_bring_one_name_at_once_lose_nothing(tmp_path):
    texts = list(map(str, range(100)))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(bring, [tmp_path] * len(texts), texts))
    assert sorted(path.read_text() for path in tmp_path.glob("*/*")) == sorted(texts)


def test_a_file_system_needs_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    for text in "old", "new":
        bring(tmp_path, text)
    found = {path.name: path.read_text() for path in tmp_path.glob("*/*")}
    assert found == {"result": "new", "result.~1~": "old"}


@pytest.mark.parametrize(
    ("glob", "chosen"),
    [
        ("*.h5", "a.h5 out/b.h5 out/deep/c.h5"),
        ("out", "out/b.h5 out/deep/c.h5 out/log"),
        ("out/*.h5", "out/b.h5"),
        ("out/**/*.h5", "out/b.h5 out/deep/c.h5"),
        ("*/deep", "out/deep/c.h5"),
    ],
)
def test_what_a_glob_chooses(glob, chosen):
    names = "a.h5", "out/b.h5", "out/deep/c.h5", "out/log"
    assert [name for name in names if is_chosen(name, [glob])] == chosen.split()


@pytest.mark.parametrize("rate", [1e6, 1e7, 1e8, 1e9])
@pytest.mark.parametrize("round_trip", [0.0002, 0.005])
def test_the_window_fills_a_link_and_keeps_its_queue_short(rate, round_trip):
    pace, now, free_at, answers, moved, longest = Pace(), 0.0, 0.0, [], 0, 0.0
    while now < 5:
        while pace.has_room:
            size = pace.piece_size()
            free_at = max(free_at, now) + size / rate
            longest = max(longest, free_at - now)
            pace.sent(size, now)
            answers.append((free_at + round_trip, size))
        now, size = answers.pop(0)
        moved += size
        pace.answered(now)
        assert LEAST_WINDOW <= pace.window <= MOST_WINDOW
    assert moved / now > 0.95 * rate and longest < 0.35
