"""Runs script.py or -m MODULE as the interpreter would have, and so sees it end by sys.exit.

startup/main.py executes this file in a rank's interpreter, in place of the user's main module.
"""

import os
import sys

_Loader = sys.modules["_frozen_importlib_external"].SourceFileLoader


def _run() -> None:
    path = os.path.dirname(__file__) + "/rank_hook.py"
    hook = {"__name__": "rank_hook", "__file__": path}
    exec(_Loader("rank_hook", path).get_code("rank_hook"), hook)
    hook["install"]()  # type: ignore[operator]

    ours = sys.argv.pop(0)
    if hasattr(sys, "orig_argv"):
        sys.orig_argv.remove(ours)
    main = vars(sys.modules["__main__"])
    main["__doc__"] = None
    try:
        if sys.argv[0] == "-m":
            del main["__file__"], main["__cached__"]
            _search_first(os.getcwd(), ours)
            __import__("runpy")._run_module_as_main(sys.argv.pop(1))
        else:
            _run_script(main, ours)
    except SystemExit as request:
        hook["exiting"](request)  # type: ignore[operator]
        raise


def _run_script(main: "dict[str, object]", ours: str) -> None:
    script = sys.argv[0]
    try:
        with open(script, "rb") as file:
            source = file.read()
    except OSError:  # The interpreter has its own words for that, and can run a folder.
        os.execv(sys.executable, [sys.executable, *sys.argv])
    _search_first(os.path.dirname(os.path.realpath(script)), ours)
    if sys.hexversion >= 0x03090000:
        script = os.path.join(os.getcwd(), script)
    main.update(__file__=script, __loader__=_Loader("__main__", script))
    exec(compile(source, script, "exec"), main)


def _search_first(folder: str, ours: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    sys.path_importer_cache.pop(ours, None)


if __name__ == "main_module":
    _run()
