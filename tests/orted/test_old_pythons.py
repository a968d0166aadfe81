"""orted/inside/ runs in users' interpreters, which may be as old as 3.8."""

import ast

import pytest

from support.programs import ROOT

INSIDE = ROOT / "orted" / "inside"


@pytest.mark.parametrize("path", sorted(INSIDE.rglob("*.py")), ids=lambda path: path.stem)
def test_no_annotation_is_evaluated_that_an_old_python_would_refuse(path):
    source = path.read_text()
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 8))))
    if "from __future__ import annotations" not in source:
        hints = [
            getattr(node, field, None) for node in nodes for field in ("annotation", "returns")
        ]
        local = {
            statement.annotation
            for function in nodes
            if isinstance(function, ast.FunctionDef)
            for statement in ast.walk(function)
            if isinstance(statement, ast.AnnAssign)
        }
        new = [hint for hint in hints if isinstance(hint, ast.BinOp | ast.Subscript)]
        assert [ast.unparse(hint) for hint in new if hint not in local] == []
