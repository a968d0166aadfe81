"""Marks that run one test in each of the ways that must behave alike. All but the first are slow.

plain      pyrun ARGS
universe   pyrun --universe NAME ARGS, on a resident universe that the worker's tests share
standby    pyrun --standby 10m ARGS, after a first such run
nodes      pyrun --launcher local -H a,b ARGS
preload    pyrun --preload colorsys ARGS, for tests whose ranks are all Python
"""

import pytest


def ways(*names):
    params = [names[0], *(pytest.param(name, marks=pytest.mark.slow) for name in names[1:])]
    return pytest.mark.parametrize("pyrun", params, indirect=True)


every_way = ways("plain", "universe", "standby", "nodes")
every_way_of_python = ways("plain", "universe", "standby", "nodes", "preload")
