import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import expand, expand_numbers, fold, fold_for_slurm, fold_numbers
from support.maps import cases


@pytest.mark.parametrize("case", cases("hostlist.jsonl"), ids=lambda case: case["id"])
def test_lists_are_read_and_written_as_by_slurm(case):
    assert expand(case["expr"]) == case["hosts"]
    if case["kind"] == "compress":
        assert fold(case["hosts"]) == fold_for_slurm(case["hosts"]) == case["expr"]


@pytest.mark.parametrize(
    "text", ["n[01-16]-ib", "r[1-8]n[01-32]-ib0", "job-worker-[0-99].job.team.svc", "10.0.[1-9].1"]
)
def test_inner_numbers_fold_where_it_pays(text):
    assert fold(expand(text)) == text


def test_slurm_gets_no_text_after_a_bracket():
    assert "]-ib" not in fold_for_slurm(expand("n[01-16]-ib"))


@pytest.mark.parametrize(
    "text", ["n[3-1]", "n[]", "n[a-c]", "n[1,,2]", "n[1-9:2]", "n[1", "n1]", "n[[1]]", "n[٣]"]
)
def test_a_malformed_list_is_refused(text):
    with pytest.raises(UsageError, match="host list"):
        expand(text)


@pytest.mark.parametrize(
    "text", ["n[1-99999999999]", "a[1-2000]b[1-2000]", "a[1-999999],b[1-99999]"]
)
def test_a_huge_list_is_refused_before_it_is_built(text):
    with pytest.raises(LimitError, match="1,048,576"):
        expand(text)


numbers = st.sampled_from(["", "0", "1", "2", "3", "9", "10", "01", "02", "099", "100", "1" * 30])
names = st.builds(
    "{}{}{}{}".format, st.sampled_from("nr"), numbers, st.sampled_from(["", "-ib", "n"]), numbers
)
grids = st.builds(
    "r[1-{}]n[{}-11]{}".format,
    st.integers(1, 4),
    st.sampled_from(["1", "08"]),
    st.sampled_from(["", "-ib0"]),
)


@given(st.lists(st.one_of(names.map(lambda name: [name]), grids.map(expand)), max_size=12))
def test_expanding_gives_back_what_was_folded(groups):
    hosts = [name for group in groups for name in group]
    assert expand(fold(hosts)) == hosts


@given(st.text("n019[],- \t", max_size=14) | st.text(max_size=10))
def test_any_text_gives_names_or_our_error(text):
    try:
        hosts = expand(text)
    except (UsageError, LimitError):
        return
    assert all(hosts) and not set("".join(hosts[:1000])) & set("[], \t")


@given(st.lists(st.integers(0, 20)))
def test_numbers_fold_in_the_order_given(values):
    assert expand_numbers(fold_numbers(values)) == values


def test_numbers_fold_into_ranges():
    assert fold_numbers([0, 1, 2, 3, 7]) == "0-3,7"
    with pytest.raises(LimitError):
        expand_numbers("0-99999999999")
