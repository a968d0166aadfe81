"""Marks that run one test in each of the ways that must behave alike.

plain      pyrun ARGS
universe   pyrun --universe NAME ARGS, on a resident universe that the worker's tests share
nodes      pyrun --launcher local -H a,b ARGS
preload    pyrun --preload colorsys ARGS, for tests whose ranks are all Python
"""

import pytest


def ways(*names):
    return pytest.mark.parametrize("pyrun", names, indirect=True)


every_way = ways("plain", "universe", "nodes")
every_way_of_python = ways("plain", "universe", "nodes", "preload")
