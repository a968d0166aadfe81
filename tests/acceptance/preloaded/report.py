"""How the programs of this folder tell their results."""

import json
import os
import sys


def report(seeded, unseeded):
    found = {"seeded": seeded, "unseeded": unseeded, "shared": shared()}
    with open(f"result{os.environ['PYRUN_RANK']}.json", "w") as file:
        json.dump(found, file)


def shared():
    """The modules that this rank has not imported itself."""
    tripwire = sys.modules.get("_pyrun.tripwire")
    return [name for name, _ in tripwire._action.__self__._spared] if tripwire else []
