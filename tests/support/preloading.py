"""For the tests of --preload."""

from textwrap import dedent

# A module that notes each process that imports it.
COUNTED = "import os\nwith open('imports', 'a') as file: print(os.getpid(), file=file)\n"


def importers(pyrun):
    return list(map(int, (pyrun.cwd / "imports").read_text().split()))


def writer(folder):
    def write(name, text):
        path = folder / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(dedent(text))
        return path

    return write
