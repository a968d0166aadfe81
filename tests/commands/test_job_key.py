"""Omni-Path's job key, as Open MPI's ranks read it."""

import re

import pytest

from support.ranks import rank_program

KEY = "OMPI_MCA_orte_precondition_transports"
OWN = "0123456789abcdef-0123456789abcdef"
PRINT = ["printenv", KEY]


def test_all_nodes_have_one_key_and_the_next_job_another(pyrun, shared_universe):
    [key] = set(pyrun.ok("--launcher", "local", "-H", "a:2,b:1", PRINT).lines)
    assert re.fullmatch("[0-9a-f]{16}-[0-9a-f]{16}", key)
    inside = pyrun.using("--universe", shared_universe, "-np", 1)
    assert inside.ok(PRINT).stdout != inside.ok(PRINT).stdout


def test_children_and_grandchildren_keep_it(pyrun, tmp_path):
    code = f"""
        say(os.environ["{KEY}"])
        if len(sys.argv) < 3:
            me.spawn([sys.executable, "family.py", *sys.argv[1:], "child"], np=1)
    """
    (tmp_path / "family.py").write_text(rank_program(code)[-1])
    lines = pyrun.ok("-np", 1, "family.py").lines
    assert lines == lines[:1] * 3


@pytest.mark.parametrize(("flags", "env"), [([], {KEY: OWN}), (["-x", f"{KEY}={OWN}"], {})])
def test_the_users_own_key_stands(pyrun, flags, env):
    assert pyrun.ok(flags, "-np", 1, PRINT, env=env).lines == [OWN]


def test_an_outer_launchers_key_does_not(pyrun):
    assert pyrun.ok("-np", 1, PRINT, env={KEY: OWN, "PMIX_NAMESPACE": "outer"}).lines != [OWN]
