"""What `pyrun --check` says of containers."""

import json
import os

import pytest

from support.images import apptainer, checks
from support.programs import script

# Stands in for Apptainer: it runs the command that follows the image, on this host.
RUNTIME = 'until [ "$1" = image.sif ]; do shift; done; shift; exec "$@"'


@pytest.fixture
def said(pyrun, tmp_path):
    """The verdict, text and remedy of all that is not in order, for a job of two ranks."""
    for name in "apptainer", "podman":
        script(tmp_path / name, RUNTIME)
    (tmp_path / "image.sif").write_text("an image")

    def said(*words):
        result = pyrun("--check", "--json", "--oversubscribe", "-np", 2, *words)
        findings = json.loads(result.stdout)["findings"]
        return [
            f"{each['verdict']}: {each['text']} {each['remedy']}"
            for each in findings
            if each["topic"] == "program" and each["verdict"] != "ok"
        ]

    return said


@pytest.mark.parametrize(
    "line",
    [
        "./apptainer -s exec --sharens -B /a -H/tmp/e --env A=1 --pid=false image.sif true -e",
        "./podman run --network host --ipc=host --env-host image true",
        "ls singularity",
    ],
)
def test_a_sound_line_passes(said, line):
    assert said(line.split()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("env A=1 ./absent/apptainer exec image.sif true", "failed: Cannot run ./absent/apptainer"),
        ("./apptainer exec --bind /a absent.sif true", "absent.sif: no such file"),
        ("./apptainer exec image.sif ./solver", "failed: image.sif has no ./solver."),
        ("./apptainer run docker://solver", "warning: Each rank would fetch docker://solver"),
        ("./apptainer exec --sharens -eB /a image.sif true", "warning: apptainer -e drops"),
        ("./apptainer exec --sharens --contain image.sif true", "from sharing memory"),
        ("./podman run --net=host image true", "Add --ipc=host, --env-host."),
    ],
)
def test_each_trap_is_named(said, line, words):
    [finding] = said(line.split())
    assert words in finding


def test_a_runtime_that_cannot_start_is_quoted(said, tmp_path):
    script(tmp_path / "apptainer", r"printf '\033[91mFATAL:  no namespaces\n\033[0m' >&2; exit 255")
    [finding] = said("./apptainer", "exec", "image.sif", "true")
    assert finding.startswith("failed: apptainer cannot start image.sif: FATAL: no namespaces")


@pytest.mark.slow
def test_apptainer_itself(said, mpich):
    assert said(apptainer("--sharens"), checks(mpich)) == []
    [apart] = said(apptainer(), checks(mpich))
    assert apart.startswith("warning") and "--sharens" in apart
    [missing] = said(apptainer(), "/opt/absent")
    assert "has no /opt/absent" in missing


def test_a_large_image_that_would_be_shipped_is_not_called_missing(said, tmp_path):
    os.truncate(tmp_path / "image.sif", 1 << 27)
    line = ["--ship", ".", tmp_path / "apptainer", "exec", "--sharens", "image.sif", "true"]
    assert all(finding.startswith("warning") for finding in said(line))
