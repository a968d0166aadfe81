"""Works out a universe's settings from options, PYRUN_ variables and other launchers' variables.

An option's value is text, as on the command line, or what a Python caller would give instead.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pyrun.protocol.errors import UsageError
from pyrun.protocol.settings import UniverseSettings

MAX_NUMBER = 2**31 - 1
MAX_PORT = 65535
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_HYDRA_LAUNCHERS = ("HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP")
# What platforms and --mca set for other launchers, by our option. The first that is set wins.
_FOREIGN_VARIABLES = {
    "ssh_command": (
        *("PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_ssh_agent"),
        *("PRTE_MCA_plm_rsh_agent", "OMPI_MCA_plm_rsh_agent", "OMPI_MCA_orte_rsh_agent"),
        *("HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC", "I_MPI_HYDRA_BOOTSTRAP_EXEC"),
    ),
    "ssh_args": (
        *("PRTE_MCA_plm_ssh_args", "OMPI_MCA_plm_ssh_args"),
        *("PRTE_MCA_plm_rsh_args", "OMPI_MCA_plm_rsh_args", "HYDRA_LAUNCH_EXTRA_ARGS"),
        *("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"),
    ),
    "interface": (
        *("PRTE_MCA_oob_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"),
        *("HYDRA_IFACE", "I_MPI_HYDRA_IFACE"),
    ),
    "launcher": ("PRTE_MCA_plm", "OMPI_MCA_plm", *_HYDRA_LAUNCHERS),
    "port_range": (
        *("MPIEXEC_PORT_RANGE", "MPIEXEC_PORTRANGE", "MPICH_PORT_RANGE", "MPICH_PORTRANGE"),
        *("MPIR_CVAR_PORT_RANGE", "MPIR_CVAR_PORTRANGE", "I_MPI_PORT_RANGE"),
    ),
    "fanout": ("I_MPI_HYDRA_BRANCH_COUNT",),
    "start_timeout": ("I_MPI_JOB_STARTUP_TIMEOUT",),
}
_NO_TREE_VARIABLES = ("PRTE_MCA_plm_ssh_no_tree_spawn", "OMPI_MCA_plm_rsh_no_tree_spawn")
_OUR_LAUNCHERS = {"ssh": "ssh", "rsh": "ssh", "slurm": "slurm", "fork": "local"}


def read_settings(options: Mapping[str, Any], environ: Mapping[str, str]) -> UniverseSettings:
    """`options` are by the flags' names, with _ for -; those that are absent or None are unset."""
    values: dict[str, Any] = {}
    for key, (field, convert, wanted) in _OPTIONS.items():
        origin, value = "--" + key.replace("_", "-"), options.get(key)
        if value is None:
            variables = (f"PYRUN_{key.upper()}", *_FOREIGN_VARIABLES.get(key, ()))
            origin = next((name for name in variables if _counts(name, environ)), "")
            value = environ.get(origin)
            if origin == "I_MPI_HYDRA_BRANCH_COUNT" and value in ("0", "-1"):
                value = MAX_NUMBER  # No tree.
        if value is not None and value != "":
            try:
                values[field] = convert(value)
            except (ValueError, TypeError, OverflowError):
                raise UsageError(f"{origin} cannot be {value!r}.", f"Give {wanted}.") from None
    if any(environ.get(name, "").lower() in ("1", "true", "yes") for name in _NO_TREE_VARIABLES):
        values.setdefault("fanout", MAX_NUMBER)
    return UniverseSettings(**values)


def _counts(name: str, environ: Mapping[str, str]) -> bool:
    """Whether a variable is set, and to something that has a meaning for us."""
    if not (value := environ.get(name)) or name.startswith("PYRUN_"):
        return bool(value)
    if name.endswith("_plm"):  # It may name a component that only Open MPI has, or some to avoid.
        return value in _OUR_LAUNCHERS
    if name in _HYDRA_LAUNCHERS:  # Slurm sets them to "slurm" in every job, whatever the hosts.
        return value in ("ssh", "rsh", "fork")
    if "HYDRA" in name and name.endswith(("_EXEC", "_EXTRA_ARGS")):  # They may be meant for srun.
        family = (each for each in _HYDRA_LAUNCHERS if each[0] == name[0])
        launcher = next(filter(None, map(environ.get, family)), "ssh")
        return launcher in ("ssh", "rsh") and value != "--external-launcher"
    return value not in ("0:0", "-1") or name == "I_MPI_HYDRA_BRANCH_COUNT"


def to_seconds(value: str | float) -> float:
    """A time such as 90, "90s", "5m" or "1:30:00". Raises ValueError or TypeError."""
    if not isinstance(value, str):
        total = float(value)
    elif value.count(":") == 2:
        hours, minutes, seconds = map(to_seconds, value.split(":"))
        total = hours * 3600 + minutes * 60 + seconds
    else:
        unit = _UNITS.get(value[-1:])
        total = float(value[:-1]) * unit if unit else float(value)
    if not 0 <= total <= MAX_NUMBER:  # Which NaN fails too.
        raise ValueError
    return total


def read_warning(origin: str, text: str | None, timeout: float | None) -> tuple[int, float] | None:
    """The signal and the seconds of a text such as "USR1@5m"."""
    if not text:
        return None
    import signal

    name, _, lead = text.upper().removeprefix("SIG").partition("@")
    try:
        number = int(name) if name.isdecimal() else signal.Signals[f"SIG{name}"].value
        seconds = to_seconds(lead.lower())
        if number not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError
    except (KeyError, ValueError):
        raise UsageError(
            f"{origin} cannot be {text!r}.",
            "Give a signal that can be caught, and a time, such as USR1@5m.",
        ) from None
    if timeout and seconds >= timeout:
        raise UsageError(
            f"{origin} {text} would come before the job's start: its time limit is {timeout:g} s.",
            "Give a shorter time, or a longer limit.",
        )
    return number, seconds


def comma_list(values: str | Iterable[str]) -> list[str]:
    """The items of an option that may be repeated, or given a list with commas, or both."""
    text = values if isinstance(values, str) else ",".join(values)
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def _words(value: str | Iterable[str]) -> list[str]:
    if isinstance(value, str):
        import shlex

        value = shlex.split(value)
    words = list(map(str, value))
    if b"\0" in os.fsencode("".join(words)):  # Half a surrogate pair raises ValueError too.
        raise ValueError
    return words


def _command(value: Any) -> list[str]:
    words = [os.fsdecode(value)] if isinstance(value, bytes | os.PathLike) else _words(value)
    if ":" in words:  # Open MPI's agent may be a list to choose from: "ssh : rsh".
        words = words[: words.index(":")]
    if not words:
        raise ValueError
    return words


def _launcher(name: str) -> str:
    return _OUR_LAUNCHERS.get(name, str(name))


def _port_range(value: str | tuple[int, int]) -> tuple[int, int]:
    low, high = map(int, value.replace(":", "-").split("-") if isinstance(value, str) else value)
    if not 0 < low <= high <= MAX_PORT:
        raise ValueError
    return low, high


def _count(value: str | int) -> int:
    if not 0 < int(value) <= MAX_NUMBER:
        raise ValueError
    return int(value)


def _patience(value: str | float) -> float:
    if not to_seconds(value):
        raise ValueError
    return to_seconds(value)


_QUOTED = "a command's words, with quoting as in a shell"
# For each option: the field that it sets, what converts its value, and what that takes.
_OPTIONS: dict[str, tuple[str, Any, str]] = {
    "launcher": ("launcher", _launcher, "a launcher's name"),
    "ssh_command": ("ssh_command", _command, _QUOTED),
    "ssh_args": ("ssh_args", _words, _QUOTED),
    "remote_python": ("remote_python", _command, _QUOTED),
    "interface": ("interfaces", comma_list, "names of interfaces, or networks"),
    "port_range": ("port_range", _port_range, "the lowest and highest port, such as 50000-50100"),
    "fanout": ("fanout", _count, "a whole number from 1"),
    "start_timeout": ("start_timeout", _patience, "a time in seconds, more than 0"),
    "heartbeat_timeout": ("heartbeat_timeout", _patience, "a time in seconds, more than 0"),
}
