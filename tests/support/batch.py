"""A script under sbatch, whose output goes to a file."""

from .programs import script
from .waiting import DEADLINE, until


class Batch:
    def __init__(self, pyrun, request, text, name="batch"):
        self.output = pyrun.cwd / f"{name}.log"
        self.output.touch()
        path = script(pyrun.cwd / name, text)
        submitted = pyrun.run("sbatch", "--parsable", "-o", self.output, request, path)
        self.id = submitted.expect(0).stdout.strip()

    def until_output(self, text, count=1, timeout=DEADLINE):
        read = self.output.read_text
        until(lambda: read().count(text) >= count, repr(text), seen=read, timeout=timeout)
        return read()
