"""A resident universe for one test, driven through `pyorted` as a user drives it."""

import json
import signal
import sys
import uuid
from contextlib import contextmanager

from pyrun.protocol.version import PROTOCOL

from .programs import REPORT, shell
from .runner import BIN
from .waiting import until


def new_name():
    return f"test-{uuid.uuid4().hex[:8]}"


def until_told(path):
    """A rank that reports itself, and then succeeds as soon as the file exists."""
    return shell(f'{REPORT}; until [ -e "$1" ]; do sleep 0.05; done', path)


class Universe:
    """`address` is whatever --universe takes. `.pyrun` is a Runner that submits there."""

    def __init__(self, runner, address):
        self.address = address
        self.pyrun = runner.using("--universe", address)
        self._runner = runner

    def tool(self, *args, **options):
        return self._runner.pyorted(*args, "--universe", self.address, **options)

    def start_tool(self, *args, **options):
        return self._runner.spawn(BIN / "pyorted", args, "--universe", self.address, **options)

    def json(self, *args):
        return json.loads(self.tool(*args, "--json").expect(0).stdout)

    def nodes(self):
        return {node["name"]: node for node in self.json("status")["nodes"]}

    def states(self):
        return {name: node["state"] for name, node in self.nodes().items()}

    def until_states(self, **states):
        until(lambda: self.states() == states, f"the nodes to be {states}", seen=self.nodes)

    def running(self, *args, ranks=1):
        """Start a job whose ranks report themselves. Returns its Command, and their pids."""
        job = self.pyrun.start("-np", ranks, *args)
        return job, job.until_ranks_report(ranks)

    def queued(self, *args):
        """Start a job that has to wait."""
        job = self.pyrun.start(*args)
        job.until_output("is waiting", stream="stderr")
        return job


@contextmanager
def resident(runner, *options):
    """`pyorted start` with these options, and `pyorted stop` whatever happens."""
    name = new_name()
    runner.pyorted("start", name, *options).expect(0)
    try:
        yield Universe(runner, name)
    finally:
        runner.pyorted("stop", name)


@contextmanager
def name_server(runner):
    """`pyorted serve --names-only`. Gives the flags with which pyrun uses it."""
    contact = runner.cwd / "names.json"
    server = runner.spawn(BIN / "pyorted", "serve", "--names-only", "--contact-file", contact)
    server.until(contact.exists)
    yield "--name-server", contact
    server.send_signal(signal.SIGTERM)
    server.finished()


def next_release(pyrun, command, *args):
    """Start pyrun or pyorted as a release with another protocol."""
    code = (
        f"import pyrun.protocol.version as v; v.PROTOCOL, v.RELEASE = {PROTOCOL + 1}, '99.0'; "
        f"from pyrun.launcher.entry import {command}; {command}()"
    )
    return pyrun.spawn(sys.executable, "-c", code, args)


def pretend(hosts):
    """The options for nodes that are all on this machine."""
    return "--launcher", "local", "-H", hosts
