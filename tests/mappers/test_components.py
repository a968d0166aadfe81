import json
import shutil
import sys
from pathlib import Path

import pytest

from pyrun.mappers.components import Framework, Listing
from pyrun.mappers.mapper import MAPPERS
from pyrun.protocol.errors import MappingError, UsageError
from support.maps import dry_map, hosts

EXAMPLE = Path(__file__).parents[2] / "examples/mapper_package"

SOURCE = '''
from pyrun.mappers.allocations import AllocationSource
from pyrun.mappers.mapper import Counts, Mapper
from pyrun.protocol.placement import Host

class Low:
    """Takes any number."""
    def bid(self, request): return 1 if isinstance(request, int) else "it takes numbers"

class High:
    def bid(self, request): return 9 if request == 2 else "it takes 2"

class Words:
    """Takes words."""
    def bid(self, request): return 5 if isinstance(request, str) else "it takes words"

class Greedy(Mapper):
    def bid(self, policy): return 1
    def place(self, app): return Counts([app.count] + [0] * (len(app.rooms) - 1))

class Faulty(Greedy):
    def place(self, app): return 1 / 0

class Site(AllocationSource):
    def bid(self, environ): return 1
    def read(self, environ): return [Host("x", 2)]
'''
ENTRY_POINTS = """
[test.things]
words = sample_parts:Words
broken = no_such_module:Thing
[pyrun.mappers]
greedy = sample_parts:Greedy
faulty = sample_parts:Faulty
[pyrun.allocations]
site = sample_parts:Site
"""


@pytest.fixture
def things(tmp_path, monkeypatch):
    (tmp_path / "sample_parts.py").write_text(SOURCE)
    info = tmp_path / "sample-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sample\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    built_in = {"low": "sample_parts:Low", "high": "sample_parts:High"}
    return Framework("thing", "test.things", "--thing", built_in)


def test_the_best_bid_wins_unless_the_user_names_one(things):
    chosen = [things.select(1), things.select(2), things.select(2, "low"), things.select("x")]
    assert [type(each).__name__ for each in chosen] == ["Low", "High", "Low", "Words"]


def test_plug_ins_are_not_looked_for_if_a_built_in_serves(things, monkeypatch):
    monkeypatch.setitem(sys.modules, "importlib.metadata", None)
    assert type(things.select(1)).__name__ == "Low"


def test_if_none_can_serve_each_gives_its_reason(things):
    with pytest.raises(UsageError) as refusal:
        things.select(None)
    for reason in ("low: it takes numbers", "high: it takes 2", "words: it", "no_such_module"):
        assert reason in refusal.value.message


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("high", "cannot serve: it takes 2"),
        ("other", "--thing one of low, high"),
        ("broken", "sample"),
    ],
)
def test_a_named_component_that_cannot_serve_is_refused(things, name, cause):
    with pytest.raises(UsageError, match=cause):
        things.select(1, name)


def test_the_listing_says_where_each_comes_from(things):
    assert Listing("low", "pyrun", "Takes any number.") in things.listing()
    assert Listing("words", "sample", "Takes words.") in things.listing()
    assert all(each.summary for each in MAPPERS.listing() if each.package == "pyrun")


def test_another_packages_mapper_is_held_to_the_limits(things):
    assert hosts(dry_map("-H a:2,b:2 -n 2 --mapper greedy")) == "a a"
    with pytest.raises(MappingError, match=r"3 ranks .* 2 slots on a"):
        dry_map("-H a:2,b:2 -n 3 --mapper greedy")
    with pytest.raises(MappingError, match="Faulty failed: ZeroDivisionError"):
        dry_map("--mapper faulty")


def test_another_packages_allocation_source_is_used_by_name(things):
    assert hosts(dry_map("", {"PYRUN_ALLOCATION": "site"})) == "x x"


@pytest.mark.slow
def test_the_example_mapper_works_once_it_is_installed(pyrun):
    source = shutil.copytree(EXAMPLE, pyrun.cwd / "source")  # Building writes beside the source.
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    pyrun.run(pip, "--target", "site", source).expect(0)
    line = ["--dry-run", "--json", "-H", "a:2,b:2,c:2", "--map-by", "snake", "prog"]
    pyrun(line).expect(125, "No mapper can serve")
    ranks = json.loads(pyrun.ok(line, env={"PYTHONPATH": pyrun.cwd / "site"}).stdout)["ranks"]
    assert [rank["host"] for rank in ranks] == list("abccba")
