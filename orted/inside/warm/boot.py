"""What the user's interpreter is started with. In a rank, its namespace becomes the program's."""

import os
import sys

if sys.hexversion < 0x03080000:
    sys.exit("This is Python " + sys.version.split()[0] + ".")
if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]
sys.modules["_pyrun.tripwire"] = sys  # Holds an early place for quick_exit.py.
sys.modules["_pyrun"] = type(sys)("_pyrun")
sys.modules["_pyrun"].__path__ = [os.path.dirname(os.path.dirname(__file__))]
__import__("_pyrun.warm.process").warm.process.main()
