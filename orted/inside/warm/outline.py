"""What a Python file will do when it runs, as far as preloading cares, read without running it.

A step is a kind, a subject and a name:

    IMPORT, MAY_IMPORT    a module, and a name that is taken from it; the second is conditional
    SET                   a variable that is set or removed; ANY if its name is computed
    CALL                  the last part of a called name
    SEARCH                the way in which modules are found is changed
    DEFINE, ACT           a top-level statement that only binds names, and any other
"""

from __future__ import annotations

import _ast  # Not `ast`: the program may have a module of that name.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Step = tuple[str, str, str]

IMPORT, MAY_IMPORT, SET, CALL = "import", "may import", "set", "call"
SEARCH, DEFINE, ACT = "search", "define", "act"
ANY = "*"
SEED = "=seed"  # No variable has this name. A call that seeds is said to set it.

_FUNCTIONS = _ast.FunctionDef, _ast.AsyncFunctionDef
_IMPORTS = _ast.Import, _ast.ImportFrom
_SEARCH_LISTS = "path", "meta_path", "path_hooks"


class Outline:
    """Relative imports start from `package`. A file that does not parse has no steps."""

    def __init__(self, text: bytes | str, package: str, is_main: bool) -> None:
        self.functions: dict[str, list[Any]] = {}  # Methods too; a class stands for its __init__.
        self._package, self._is_main = package, is_main
        self._environs = {"environ", "environb"}
        self._bodies: dict[str, list[Step]] = {}
        try:
            body = _parse(text).body
            self.steps = [step for statement in body for step in self._top_level(statement)]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self.steps = [(ACT, "", "")]

    def steps_of(self, function: str) -> list[Step]:
        if function not in self._bodies:
            statements = [each for node in self.functions[function] for each in node.body]
            try:
                self._bodies[function] = [step for each in statements for step in self._in(each)]
            except RecursionError:
                self._bodies[function] = [(SET, ANY, "")]
        return self._bodies[function]

    def _top_level(self, node: Any) -> Iterator[Step]:
        if isinstance(node, _IMPORTS):
            yield from self._imports(node, IMPORT)
        elif isinstance(node, _ast.Try) and isinstance(node.body[0], _IMPORTS):
            yield DEFINE, "", ""
            yield from self._imports(node.body[0], IMPORT)
            yield from self._in(node)
        elif isinstance(node, _ast.If) and self._never_holds(node.test):
            yield DEFINE, "", ""
            for statement in node.orelse:
                yield from self._top_level(statement)
        elif not (isinstance(node, _ast.Expr) and isinstance(node.value, _ast.Constant)):
            yield DEFINE if _only_binds(node) else ACT, "", ""
            yield from self._in(node)

    def _never_holds(self, test: Any) -> bool:
        if isinstance(test, _ast.Compare) and isinstance(test.ops[0], _ast.Eq):
            names = _last_name(test.left), _text(test.comparators[0])
            return names == ("__name__", "__main__") and not self._is_main
        return _last_name(test) == "TYPE_CHECKING"

    def _imports(self, node: Any, kind: str) -> Iterator[Step]:
        for alias in node.names:
            if isinstance(node, _ast.Import):
                yield kind, alias.name, ""
                continue
            parents = self._package.split(".") if self._package else []
            if node.level > len(parents):
                continue
            parts = parents[: len(parents) - node.level + 1] if node.level else []
            if alias.name in self._environs and alias.asname:
                self._environs.add(alias.asname)
            yield kind, ".".join(filter(None, [*parts, node.module])), alias.name

    def _in(self, node: Any) -> Iterator[Step]:
        if isinstance(node, _IMPORTS):
            yield from self._imports(node, MAY_IMPORT)
            return
        if isinstance(node, _FUNCTIONS):
            self.functions.setdefault(node.name, []).append(node)
            return
        for field in node._fields:
            value = getattr(node, field, None)
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, _ast.AST):
                    yield from self._in(child)
        if isinstance(node, _ast.Call):
            yield from self._call(node)
        elif isinstance(node, _ast.ClassDef):
            makers = [each for each in node.body if getattr(each, "name", "") == "__init__"]
            self.functions.setdefault(node.name, []).extend(makers)
        elif isinstance(node, _ast.Assign) and self._is_environ(node.value):
            self._environs.update(filter(None, map(_last_name, node.targets)))
        elif isinstance(node, _ast.AugAssign) and self._is_environ(node.target):
            yield from _keys(node.value)
        elif isinstance(getattr(node, "ctx", None), (_ast.Store, _ast.Del)):
            changed = node.value if isinstance(node, _ast.Subscript) else node
            if _is_search_list(changed):
                yield SEARCH, "", ""
            elif changed is not node and self._is_environ(changed):
                yield SET, _text(node.slice), ""

    def _call(self, node: Any) -> Iterator[Step]:
        name, owner = _last_name(node.func), getattr(node.func, "value", None)
        on_environ = self._is_environ(owner)
        if name in ("putenv", "unsetenv") or (on_environ and name in ("setdefault", "pop")):
            yield SET, _text(node.args[0]) if node.args else ANY, ""
        elif on_environ and name == "update":
            yield from (step for argument in node.args for step in _keys(argument))
            yield from ((SET, keyword.arg or ANY, "") for keyword in node.keywords)
        elif name == "load_dotenv" or (on_environ and name == "clear"):
            yield SET, ANY, ""
        elif name == "addsitedir" or _is_search_list(owner):
            yield SEARCH, "", ""
        elif name:
            if "seed" in name:
                yield SET, SEED, ""
            yield CALL, name, ""

    def _is_environ(self, node: Any) -> bool:
        return _last_name(node) in self._environs


def _parse(text: bytes | str) -> Any:
    """In silence: the interpreter warns of the same things when the file is run."""
    import _warnings
    import sys

    filters = getattr(sys.modules.get("warnings"), "filters", _warnings.filters)
    filters.insert(0, ("ignore", None, Warning, None, 0))
    try:
        return compile(text, "<outline>", "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
    finally:
        del filters[0]


def _only_binds(node: Any) -> bool:
    if isinstance(node, (_ast.Assign, _ast.AnnAssign)):
        targets = node.targets if isinstance(node, _ast.Assign) else [node.target]
        return all(isinstance(each, _ast.Name) for each in targets)
    return isinstance(node, (*_FUNCTIONS, _ast.ClassDef))


def _last_name(node: Any) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _is_search_list(node: Any) -> bool:
    return _last_name(node) in _SEARCH_LISTS and _last_name(getattr(node, "value", None)) == "sys"


def _text(node: Any) -> str:
    if type(node).__name__ == "Index":  # Python 3.8 wraps a subscript.
        node = node.value
    value = node.value if isinstance(node, _ast.Constant) else None
    return value if isinstance(value, str) else ANY


def _keys(node: Any) -> Iterator[Step]:
    for key in node.keys if isinstance(node, _ast.Dict) else [None]:
        yield SET, _text(key), ""
