"""One real command in the background: its output so far, waits on it, and how it ended."""

import os
import re
import shlex
import subprocess
import termios
import threading
from contextlib import suppress
from typing import NamedTuple

from .waiting import DEADLINE, until


def flatten(words):
    """Make an argv of numbers, paths, strings, bytes and lists of these."""
    argv = []
    for word in words:
        if isinstance(word, list | tuple):
            argv += flatten(word)
        else:
            argv.append(os.fsdecode(word) if isinstance(word, bytes) else str(word))
    return argv


def _ends(text):
    return text if len(text) < 6000 else f"{text[:2000]}\n[...]\n{text[-4000:]}"


class Result(NamedTuple):
    argv: list[str]
    status: int | None  # Negative if a signal ended the command itself.
    stdout_bytes: bytes
    stderr_bytes: bytes

    @property
    def stdout(self):
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self):
        return self.stderr_bytes.decode(errors="replace")

    @property
    def lines(self):
        """The lines of stdout, sorted, since ranks print in any order."""
        return sorted(self.stdout.splitlines())

    def expect(self, status, *facts):
        """Check the status, and that stderr states each fact, however its lines are wrapped."""
        assert self.status == status, f"Expected status {status}.\n{self!r}"
        said = " ".join(self.stderr.lower().split())
        for fact in facts:
            assert str(fact).lower() in said, f"Expected {fact!r} on stderr.\n{self!r}"
        return self

    def __repr__(self):
        return (
            f"$ {_ends(shlex.join(self.argv))}\nstatus: {self.status}\n"
            f"--- stdout\n{_ends(self.stdout)}\n--- stderr\n{_ends(self.stderr)}"
        )


class Command:
    """A running command.

    `input` is written to its stdin, which is then closed. With `stdin=subprocess.PIPE`, use
    `write` and `close_stdin`. With `terminal=(rows, columns)` it leads a session on a new pty,
    which is all of its stdio; `write` types on it. Other keywords go to Popen.
    """

    def __init__(self, argv, *, input=None, terminal=None, **options):
        self.argv = flatten(argv)
        self._out, self._err = bytearray(), bytearray()
        self._threads = []
        if terminal:
            self._start_on_terminal(terminal, options)
        else:
            self._start_on_pipes(input, options)
        self.pid = self.process.pid

    def _start_on_pipes(self, input, options):
        stdio = {
            "stdin": subprocess.DEVNULL if input is None else subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        self.process = subprocess.Popen(self.argv, process_group=0, **stdio | options)
        self._keyboard = self.process.stdin
        for pipe, sink in (self.process.stdout, self._out), (self.process.stderr, self._err):
            if pipe:
                self._in_background(self._collect, pipe, sink)
        if input is not None:
            self._in_background(self._feed, input)

    def _start_on_terminal(self, size, options):
        master, slave = os.openpty()
        termios.tcsetwinsize(slave, size)
        stdio = {"stdin": slave, "stdout": slave, "stderr": slave}
        self.process = subprocess.Popen(["setsid", "--ctty", *self.argv], **stdio | options)
        os.close(slave)
        self._keyboard = os.fdopen(os.dup(master), "wb")
        self._in_background(self._collect, os.fdopen(master, "rb"), self._out)

    def _in_background(self, function, *args):
        self._threads.append(threading.Thread(target=function, args=args, daemon=True))
        self._threads[-1].start()

    @staticmethod
    def _collect(source, sink):
        with source, suppress(OSError):  # A pty ends with EIO.
            while data := os.read(source.fileno(), 1 << 20):
                sink += data

    def _feed(self, data):
        with suppress(BrokenPipeError):
            self.write(data)
        self.close_stdin()

    def write(self, data):
        self._keyboard.write(data.encode() if isinstance(data, str) else data)
        self._keyboard.flush()

    def close_stdin(self):
        if self._keyboard:
            with suppress(BrokenPipeError):
                self._keyboard.close()

    def send_signal(self, number):
        self.process.send_signal(number)

    def so_far(self):
        return Result(self.argv, self.process.poll(), bytes(self._out), bytes(self._err))

    @property
    def stdout(self):
        return self.so_far().stdout

    @property
    def stderr(self):
        return self.so_far().stderr

    @property
    def running(self):
        return self.process.poll() is None

    def _over(self):
        return not self.running and not any(thread.is_alive() for thread in self._threads)

    def until(self, condition, what="the condition", *, timeout=DEADLINE):
        """Return the first true value of `condition()`; on failure, show the output so far."""
        return until(condition, what, timeout=timeout, seen=lambda: repr(self.so_far()))

    def until_output(self, pattern, count=1, *, stream="stdout", timeout=DEADLINE):
        """Wait for `count` matches of a regular expression, and return what findall does."""

        def matches():
            over = self._over()
            found = re.findall(pattern, getattr(self, stream), re.MULTILINE)
            if len(found) >= count:
                return found
            assert not over, f"It ended before {count} of {pattern!r}.\n{self.so_far()!r}"

        return self.until(matches, f"{count} of {pattern!r} on {stream}", timeout=timeout)

    def until_ranks_report(self, count):
        """Wait for the lines of `programs.REPORT`, and return the pids in rank order."""
        found = self.until_output(r"rank (\d+) pid (\d+)\s", count)
        pids = {int(rank): int(pid) for rank, pid in found}
        return [pids[rank] for rank in sorted(pids)]

    def finished(self, timeout=DEADLINE):
        """Wait for the exit and for the end of the output, as `$(command)` does."""
        self.until(self._over, "the command to end and its output to close", timeout=timeout)
        self.close_stdin()
        return self.so_far()

    def last_output(self):
        """Once its processes are gone. One that is not ours may still hold a pipe open."""
        for thread in self._threads:
            thread.join(1)
        return self.so_far()

    def discard(self):
        self.process.kill()
        self.process.wait()
        self.close_stdin()
