"""`python main.py script.py ARGS`, or `python main.py -m MODULE ARGS`: see ../main_module.py.

A script is compiled at every start, so this one only loads that module, and leaves no name behind.
A #! line may name any Python, so this must parse in all of them. One that is too old starts again
without us.
"""


def _run():  # type: () -> None
    import os
    import sys

    del globals()["_run"]
    if sys.hexversion < 0x03080000:
        with open("/proc/self/cmdline", "rb") as file:
            argv = file.read().split(b"\0")[:-1]
        del argv[-len(sys.argv)]
        os.execv(sys.executable, argv)
    path = __file__[: -len("startup/main.py")] + "main_module.py"
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("main_module", path)
    exec(loader.get_code("main_module"), {"__name__": "main_module", "__file__": path})


_run()
