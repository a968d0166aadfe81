"""pyrun must install and run wherever its users are, whichever Python runs these tests."""

import ast
import tomllib

import pytest
from packaging.requirements import Requirement
from pip._vendor.packaging.requirements import Requirement as PipsRequirement

from support.programs import ROOT

FOLDERS = "api", "benchmarks", "examples", "launcher", "mappers", "orted", "protocol"
# conda-forge and uv build for glibc 2.17, so their Pythons lack these, whatever the host can do.
MISSING = {"memfd_create", "pidfd_open", "pidfd_send_signal", "P_PIDFD", "PidfdChildWatcher"}
MISSING |= {"copy_file_range", "getrandom", "POSIX_SPAWN_CLOSEFROM"}
SLOW = {"closerange"}  # There it tries each number in turn.


def unportable(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) if name in MISSING | SLOW:
                yield name
            case ast.keyword(arg="setsid"):
                yield "setsid="


def test_the_source_uses_only_calls_that_every_python_has():
    wrong = "from os import memfd_create; os.closerange(3, 9); os.posix_spawn(setsid=True)"
    assert set(unportable(wrong)) == {"memfd_create", "closerange", "setsid="}
    for folder in FOLDERS:
        found = {path: [*unportable(path.read_text())] for path in (ROOT / folder).rglob("*.py")}
        assert found
        assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("parse", [Requirement, PipsRequirement], ids=["packaging", "pip"])
@pytest.mark.parametrize(
    ("release", "others", "has_a_wheel"),
    [
        ("3.10.0-1160.el7.x86_64", {}, False),
        ("4.18.0-553.el8_10.x86_64", {}, False),
        ("5.15.0-206.153.7.el8uek.x86_64", {}, False),
        ("5.4.0-216-generic", {"platform_version": "#236-Ubuntu SMP"}, False),
        ("5.15.0-139-generic", {"platform_version": "#149~20.04.1-Ubuntu SMP"}, False),
        ("5.10.0-32-amd64", {}, False),
        ("5.14.21-150500.55.65-default", {}, False),
        ("5.10.223-212.873.amzn2.x86_64", {}, False),
        ("5.14.0-427.el9.ppc64le", {"platform_machine": "ppc64le"}, False),
        ("6.1.0-18-amd64", {"python_version": "3.11"}, False),
        ("5.14.0-427.el9.x86_64", {}, True),
        ("5.14.0-427.el9.aarch64", {"platform_machine": "aarch64"}, True),
        ("5.15.0-139-generic", {"platform_version": "#149-Ubuntu SMP"}, True),
        ("6.1.0-18-amd64", {}, True),
        ("6.1.102-111.182.amzn2023.x86_64", {}, True),
        ("5.15.153.1-microsoft-standard-WSL2", {}, True),
        ("6.12.9", {"python_version": "3.14"}, True),
        ("7.3.0-custom+", {}, True),
    ],
)
def test_pyhwloc_is_required_only_where_it_has_a_wheel(parse, release, others, has_a_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [pyhwloc] = [each for each in map(parse, project["dependencies"]) if each.name == "pyhwloc"]
    system = {"python_version": "3.12", "platform_machine": "x86_64", "platform_version": "#1 SMP"}
    assert pyhwloc.marker.evaluate(system | others | {"platform_release": release}) == has_a_wheel
    assert project["optional-dependencies"]["hwloc"] == ["pyhwloc"]
