"""Whether an app's directory, program, script and shared libraries are here, and what they hold.

Files are read in threads: a file server that hangs must not take the daemon with it.
"""

import errno
import hashlib
import os
import re
from collections.abc import AsyncIterator

from pyrun.orted.diagnose.inquiry import run_tool
from pyrun.orted.inside.spawn import Unstartable, find_program
from pyrun.orted.system.hooking import unhooked
from pyrun.orted.system.programs import CHECK_THE_PATH, examine, explain_unstartable, find
from pyrun.orted.system.python_command import (
    PythonCommand,
    is_python_name,
    parse,
    preloadable,
    program_index,
)
from pyrun.orted.system.threads import in_thread
from pyrun.protocol.check import Finding
from pyrun.protocol.errors import UsageError
from pyrun.protocol.job import App

_HASHED = 1 << 24  # Bytes. A larger binary has its build's id near its start.
_LIBRARY = re.compile(r"^\t(\S+) => (?:not found|(.+) \(0x\w+\))$", re.MULTILINE)
_TOO_OLD = re.compile(r": (\S+): version .(\S+). not found")
_FIND_MODULE = (
    "import importlib.util as u, sys; sys.path[:] = [p or sys.argv[2] for p in sys.path]; "
    "s = u.find_spec(sys.argv[1]); "
    "print('\\n' + (s.origin or 'a folder') if s else '\\n')"
)


async def inspect_app(app: App, preload: list[str], env: dict[str, str]) -> AsyncIterator[Finding]:
    directory = await in_thread(_directory, app)
    yield directory
    if directory.verdict == "failed":
        if "/" in app.argv[0] and not os.path.isabs(app.argv[0]):
            return
        app = app.replace(cwd="/", argv=app.argv[:1])  # What does not depend on the directory.
    program, binary = await in_thread(_program, app, env)
    yield program
    if program.verdict == "failed":
        return
    if command := _python_command(app):
        if command.kind == "-m" and command.target:
            yield await _module(command.interpreter, command.target, app.cwd, app.cwd, env)
        elif not command.kind and command.target:
            yield await in_thread(_script, os.path.join(app.cwd, command.target))
    if preload and directory.verdict != "failed":
        for finding in await _preload(app, preload, env):
            yield finding
    for finding in await _libraries(binary, app.cwd, env):
        yield finding


async def _preload(app: App, modules: list[str], env: dict[str, str]) -> list[Finding]:
    """Whether the app can be preloaded, and the modules are where it would look for them."""
    program = await in_thread(examine, app, env.get("PATH"), "")
    try:
        command = preloadable(unhooked(app, program, dict(env)))
    except UsageError as error:
        return [Finding("program", "failed", error.message, error.remedy, "--preload")]
    first = app.cwd
    if not command.kind:
        first = os.path.dirname(
            await in_thread(os.path.realpath, os.path.join(app.cwd, command.target or ""))
        )
    return [await _module(command.interpreter, name, first, app.cwd, env) for name in modules]


def _python_command(app: App) -> PythonCommand | None:
    if index := program_index(app):
        return parse(["", *app.argv[index:]]).replace(interpreter=app.argv[:index])
    return parse(app.argv) if is_python_name(app.argv[0]) else None


def _directory(app: App) -> Finding:
    try:
        os.stat(app.cwd + "/.")  # As for chdir, it must be a directory that we may search.
    except OSError as error:
        _, cause, remedy = explain_unstartable(app, "directory", error.errno or 0)
        return Finding("directory", "failed", cause, remedy, app.cwd)
    try:
        names = b"/".join(sorted(os.listdir(os.fsencode(app.cwd))))
    except OSError:
        names = b""
    return Finding("directory", "ok", app.cwd, "", app.cwd, hashlib.sha256(names).hexdigest())


def _program(app: App, env: dict[str, str]) -> tuple[Finding, str]:
    """Also the file that the kernel would load: the program, or the interpreter of its #! line."""
    word = app.argv[0]
    search_path, what = env.get("PATH", os.defpath), "program"
    try:
        found = os.fsdecode(
            find_program(os.fsencode(word), os.fsencode(search_path), os.fsencode(app.cwd))
        )
        binary = path = os.path.normpath(os.path.join(app.cwd, found))
        os.stat(path)
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):
            raise Unstartable("program", errno.EACCES)
        if (line := _start_of(path, 256).partition(b"\n")[0]).startswith(b"#!"):
            first, *rest = os.fsdecode(line[2:]).replace("\t", " ").strip(" ").split(" ")
            binary = os.path.join(app.cwd, first) if first else "/bin/sh"
            what = "interpreter"
            os.stat(binary)
            if os.path.basename(first) == "env" and len(rest) == 1:
                if not (named := find(rest[0], app.cwd, search_path)):
                    cause = f"Cannot run {word}: its interpreter {rest[0]} is not on PATH."
                    return Finding("program", "failed", cause, "Check its #! line.", word), ""
                binary = named
    except (Unstartable, OSError) as error:
        number = error.args[1] if isinstance(error, Unstartable) else error.errno or 0
        _, cause, remedy = explain_unstartable(
            app, what if number == errno.ENOENT else "program", number
        )
        return Finding("program", "failed", cause, remedy, word), ""
    return Finding("program", "ok", path, "", word, _digest(path)), binary


def _script(path: str) -> Finding:
    path = os.path.normpath(path)
    if os.access(path, os.R_OK):  # Python also runs a folder.
        return Finding("program", "ok", path, "", path, _digest(path))
    trouble = "permission denied" if os.path.exists(path) else "no such file"
    return Finding("program", "failed", f"Cannot read {path}: {trouble}.", CHECK_THE_PATH, path)


async def _module(
    interpreter: list[str], name: str, first: str, cwd: str, env: dict[str, str]
) -> Finding:
    """`first` is the folder that the interpreter would put before its search path."""
    python = await in_thread(find, interpreter[0], cwd, env.get("PATH", os.defpath))
    python = python or interpreter[0]
    package = name.partition(".")[0]  # To find a module within it, the package would have to run.
    argv = [python, *interpreter[1:], "-c", _FIND_MODULE, package, first]
    try:
        _, out, _ = await run_tool(argv, env, cwd)
    except OSError as error:
        return Finding(
            "program", "failed", f"Cannot run {python}: {error.strerror}.", CHECK_THE_PATH
        )
    if origin := out.removesuffix("\n").rpartition("\n")[2]:
        digest = await in_thread(_digest, origin)
        return Finding("program", "ok", f"module {package} ({origin})", "", package, digest)
    remedy = "Install it there, or add its folder to PYTHONPATH."
    return Finding("program", "failed", f"{python} has no module {package}.", remedy, package)


async def _libraries(binary: str, cwd: str, env: dict[str, str]) -> list[Finding]:
    if await in_thread(_start_of, binary, 4) != b"\x7fELF":
        return []
    ldd = await in_thread(find, "ldd", "/", os.environ.get("PATH", os.defpath))
    try:
        _, out, err = await run_tool([ldd or "/usr/bin/ldd", binary], env, cwd)
    except OSError:
        return [Finding("libraries", "warning", "Not checked.", "Install ldd there.")]
    findings = []
    for name, path in _LIBRARY.findall(out):
        if path:
            digest = await in_thread(_digest, os.path.join(cwd, path))
            findings.append(Finding("libraries", "ok", name, "", name, digest))
        else:
            remedy = "Install it there, or add its folder to LD_LIBRARY_PATH."
            findings.append(Finding("libraries", "failed", f"{name} is not found.", remedy, name))
    for path, version in dict(_TOO_OLD.findall(out + err)).items():
        remedy = "Build the program on the oldest host, or update the library."
        findings.append(Finding("libraries", "failed", f"{path} lacks {version}.", remedy, path))
    return findings


def _start_of(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:  # A program need not be readable.
        return b""


def _digest(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    return f"{os.path.getsize(path)}:{hashlib.sha256(_start_of(path, _HASHED)).hexdigest()}"
