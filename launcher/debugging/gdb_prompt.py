"""--gdb for several ranks: one prompt, whose commands go to the gdb of each selected rank."""

import re
import time
from collections import deque
from collections.abc import Callable

from pyrun.launcher.debugging.answers import fold, mpi_call
from pyrun.launcher.debugging.attachment import Attachment
from pyrun.launcher.debugging.line_editor import END, INTERRUPT, LineEditor
from pyrun.launcher.debugging.terminal import Terminal
from pyrun.launcher.display.messages import printable
from pyrun.protocol import consoles
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import PyrunError, UsageError
from pyrun.protocol.hostlist import expand_numbers, fold_numbers
from pyrun.protocol.phrases import counted, name_ranks
from pyrun.protocol.record import Record

_QUIET = 2.0  # Seconds after the latest answer, when those so far are shown without the rest.
_LONGEST_ANSWER = 1 << 18
_LONGEST_LABEL = 20
_WANTS_MORE = re.compile(rb"(?:^|\n) *>$")  # After `commands`, `define` or `python`.
_QUIT = ("q", "qu", "qui", "quit", "exit", END)
_HELP = (
    "A command goes to each selected rank. `ranks 0,4-7` or `ranks all` selects, and `ranks` "
    "lists. `run` starts them, Ctrl-C interrupts them, and `quit` ends the job."
)


class _Gdb:
    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment
        self.busy = True
        self.nested = False
        self.printed = b""  # Since its last prompt.
        self._looking = False  # It is asked where an interrupt has found the program.
        self._preface = ""

    def follow_up(self, answer: str) -> str | None:
        """The answer to show; or None, if it has to be asked more first.

        An interrupt finds any thread, deep in a library. We go to the main thread, and there to
        the frame that has called MPI. Commands that begin with `server` are never repeated.
        """
        if "received signal SIGINT" in answer:
            self._looking = True
            self.attachment.type(b"server pyrun-main-stack\n")
        elif self._looking:
            self._looking, call = False, mpi_call(answer)
            self._preface = f"Interrupted in {call[2]}.\n" if call else "Interrupted.\n"
            self.attachment.type(b"server frame %d\n" % (int(call[1]) + 1 if call else 0))
        else:
            answer, self._preface = self._preface + answer, ""
            return answer
        return None


class GdbPrompt:
    def __init__(
        self,
        terminal: Terminal,
        send: Callable[[Record], None],
        make_room: Callable[[], None],
        job: int,
        ranks: list[int],
    ) -> None:
        self.outcome: consoles.Closed | PyrunError | None = None  # Once it is over.
        self._terminal, self._send, self._make_room, self._job = terminal, send, make_room, job
        self._ranks, self._selected = set(ranks), set(ranks)  # Of those that still have a gdb.
        self._gdbs: dict[int, _Gdb] = {}  # By rank.
        self._by_call: dict[int, _Gdb] = {}
        self._awaited = set(ranks)  # There is no prompt until they have answered.
        self._answers: dict[int, str] = {}
        self._answered = time.monotonic()
        self._started = self._explained = False
        self._editor = LineEditor()
        self._entered: deque[str] = deque()
        self._drawn = ""
        make_room()
        terminal.say(f"Starting gdb for {name_ranks(ranks)}. {_HELP}")

    def add(self, rank: int) -> None:
        """It has started, and waits for its gdb."""
        attachment = Attachment(self._send, self._job, rank, (0, 0), True, for_program=True)
        self._gdbs[rank] = self._by_call[attachment.call] = _Gdb(attachment)

    def receive(self, reply: Reply) -> None:
        if not (gdb := self._by_call.get(reply.id)):
            return
        *answers, rest = (gdb.printed + gdb.attachment.receive(reply)).split(consoles.PROMPT)
        if answers:
            gdb.nested = False
        if more := _WANTS_MORE.search(rest):
            answers, rest, gdb.nested = [*answers, rest[: more.start()]], b"", True
        if len(rest) > _LONGEST_ANSWER:
            rest = rest[: _LONGEST_ANSWER // 2] + b"\n[...]\n" + rest[-_LONGEST_ANSWER // 4 :]
        gdb.printed = rest
        if answers and (answer := gdb.follow_up(_text(b"".join(answers)))) is not None:
            self._note(gdb, answer)
        if outcome := gdb.attachment.outcome:
            self._lose(gdb, outcome)

    def serve(self) -> None:
        """Take what has been typed, and show what is due."""
        typed = self._terminal.read()
        for line in [END] if typed is None else self._editor.feed(typed):
            if line == INTERRUPT:
                self._interrupt()
            elif typed is None or (line == END and not self._started):
                self.outcome = consoles.Closed("quit")
            elif not line and self._started and self._awaited and not self._entered:
                self._awaited.clear()
            else:
                self._entered.append(line)
        quiet = time.monotonic() > self._answered + _QUIET
        if self._answers and (not self._awaited or quiet):
            self._show_answers()
            self._explained = False
        if self._awaited and quiet and self._started and not self._explained:
            self._explained = True
            still = name_ranks(self._awaited)
            self._say(f"Still running: {still}. Ctrl-C interrupts; Enter gives the prompt.")
        self._started |= not self._awaited
        while self._entered and not self._awaited and not self.outcome:
            self._obey(self._entered.popleft())
        if not self._awaited and not self.outcome:
            self._draw()

    def hide(self) -> None:
        """Others are about to write."""
        if self._drawn:
            self._terminal.write(b"\r\x1b[K")
            self._terminal.at_line_start, self._drawn = True, ""

    def finish(self) -> None:
        self._show_answers()

    def _note(self, gdb: _Gdb, text: str) -> None:
        rank, gdb.busy = gdb.attachment.rank, False
        self._answers[rank] = (self._answers.get(rank, "") + text)[-_LONGEST_ANSWER:]
        self._answered = time.monotonic()
        self._awaited.discard(rank)

    def _lose(self, gdb: _Gdb, outcome: consoles.Closed | PyrunError) -> None:
        rank = gdb.attachment.rank
        del self._gdbs[rank], self._by_call[gdb.attachment.call]
        self._ranks.discard(rank)
        self._selected = self._selected - {rank} or set(self._ranks)
        if isinstance(outcome, PyrunError) or outcome.how == "quit":
            self._note(gdb, _text(gdb.printed))
            self.outcome = self.outcome or outcome
            return
        self._answers.pop(rank, None)  # Whether gdb had time to tell is a matter of chance.
        self._note(gdb, "Ended." if outcome.how == "ended" else "Detached.")
        if not self._ranks:
            self.outcome = self.outcome or outcome

    def _interrupt(self) -> None:
        self._entered.clear()
        if not self._started:
            self.outcome = consoles.Closed("quit")
            return
        for rank, gdb in self._gdbs.items():
            if gdb.busy:
                gdb.attachment.type(b"\x03")
                self._await(rank)

    def _obey(self, line: str) -> None:
        self._write(f"{self._prompt()}{printable(line.strip(END))}\n")
        word, _, rest = line.strip().partition(" ")
        if self._nested():
            self._pass_on("end" if line == END else line)
        elif word in _QUIT:
            self.outcome = consoles.Closed("quit")
        elif word in ("rank", "ranks"):
            self._select(rest.strip())
        elif (word, rest) == ("help", ""):
            self._say(f"{_HELP} For gdb's own commands, try `help running` or `help data`.")
        else:
            self._pass_on(line)

    def _pass_on(self, line: str) -> None:
        if running := [rank for rank in self._selected if self._gdbs[rank].busy]:
            self._say(f"Left out, since running: {name_ranks(running)}. Ctrl-C interrupts.")
        for rank in self._selected.difference(running):
            self._gdbs[rank].busy = True
            self._gdbs[rank].attachment.type(f"{line}\n".encode())
            self._await(rank)

    def _await(self, rank: int) -> None:
        self._awaited.add(rank)
        self._answered, self._explained = time.monotonic(), False

    def _select(self, text: str) -> None:
        if not text:
            states = {
                rank: f"{'running' if gdb.busy else 'stopped'} on {opened.host}"
                for rank, gdb in self._gdbs.items()
                if (opened := gdb.attachment.opened)
            }
            self._write(fold(states))
            return
        try:
            chosen = set(self._ranks if text == "all" else expand_numbers(text))
            if absent := chosen - self._ranks:
                known = fold_numbers(sorted(self._ranks))
                raise UsageError(f"No gdb has {name_ranks(absent)}.", f"Choose from {known}.")
        except PyrunError as error:
            self._say(f"{error.message} {error.remedy}")
        else:
            self._selected = chosen

    def _nested(self) -> bool:
        return any(self._gdbs[rank].nested for rank in self._selected)

    def _prompt(self) -> str:
        label = fold_numbers(sorted(self._selected))
        label = label if len(label) <= _LONGEST_LABEL else counted(len(self._selected), "rank")
        return f"[{label}] {'>' if self._nested() else '(gdb) '}"

    def _draw(self) -> None:
        picture = self._editor.picture(self._prompt(), self._terminal.size[1])
        if picture != self._drawn:
            self._make_room()
            self._terminal.write(picture.encode())
            self._drawn = picture

    def _show_answers(self) -> None:
        answers, self._answers = self._answers, {}
        self._write(fold(answers))

    def _write(self, text: str) -> None:
        self.hide()
        self._make_room()
        self._terminal.write(text.encode())

    def _say(self, text: str) -> None:
        self._write("")
        self._terminal.say(text)


def _text(printed: bytes) -> str:
    return printable(printed.decode(errors="replace").replace("\r", ""))
