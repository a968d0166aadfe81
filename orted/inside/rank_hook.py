"""What a Python rank carries: it tells of an uncaught exception, and can show its stack.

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

STACK_SIGNAL = 61  # SIGRTMAX-3: libraries take real-time signals from the low end.


def install() -> None:
    """Call in the rank's own process and main thread, once it has its variables and its stderr."""
    global _address, _owner
    names = "PYRUN_RANK_SOCKET", "PYRUN_JOB", "PYRUN_RANK"
    _address = [os.environ.get(name, "") for name in names]  # The program may change them.
    _owner = os.getpid(), _thread.get_ident()
    faulthandler.register(STACK_SIGNAL, 2, all_threads=True)
    sys.last_type = _Tripwire()  # type: ignore[assignment]


def exiting(request: SystemExit) -> None:
    """For whoever runs the main module, and sees it end by sys.exit."""
    if request.code not in (None, 0):
        _call("exiting", request)


class _Tripwire:
    def __del__(self, finalizing=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if not finalizing():
            # With a caller it is not the interpreter that reports, but pytest or the like.
            _call("displaced" if sys._getframe().f_back else "uncaught")


def _call(name: str, *args: object) -> None:
    if _owner != (os.getpid(), _thread.get_ident()):
        return  # A forked child's end is its parent's business.
    try:
        path = os.path.join(os.path.dirname(__file__), "last_words.py")
        loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("last_words", path)
        module = {"__name__": "last_words", "__file__": path}
        exec(loader.get_code("last_words"), module)
    except (OSError, MemoryError):
        return  # It has run out of something. Its exit will have to tell.
    getattr(module["LastWords"](*_address), name)(*args)  # type: ignore[operator]


_address = [""]
_owner = 0, 0
