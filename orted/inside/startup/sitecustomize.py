"""Found first on a rank's PYTHONPATH: installs the hook, then removes every trace of itself.

Any Python may import this, Python 2 included, and must get its variable back.
"""

import os
import sys

_this = sys.modules.pop(__name__)  # Python 2 empties a module that nobody holds.
_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
sys.path_importer_cache.pop(_folder, None)

_ours, _colon, _users = os.environ.get("PYTHONPATH", "").partition(":")
if _colon or _ours == _folder + "/":  # The slash stands for a variable that was set, but empty.
    os.environ["PYTHONPATH"] = _users
elif _ours == _folder:
    del os.environ["PYTHONPATH"]

if sys.hexversion >= 0x03080000:
    _path = os.path.dirname(_folder) + "/rank_hook.py"
    _loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("rank_hook", _path)
    _hook = {"__name__": "rank_hook", "__file__": _path}
    exec(_loader.get_code("rank_hook"), _hook)
    _behind = "PYRUN_BEHIND_SCRIPT" in os.environ
    _hook["install_behind_script" if _behind else "install"]()  # type: ignore[operator]

# The user's own takes our place. If there is none, `site` gets the error that it expects.
__import__("sitecustomize")
