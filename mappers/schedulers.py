"""What the variables and files of Slurm, PBS, LSF and Grid Engine say about hosts and slots."""

from collections import Counter
from collections.abc import Iterable, Mapping

from pyrun.mappers.hostfile import check_host_name, read_hostfile
from pyrun.mappers.slurm_step import is_task
from pyrun.mappers.textfile import at_line, numbered_lines, read_text
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.hostlist import MAX_HOSTS, excerpt, expand, natural
from pyrun.protocol.phrases import counted
from pyrun.protocol.placement import MAX_RANKS, Host

Environ = Mapping[str, str]

_REMEDY = "Fix or unset the variables, or ignore the scheduler with --allocation none."
_MAX_COMPONENTS = 128  # Slurm's own limit.


def slurm_hosts(environ: Environ) -> list[Host]:
    if is_task(environ):
        # A step overwrites the counts but not the job's list of nodes, so these no longer pair up.
        return _slurm_part(
            environ,
            ["SLURM_STEP_NODELIST"],
            ["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"],
            ["SLURM_STEP_NUM_NODES"],
            ["SLURM_STEP_NUM_TASKS"],
        )
    hosts = []
    outermost = "PYRUN_RANK" not in environ  # In a rank, two counts describe the rank's own job.
    for suffix in _components(environ):
        hosts += _slurm_part(
            environ,
            [f"SLURM_JOB_NODELIST{suffix}", f"SLURM_NODELIST{suffix}"],
            [f"SLURM_TASKS_PER_NODE{suffix}", f"SLURM_JOB_CPUS_PER_NODE{suffix}"],
            [f"SLURM_JOB_NUM_NODES{suffix}", *[f"SLURM_NNODES{suffix}"] * outermost],
            [f"SLURM_NTASKS{suffix}"] * outermost,
        )
    return hosts


def slurm_cpus(environ: Environ, tasks: Mapping[str, int]) -> dict[str, int]:
    granted: Counter[str] = Counter()
    for suffix in _components(environ):
        nodes, cpus = f"SLURM_JOB_NODELIST{suffix}", f"SLURM_JOB_CPUS_PER_NODE{suffix}"
        if environ.get(nodes) and environ.get(cpus):
            pairs = zip(_slurm_names(environ, nodes), _slurm_counts(environ, cpus), strict=False)
            granted.update(dict(pairs))
    each = natural(environ.get("SLURM_CPUS_PER_TASK", "")) or 1
    return {name: max(count, granted[name] or count * each) for name, count in tasks.items()}


def _components(environ: Environ) -> list[str]:
    """What ends the variables' names, for each component of the job."""
    if not environ.get("SLURM_HET_SIZE"):
        return [""]
    components = _number(environ, "SLURM_HET_SIZE")
    if not 0 < components <= _MAX_COMPONENTS:
        raise _unreadable(environ, "SLURM_HET_SIZE", "a number of components")
    return [f"_HET_GROUP_{index}" for index in range(components)]


def _slurm_part(
    environ: Environ, lists: list[str], slots: list[str], nodes: list[str], tasks: list[str]
) -> list[Host]:
    """Each argument is the variables that may say one thing, the best first."""
    list_name, *other_lists = _present(environ, lists)
    names = _slurm_names(environ, list_name)
    for other in other_lists:
        if environ[other] != environ[list_name] and _slurm_names(environ, other) != names:
            raise _clash(environ, list_name, other, "they name different nodes")
    listed = f"the first names {counted(len(names), 'node')}"
    slots_name = _present(environ, slots)[0]
    counts = _slurm_counts(environ, slots_name)
    if len(counts) != len(names):
        raise _clash(environ, list_name, slots_name, f"{listed}, the second has {len(counts)}")
    for name in filter(environ.get, nodes):
        if _number(environ, name) != len(names):
            raise _clash(environ, list_name, name, listed)
    for name in filter(environ.get, tasks):
        # Fewer is in order: Slurm 22.05 rounds the last node's count up.
        if _number(environ, name) > sum(counts) and "TASKS" in slots_name:
            raise _clash(environ, slots_name, name, f"the first adds up to {sum(counts)}")
    return [Host(name, count) for name, count in zip(names, counts, strict=True)]


def _slurm_names(environ: Environ, variable: str) -> list[str]:
    try:
        return _checked(expand(environ[variable]))
    except (UsageError, LimitError) as error:
        raise type(error)(f"{variable}: {error.message}", _REMEDY) from None


def _slurm_counts(environ: Environ, variable: str) -> list[int]:
    """`4(x2),3` is 4, 4, 3."""
    counts: list[int] = []
    for item in environ[variable].strip().split(","):
        text, repeated, times = item.partition("(x")
        count = natural(text)
        repeats = natural(times[:-1]) if times.endswith(")") else None if repeated else 1
        if count is None or count > MAX_RANKS or not repeats or len(counts) + repeats > MAX_HOSTS:
            raise _unreadable(environ, variable, "a list of counts like 4(x2),3")
        counts += [count] * repeats
    return counts


def hosts_a_line_each(environ: Environ, variable: str) -> list[Host]:
    """From a file that has a line for each slot."""
    listed = read_hostfile(environ[variable], f"file in {variable},")
    return [Host(host.name, host.slots or host.mentions or 1) for host in listed.hosts]


def lsf_hosts(environ: Environ) -> list[Host]:
    repeated = Counter(environ.get("LSB_HOSTS", "").split())
    if not environ.get("LSB_MCPU_HOSTS"):
        if environ.get("LSB_DJOB_HOSTFILE"):
            return hosts_a_line_each(environ, "LSB_DJOB_HOSTFILE")
        return _lsf_hosts("LSB_HOSTS", repeated)
    words = environ["LSB_MCPU_HOSTS"].split()
    counts = list(map(natural, words[1::2]))
    if len(words) % 2 or None in counts:
        raise _unreadable(environ, "LSB_MCPU_HOSTS", "pairs of a host and a count")
    slots: Counter[str] = Counter()
    for name, count in zip(words[::2], counts, strict=True):
        slots[name] += count or 0
    if repeated and repeated != slots:
        raise _clash(environ, "LSB_MCPU_HOSTS", "LSB_HOSTS", "they give different slots")
    return _lsf_hosts("LSB_MCPU_HOSTS", slots)


def _lsf_hosts(variable: str, slots: Mapping[str, int]) -> list[Host]:
    try:
        return [Host(name, slots[name]) for name in _checked(slots)]
    except UsageError as error:
        raise UsageError(f"{variable}: {error.message}", _REMEDY) from None


def grid_engine_hosts(environ: Environ) -> list[Host]:
    path = environ["PE_HOSTFILE"]
    hosts = []
    for number, line in numbered_lines(read_text(path, "file in PE_HOSTFILE,")):
        name, slots, *_ = *line.split(), ""
        try:
            check_host_name(name)
            if natural(slots) is None:
                raise UsageError("A host and its count of slots should come first.")
        except UsageError as error:
            raise at_line(UsageError(error.message, _REMEDY), path, number, line) from None
        hosts.append(Host(name, int(slots)))
    return hosts


def _checked(names: Iterable[str]) -> list[str]:
    checked = list(names)
    for name in checked:
        check_host_name(name)
    return checked


def _present(environ: Environ, names: list[str]) -> list[str]:
    present = list(filter(environ.get, names))
    if not present:
        raise UsageError(f"Slurm's variables are incomplete: {names[0]} is not set.", _REMEDY)
    return present


def _number(environ: Environ, name: str) -> int:
    number = natural(environ[name].strip())
    if number is None:
        raise _unreadable(environ, name, "a number")
    return number


def _unreadable(environ: Environ, name: str, expected: str) -> UsageError:
    return UsageError(f"{name}={excerpt(environ[name])} is not {expected}.", _REMEDY)


def _clash(environ: Environ, first: str, second: str, how: str) -> UsageError:
    return UsageError(
        f"{first}={excerpt(environ[first])} and {second}={excerpt(environ[second])} "
        f"contradict each other: {how}.",
        _REMEDY,
    )
