"""An app's Python program, and how the interpreter would have run it."""

from __future__ import annotations

import os
import sys

from .. import rank_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType

_machinery: ModuleType = sys.modules["_frozen_importlib_external"]


class RankProgram:
    """`kind` is "-c", "-m" or "" for a script. `command` is the whole command line."""

    def __init__(
        self,
        command: list[bytes],
        kind: str,
        target: bytes,
        args: list[bytes],
        directory: bytes,
        callers_path: list[bytes],
    ) -> None:
        self.command = list(map(os.fsdecode, command))
        self.kind = kind
        self.target = os.fsdecode(target)
        self.argv = [kind or self.target, *map(os.fsdecode, args)]
        self.directory = os.path.realpath(os.fsdecode(directory))
        self.script = "" if kind else os.path.join(self.directory, self.target)
        self._source: bytes | None = None
        self._callers_path = list(map(os.fsdecode, callers_path))
        self.first_path = self._first_path()  # What the interpreter puts before sys.path.
        self.import_path = [*self._callers_path, *self.first_path]

    def read(self) -> bool:
        """Read once what every rank would. False if only the interpreter knows what to do."""
        if self.kind == "-m":
            __import__("runpy")
        elif not self.kind:
            if not os.path.isfile(self.script):  # A folder, a pipe, or nothing.
                return False
            try:
                with open(self.script, "rb") as file:
                    self._source = file.read()
            except OSError:
                return False
            return not self.target.endswith(".pyc") and not self._source.startswith(b"PK\3\4")
        elif sys.hexversion >= 0x030D0000:
            __import__("linecache")
        return True

    def text(self) -> bytes:
        """That of a script or a command; nothing if it is neither, or cannot be read."""
        if self.kind:
            return os.fsencode(self.target) if self.kind == "-c" else b""
        return (self.read() and self._source) or b""

    def run(self, first: list[str]) -> None:
        """In a rank, after importing `first`. What ends it passes through to the interpreter."""
        main = vars(sys.modules["__main__"])
        for name in [name for name in main if not name.startswith("__")]:
            del main[name]
        main["__doc__"] = None
        rank_hook.install(forked=True)
        try:
            self._import(first)
            if self._source is not None:
                path = self.script if sys.hexversion >= 0x03090000 else self.target
                main.update(__file__=path, __loader__=_machinery.SourceFileLoader("__main__", path))
                exec(compile(self._source, path, "exec", dont_inherit=True), main)
                return
            del main["__file__"], main["__cached__"]
            main["__loader__"] = sys.__loader__
            if self.kind == "-m":
                sys.modules["runpy"]._run_module_as_main(self.target)
            else:
                exec(self._compile_command(), main)
        except SystemExit as request:
            rank_hook.exiting(request)
            raise

    def _import(self, modules: list[str]) -> None:
        sys.path[:0] = self._callers_path
        for module in modules:
            __import__(module)
        for entry in self._callers_path:
            sys.path.remove(entry)

    def _compile_command(self) -> CodeType:
        if sys.hexversion < 0x030D0000:
            return compile(self.target, "<string>", "exec", dont_inherit=True)
        # From 3.13 on tracebacks show the lines of a command, and from 3.14 on it may be indented.
        text = self.target
        if sys.hexversion >= 0x030E0000:
            text = __import__("textwrap").dedent(text)
        lines = [f"{line}\n" for line in text.splitlines()]
        sys.modules["linecache"].cache["<string>"] = len(text), None, lines, "<string>"
        return compile(text, "<string>", "exec", dont_inherit=True)

    def _first_path(self) -> list[str]:
        if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
            return []
        if self.kind:
            return [self.directory if self.kind == "-m" else ""]
        return [os.path.dirname(os.path.realpath(self.script))]
