"""What takes a while to build is kept in the virtual environment, under a digest of its sources."""

import hashlib
import os
import shutil
import sys
from pathlib import Path


def kept(name, sources, build):
    """The file or folder that `build(path)` makes from these texts."""
    folder = Path(sys.prefix, "kept", hashlib.sha256(repr(sources).encode()).hexdigest()[:16])
    if not (folder / name).exists():
        draft = folder / f"draft-{os.getpid()}"  # Another worker may be at it too.
        draft.mkdir(parents=True, exist_ok=True)
        try:
            build(draft / name)
            (draft / name).rename(folder / name)
        except OSError:
            if not (folder / name).exists():
                raise
        finally:
            shutil.rmtree(draft)
    return folder / name
