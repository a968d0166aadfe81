"""Where the two commands begin. Nothing heavy is imported before the head has been forked."""

import _signal  # type: ignore[import-not-found]  # `signal` imports enum.
import gc
import os
import sys

from pyrun.launcher.forking import fork_head

_JOINING = ("--universe", "-universe")


def pyrun() -> None:
    gc.disable()  # Imports make no garbage.
    if _signal.getsignal(_signal.SIGINT) != _signal.SIG_IGN:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # Until there is a job to pass it on to.
    _fill_standard_descriptors()
    # A guess, for the command line is not parsed yet: a wrong one costs only time.
    joining = os.environ.get("PYRUN_UNIVERSE") or any(w.startswith(_JOINING) for w in sys.argv)
    try:
        head = None if joining else fork_head()
    except OSError:
        head = None  # If one is needed after all, the next try says why there is none.
    from pyrun.launcher.run import main

    status = main(sys.argv[1:], head)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, AttributeError):
            pass
    if status < 0:
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {-status})
        _signal.raise_signal(-status)
        status = 128 - status  # Process 1 of a container is immune.
    os._exit(status)


def pyorted() -> None:
    _fill_standard_descriptors()
    from pyrun.launcher.pyorted.main import main

    main()


def _fill_standard_descriptors() -> None:
    """If the caller closed one, the next file that we open must not take its place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
