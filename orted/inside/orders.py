"""The wire between a node daemon and a shepherd: marshalled tuples, with descriptors attached.

To the shepherd:
    ("job", settings)             a dict: see `spawn.Spawner` and `job_processes.JobProcesses`
    ("spawn", orders, last)       each is (rank, app, variables, cpus, the numbers its descriptors
                                  are to have); the descriptors come with the message, in order
    ("signal", number)
    ("stop", number, spare_writers)         a signal that is to end the job: nothing more is spawned
    ("kill", at_once)
    ("cleanup", starts)            when the job ends, remove the files whose paths start like these
To the daemon:
    ("spawned", [(rank, pid, time)])                    one for each "spawn"
    ("unstartable", rank, "directory", "program" or "interpreter", errno)
    ("exited", [(rank, returncode, stopped, time, peak memory, CPU time)])
    ("signalled", number)         the shepherd itself got this signal
    ("waiting", ranks, commands)  these ranks and helpers are slow to end
    ("empty", reusable, stopped, killed)    no process of the job is left; the lists have the
                                  commands of the helpers and the wrapped programs that we ended
"""

from __future__ import annotations

import marshal

TYPE_CHECKING = False  # Importing typing would double a shepherd's start.
if TYPE_CHECKING:
    from typing import Any

    Message = tuple[Any, ...]

MAX_DESCRIPTORS = 128  # In one message; Linux allows 253.
SLOW_HELPERS = 3.0  # Seconds until "waiting" names them. Idle ones are gone by then.
PMI_FD = 7  # One digit, for sh, and the one that wrapper scripts take for themselves least often.


def encode(message: Message) -> bytes:
    # Fixed: a shepherd may run in the user's interpreter. Later versions look for repeats, slowly.
    data = marshal.dumps(message, 2)
    return len(data).to_bytes(4, "big") + data


def take_messages(buffer: bytearray) -> list[Message]:
    """Remove the complete messages from the front of a buffer."""
    messages = []
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4], "big")):
        messages.append(marshal.loads(buffer[4:end]))
        del buffer[:end]
    return messages
