"""Jobs that share a universe never hold one GPU, whatever their callers list."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.needs import need_hwloc
from support.programs import shell
from support.universes import resident

FOUR_GPUS = Path(__file__).parents[1] / "mappers/gpus.xml"
CUDA, ROCR, HIP = (f"{vendor}_VISIBLE_DEVICES" for vendor in ("CUDA", "ROCR", "HIP"))
ONE = "-n", 1, "--gpus-per-rank", 1
SHOW = shell(f'echo "[${CUDA}]"')


def holding(variable=CUDA):
    return shell(f'echo "has ${variable}."; until [ -e go ]; do sleep 0.05; done')


@contextmanager
def universe_with(pyrun, *variables):
    """The daemon has these variables, and its callers do not."""
    with resident(pyrun.under("env", variables), "-H", "localhost:8") as universe:
        yield pyrun.using("--universe", universe.address)


def described(path, vendor):
    """A variable by which hwloc finds four GPUs. Their UUIDs go by their place in the file."""
    need_hwloc()
    uuids = iter(["cc22", "dd33", "aa00", "bb11"])

    def with_uuid(device):
        key = {"10de": "NVIDIAUUID", "1002": "AMDUUID"}[vendor]
        uuid = f'<info name="{key}" value="{"GPU-" * (vendor == "10de")}{next(uuids)}"/>'
        child = f'<object type="OSDev" name="gpu" osdev_type="1">{uuid}</object>'
        return f"{device[1].replace('10de', vendor)}>{child}</object>"

    path.write_text(re.sub(r"(<[^<]*10de[^<]*)/>", with_uuid, FOUR_GPUS.read_text()))
    return f"HWLOC_XMLFILE={path}"


def check_they_take_turns(pyrun, first, second, device, flags=ONE, variable=CUDA):
    holder = pyrun.start(flags, holding(variable), env=first)
    holder.until_output(rf"has {device}\.")
    waiter = pyrun.start(flags, holding(variable), env=second)
    waiter.until_output("is waiting", stream="stderr")
    (pyrun.cwd / "go").touch()
    holder.finished().expect(0)
    assert waiter.finished().expect(0).lines == [f"has {device}."]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["list", "hardware", "--topology"])
def test_a_reordered_list_gets_another_device(pyrun, tmp_path, source):
    daemons = {"list": f"{CUDA}=0,1"}.get(source) or described(tmp_path / "node.xml", "10de")
    flags = [*ONE, *["--topology", FOUR_GPUS] * (source == "--topology")]
    with universe_with(pyrun, daemons) as shared:
        jobs = []
        for env, device in ({CUDA: "1,0"}, 1), ({CUDA: "1,0"}, 0):
            jobs.append(shared.start(flags, holding(), env=env))
            jobs[-1].until_output(rf"has {device}\.")
        jobs.append(shared.start(flags, holding(), env={CUDA: "0,1"}))
        jobs[-1].until_output("is waiting", stream="stderr")
        (tmp_path / "go").touch()
        for job in jobs:
            job.finished().expect(0)


def test_a_uuid_and_a_number_are_one_device(pyrun, tmp_path):
    with universe_with(pyrun, described(tmp_path / "node.xml", "10de")) as shared:
        check_they_take_turns(shared, {CUDA: "GPU-cc"}, {CUDA: "2"}, 2)


def test_a_number_chooses_from_a_daemons_uuids(pyrun, tmp_path):
    hardware = described(tmp_path / "node.xml", "10de")
    with universe_with(pyrun, hardware, f"{CUDA}=GPU-dd33,GPU-bb11") as shared:
        check_they_take_turns(shared, {CUDA: "1"}, {CUDA: "GPU-bb"}, "GPU-bb11")


@pytest.mark.slow
@pytest.mark.parametrize("second", [{HIP: "3"}, {ROCR: "2,3", CUDA: "1"}, {ROCR: "GPU-dd33"}])
def test_hips_list_counts_within_rocrs(pyrun, tmp_path, second):
    with universe_with(pyrun, described(tmp_path / "node.xml", "1002")) as shared:
        check_they_take_turns(shared, {ROCR: "1,3", HIP: "1"}, second, 3, variable=ROCR)


def test_a_rank_for_each_gpu_holds_them(pyrun):
    with universe_with(pyrun, f"{CUDA}=4,5") as shared:
        check_they_take_turns(shared, {CUDA: "5"}, {CUDA: "5"}, 5, flags=["-N", "gpu"])


def test_a_callers_list_holds_though_the_daemon_has_its_own(pyrun):
    with universe_with(pyrun, f"{CUDA}=4,5") as shared:
        assert shared.ok(ONE, SHOW, env={CUDA: "5"}).lines == ["[5]"]
        assert shared.ok(ONE, "-x", f"{CUDA}=5", SHOW).lines == ["[5]"]
        assert shared.ok("-n", 1, "--gpus-per-rank", 2, SHOW, env={CUDA: "5,4"}).lines == ["[5,4]"]
        assert shared.ok("-n", 1, SHOW, env={CUDA: ""}).lines == ["[]"]
        assert shared.ok("-n", 1, SHOW).lines == ["[4,5]"]
        for listed in "", "0", "GPU-unknown":
            refused = shared(ONE, SHOW, env={CUDA: listed})
            refused.expect(125, "GPUs 4,5 of localhost, your own list has 0")


def test_programs_with_different_lists_are_refused(pyrun):
    apps = "-n", 1, "-env", CUDA, 0, "true", ":", "-n", 1, "-env", CUDA, 1, "true"
    pyrun("--gpus-per-rank", 1, apps).expect(125, "different lists", "the same list")
