"""Where the two commands begin. Nothing heavy is imported before the head has been forked."""

import _signal  # type: ignore[import-not-found]  # `signal` imports enum.
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrun.launcher.invocation import Caller

_KEPT_DAEMONS = ("--universe", "-universe", "--standby", "-standby")


def pyrun() -> None:
    gc.disable()  # Imports make no garbage.
    if _signal.getsignal(_signal.SIGINT) != _signal.SIG_IGN:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # Until there is a job to pass it on to.
    _fill_standard_descriptors()
    if not _may_find_daemons():
        status = _run(_early_head())
    else:
        from pyrun.launcher.standby import short_way

        status = _run(None) if (outcome := short_way.run()) is None else outcome
    if status < 0:
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {-status})
        _signal.raise_signal(-status)
        status = 128 - status  # Process 1 of a container is immune.
    os._exit(status)


def _may_find_daemons() -> bool:
    """A guess, for the command line is not parsed yet: a wrong one costs only time."""
    return (
        bool(os.environ.get("PYRUN_UNIVERSE"))
        or os.environ.get("PYRUN_STANDBY", "") not in ("", "0")
        or any(word.startswith(_KEPT_DAEMONS) for word in sys.argv)
    )


def _early_head() -> tuple[int, int] | None:
    from pyrun.launcher.forking import fork_head

    try:
        return fork_head()
    except OSError:
        return None  # If one is needed after all, the next try says why there is none.


def _run(head: tuple[int, int] | None, caller: "Caller | None" = None) -> int:
    from pyrun.launcher.run import main

    status = main(sys.argv[1:], head, caller)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, AttributeError):
            pass
    return status


def keep_deputies(lifeline: int, where: str) -> None:
    """Where the process begins that standby/deputies.py starts."""
    from pyrun.launcher.standby import deputies

    deputies.keep(lifeline, where, lambda caller: _run(None, caller))


def pyorted() -> None:
    _fill_standard_descriptors()
    from pyrun.launcher.pyorted.main import main

    main()


def _fill_standard_descriptors() -> None:
    """If the caller closed one, the next file that we open must not take its place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
