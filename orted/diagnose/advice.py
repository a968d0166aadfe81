"""Remedies for failures of a rank that come from how it was launched, told by its last words."""

import re

from pyrun.protocol.job import JobSpec

_NO_MODULE = re.compile(rb"^(?:ModuleNotFound|Import)Error: ", re.MULTILINE)
# What CUDA, ROCm, PyTorch's XPU and Lightning say of a device's number that is too high.
_NO_DEVICE = re.compile(
    rb"invalid device ordinal|Invalid device id|device index is out of range|You requested gpu:"
)
_OWN_LOOPBACK = re.compile(rb"Connection refused, remote=\[127\.0\.1\.1\]")
_PMI_FD_CLOSED = re.compile(rb"msg for write_line failure : (?:Bad file|Socket operation on)")
_PDB_QUIT = re.compile(rb"^bdb\.BdbQuit\s*\Z", re.MULTILINE)
_PDB_ASKED = b"Quit anyway? [y/n]"  # On stdout. From Python 3.14, pdb then exits without a word.
_WRONG_WORLD = re.compile(rb"in Lightning, but the product .* does not match the world size")


def remedy_for(tail: bytes, spec: JobSpec, interpreter: str, stdout: bytes = b"") -> str:
    """`tail` is the end of stderr. `interpreter` is the rank's sys.executable, if it told us."""
    if interpreter and _NO_MODULE.search(tail.rpartition(b'  File "')[2]):
        return (
            f"Its Python was {interpreter}. Install the module there, or use another: "
            "--python names the one for a script.py or -m."
        )
    if _PDB_QUIT.search(tail) or stdout.rstrip().endswith(_PDB_ASKED):
        if interpreter or any(app.env.get("PYRUN_POST_MORTEM") == "1" for app in spec.apps):
            return "To quit pdb is to fail the rank. `continue` lets it run on."
        return (
            "pdb was quit, or had no input. For a Python that a script starts to get your "
            "terminal, add --post-mortem."
        )
    if _OWN_LOOPBACK.search(tail):
        return (
            "If the job has several hosts: one's name leads to 127.0.1.1 there, and gloo gave its "
            "peers that address. Put the host's real address in its /etc/hosts."
        )
    if _PMI_FD_CLOSED.search(tail):
        return "A wrapper has closed the descriptor that PMI_FD names. Give --pmi-port."
    if _WRONG_WORLD.search(tail):
        return (
            "Lightning starts no workers under a launcher. Start as many ranks on each node as "
            "the Trainer has devices: --nproc-per-node DEVICES --nnodes NUM_NODES."
        )
    if spec.placement.gpus_per_rank and _NO_DEVICE.search(tail):
        return (
            "With --gpus-per-rank, each rank sees only its own GPUs, numbered from 0. A program "
            "that calls set_device(LOCAL_RANK) needs --gpus-per-node N in its place."
        )
    return ""
