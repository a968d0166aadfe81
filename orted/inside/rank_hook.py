"""What a Python rank carries: it tells of an uncaught exception, and can show its stack and pdb.

An uncaught exception does not always end a process: mpi4py's exit handler waits for the peers, and
the interpreter waits for threads. So the rank tells its daemon at once (last_words.py).

`sys.excepthook` belongs to the user, who may replace it at any time, and an audit hook would slow
the program down. But just before the interpreter reports an uncaught exception it stores its class
in `sys.last_type`, which drops whatever was there: our tripwire.

This runs at the start of every Python rank, in any Python from 3.8 on, and may have to be compiled
each time. It stays small, and imports only what is built in.
"""

import _thread
import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STACK_SIGNAL = 61  # SIGRTMAX-3: libraries take real-time signals from the low end.
MANY_RANKS = 8  # From so many on a node, the first one times its imports.


def install(forked: bool = False) -> None:
    """Call in the rank's own process and main thread, once it has its variables and its stderr."""
    global _owner, _post_mortem
    install_pdb()
    _owner = os.getpid(), _thread.get_ident()
    if not faulthandler.is_enabled():  # A fatal signal shows the stack, and then takes its course.
        faulthandler.enable(2)
    faulthandler.register(STACK_SIGNAL, 2, all_threads=True)
    sys.last_type = _Tripwire()  # type: ignore[assignment]
    if daemon := os.environ.pop("PYRUN_PROFILER", ""):
        _admit(int(daemon))
    _post_mortem = os.environ.get("PYRUN_POST_MORTEM") == "1"
    if not forked and os.environ.get("PYRUN_LOCAL_RANK") == "0":
        size = os.environ.get("PYRUN_LOCAL_SIZE", "")
        if size.isdecimal() and int(size) >= MANY_RANKS and (module := _load("import_timer")):
            timer = module["ImportTimer"](lambda: _call("slow_imports"))  # type: ignore[operator]
            sys.meta_path.insert(0, timer)


def install_pdb(*address: str) -> None:
    """All that a worker of multiprocessing gets: its failure is its parent's business."""
    global _address
    names = "PYRUN_RANK_SOCKET", "PYRUN_JOB", "PYRUN_RANK"  # The program may change them.
    _address = list(address or (os.environ.get(name, "") for name in names))
    for name in _ADAPTERS.keys() & sys.modules.keys():
        _ADAPTERS[name](sys.modules[name])
    sys.meta_path.insert(0, _PdbFinder())


def install_behind_script() -> None:
    """For --post-mortem. It may be a mere step of the script, so it tells of no failure."""
    global _owner, _post_mortem
    install_pdb()
    _owner = os.getpid(), 0
    _post_mortem = getattr(sys, "argv", [])[:1] != ["-c"]  # Scripts probe with such commands.
    sys.last_type = _Tripwire()  # type: ignore[assignment]


def exiting(request: SystemExit) -> None:
    """For whoever runs the main module, and sees it end by sys.exit."""
    if request.code not in (None, 0):
        _call("exiting", request)


def _admit(daemon: int) -> None:
    """For --profile-to. Yama lets py-spy read only a process that names one above py-spy."""
    try:
        import ctypes
    except ImportError:
        return
    prctl, arguments = ctypes.CDLL(None).prctl, (0x59616D61, daemon, 0, 0, 0)  # PR_SET_PTRACER.
    prctl(*map(ctypes.c_ulong, arguments))
    os.register_at_fork(after_in_child=lambda: prctl(*map(ctypes.c_ulong, arguments)))


class _Tripwire:
    def __del__(self, finalizing=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if not finalizing():
            if _post_mortem and not sys._getframe().f_back and _owner[0] == os.getpid():
                _own_prompts().post_mortem()
            # With a caller it is not the interpreter that reports, but pytest or the like.
            _call("displaced" if sys._getframe().f_back else "uncaught")


class _PdbFinder:
    """sys.breakpointhook would not do: pdb.set_trace() and PyTorch's breakpoint go round it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _ADAPTERS:
            return None
        spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, path)
        if spec and getattr(spec.loader, "name", None) == name:  # The loader is for it alone.
            plain = spec.loader.exec_module

            def execute(module: "Any") -> None:
                plain(module)
                _ADAPTERS[name](module)

            spec.loader.exec_module = execute
        return spec


def _adapt_pdb(module: "Any") -> None:
    plain = getattr(getattr(module, "Pdb", None), "interaction", None)

    def interaction(self: "Any", frame: "Any", traceback: "Any") -> None:
        _own_prompts().interact(plain, self, frame, traceback)

    if plain:  # Else it is a user's module of that name.
        module.Pdb.interaction = interaction


def _adapt_spawn(module: "Any") -> None:
    """A worker that multiprocessing does not fork unpickles this first, and ignores our key."""
    plain = getattr(module, "get_preparation_data", None)

    def get_preparation_data(name: str) -> "Any":
        return {**plain(name), "pyrun": _ForWorker()}  # type: ignore[misc]

    if plain:
        module.get_preparation_data = get_preparation_data


class _ForWorker:
    def __reduce__(self) -> "Any":
        return exec, (_IN_WORKER, {"__name__": __name__, "__file__": __file__, "_at": _address})


def _own_prompts() -> "Any":
    if os.getpid() not in _prompts:
        module: Any = _load("prompts")
        _prompts.setdefault(os.getpid(), module["Prompts"](*_address))
    return _prompts[os.getpid()]


def _call(name: str, *args: object) -> None:
    if _owner != (os.getpid(), _thread.get_ident()):
        return  # A forked child's end is its parent's business.
    if module := _load("last_words"):  # Else its exit will have to tell.
        getattr(module["LastWords"](*_address), name)(*args)  # type: ignore[operator]


def _load(name: str) -> "dict[str, object] | None":
    try:
        path = os.path.join(os.path.dirname(__file__), f"{name}.py")
        loader = sys.modules["_frozen_importlib_external"].SourceFileLoader(name, path)
        module: dict[str, object] = {"__name__": name, "__file__": path}
        exec(loader.get_code(name), module)
    except (OSError, MemoryError):
        return None  # It has run out of something.
    return module


_ADAPTERS = {"pdb": _adapt_pdb, "multiprocessing.spawn": _adapt_spawn}
_IN_WORKER = """
from importlib.machinery import SourceFileLoader
try:
    exec(SourceFileLoader(__name__, __file__).get_code(__name__))
    install_pdb(*_at)
except OSError:
    pass
"""
_address = [""]
_owner = 0, 0
_post_mortem = False
_prompts: "dict[int, Any]" = {}  # By pid.
