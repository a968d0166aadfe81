"""Lines from public job scripts, cut down, and what their own launchers make of them.

lines.jsonl has each one's `args`, `files` and `env`, and what is `right`, which is model-labelled.
"""

import json
from pathlib import Path

import pytest

from pyrun.protocol.hostlist import fold_numbers
from support.needs import need_hwloc

LINES = list(map(json.loads, Path(__file__).with_name("lines.jsonl").read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES, ids=[f"line{n}" for n in range(1, len(LINES) + 1)])
def test_a_line_means_what_it_meant(line, pyrun, request):
    def filled(text):
        for name in "mpich", "openmpi":
            if text == f"{{{name}_python}}":
                return request.getfixturevalue(name).python
        return text.replace("{dir}", str(pyrun.cwd))

    for name, text in line.get("files", {}).items():
        path = pyrun.cwd / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(filled(text))
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    env = {name: filled(text) for name, text in line.get("env", {}).items()}
    if "--topology" in line["args"]:
        need_hwloc()
    if "/dev/fd/63" in line["args"]:
        pyrun = pyrun.under("bash", "-c", 'exec "$@" 63< <(cat in)', "bash")
    result = pyrun(list(map(filled, line["args"])), env=env)

    result.expect(125 if "refusal" in line else 0, *line.get("refusal", ()))
    if "refusal" in line:
        assert "Did you mean" not in result.stderr
    elif "--dry-run" in line["args"]:
        ranks = json.loads(result.stdout)["ranks"]
        assert len(ranks) == line["ranks"]
        assert "hosts" not in line or " ".join(each["host"] for each in ranks) == line["hosts"]
        assert "cpus" not in line or [fold_numbers(each["cpus"]) for each in ranks] == line["cpus"]
    elif "shows" in line:
        assert line["shows"] in result.stdout
    else:
        assert result.stdout == line["stdout"]
