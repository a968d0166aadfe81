"""What a rank of `pyrun.call` runs: it calls the function, and sends back what came of it.

It is shipped to each node beside the call, so the interpreter there needs cloudpickle and nothing
of pyrun. api/launching/calling.py writes the call, and reads the outcome: a pickle of (True, value,
"") or of (False, exception or None, traceback). The value and the exception are pickles themselves.

What the caller's script defined, and the call needs, is put in the module `__main__` here too:
pickle looks for it there, for instance when a DataLoader hands a Dataset to its workers.
"""

from __future__ import annotations  # An old Python must get as far as the check of its version.

import linecache
import os
import pickle
import sys
from typing import Any

CALL_FILE = "pyrun-call.pickle"
_RETURNED = 3  # As in protocol/tree.py.


def main() -> None:
    os.set_inheritable(_RETURNED, False)
    pid = os.getpid()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        (function, args, kwargs), definitions = _load()
        _stand_in_for_main(definitions)
        outcome = True, _dumps(function(*args, **kwargs)), ""
    except BaseException as error:
        if os.getpid() != pid:  # A child that the function forked.
            raise
        _send((False, _exception(error), _traceback(error)))
        try:
            _terminate_children()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)  # mpi4py's exit handler would wait for ranks that wait for us.
    if os.getpid() == pid:
        _send(outcome)


def _stand_in_for_main(definitions: dict[str, Any]) -> None:
    """With a module of its own, since the caller's names may be the same as those in this file."""
    module = type(sys)("__main__")
    vars(module).update(definitions, __file__=__file__)
    sys.modules["__main__"] = module
    if "__mp_main__" in sys.modules:  # multiprocessing's other name for it.
        sys.modules["__mp_main__"] = module


def _terminate_children() -> None:
    """os._exit skips multiprocessing's exit handler, and orphans would get the grace period."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        import threading

        # A Pool's thread replaces each worker that dies: hold it up until we are gone.
        multiprocessing.process.BaseProcess.start = lambda _: threading.Event().wait()
        for child in multiprocessing.active_children():
            child.terminate()


def _load() -> Any:
    folder = os.path.dirname(os.path.abspath(__file__))
    with open(os.path.join(folder, CALL_FILE), "rb") as file:
        version, prefix, whole_path, own_path, sources = pickle.load(file)
        if version != sys.version_info[:2]:
            raise RuntimeError(
                "A function cannot be sent from Python {}.{} to Python {}.{} ({}).".format(
                    *version, *sys.version_info[:2], sys.executable
                )
            )
        # In another environment, the caller's installed packages would hide that one's own.
        first = whole_path if prefix == sys.prefix else own_path
        sys.path[:] = dict.fromkeys([*first, *sys.path])
        linecache.cache.update(sources)
        return pickle.load(file)


def _dumps(value: object) -> bytes:
    import cloudpickle

    data: bytes = cloudpickle.dumps(value)
    return data


def _exception(error: BaseException) -> bytes | None:
    try:
        return _dumps(error)
    except Exception:
        return None


def _traceback(error: BaseException) -> str:
    import traceback

    below_us = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, below_us))


def _send(outcome: tuple[bool, bytes | None, str]) -> None:
    with open(_RETURNED, "wb") as stream:
        pickle.dump(outcome, stream)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # multiprocessing runs this file in the processes that it spawns.
    globals().update(_load()[1])
