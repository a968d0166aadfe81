"""Each parser of users' text, with sound inputs to spoil. It gives a value or our own error.

tests/test_parsers.py runs seeded changes of these. With atheris installed, this searches further:

    cd tests && python -m support.parsers -max_total_time=300
"""

import io
import shlex
import sys
import tempfile
from contextlib import chdir, suppress
from itertools import islice
from pathlib import Path

if __name__ == "__main__":
    import atheris

    atheris.instrument_imports(include=["pyrun"]).__enter__()

from pyrun.client.tables import check_together, read_table
from pyrun.launcher.options.command_line import parse
from pyrun.mappers.mapping import dry_run_nodes, map_job
from pyrun.orted.diagnose.crash.printed import read_printed
from pyrun.orted.inside.warm.outline import Outline
from pyrun.protocol import journal
from pyrun.protocol.cases import expand
from pyrun.protocol.errors import PyrunError
from pyrun.protocol.topology import Topology

_PACKAGES, _CORES = ((0, 1, 4, 5), (2, 3, 6, 7)), ((0, 4), (1, 5), (2, 6), (3, 7))
_THREADS = tuple((cpu,) for core in _CORES for cpu in core)
TOPOLOGY = Topology(*[_PACKAGES] * 3, *[_CORES] * 3, _THREADS)
FILE = "given"


def _save(text):
    Path(FILE).write_bytes(text.encode(errors="surrogateescape"))
    return FILE


def _cases(source):
    tables = [read_table(source)]
    check_together(tables)
    cases = [(name, make()) for name, make in islice(expand(tables), 50)]
    assert len({name for name, _ in cases}) == min(tables[0].count, 50), "two share a name"
    assert not any("/" in name or name.startswith(".") for name, _ in cases)


def _journal(text):
    file = io.BytesIO(text.encode(errors="surrogateescape"))
    journal.read_header(file, FILE, "sweep")
    assert all(isinstance(entry, dict) for entry in journal.entries(file))


def _program(text):
    outline = Outline(text.encode(errors="surrogateescape"), "package", True)
    for function in list(outline.functions):
        outline.steps_of(function)


def _in_line(line):
    """The text stands for {} in a word or a variable of the line, or is the content of {file}."""

    def run(text):
        value = _save(text) if "{file}" in line else text.replace("\0", "")
        words = [word.replace("{file}", "{}").replace("{}", value) for word in shlex.split(line)]
        command = words.index("pyrun")
        environ = dict(word.split("=", 1) for word in words[:command])
        invocation = parse([*words[command + 1 :], "prog"], environ)
        if not invocation.meeting:
            request = invocation.spec.placement.replace(topology=TOPOLOGY)
            assert map_job(request, dry_run_nodes(request)).size

    return run


_LINES = {
    "pyrun -hosts a:4 -n 2 -bind-to {}": ["user:0+1,2-3", "core:2", "numa", "hwthread:1"],
    "pyrun -hosts a:4 -n 2 -bind-to core -map-by {}": ["socket:1", "core:2"],
    "pyrun -f {file} -n 5": ["a:2 binding=user:0,1\nb:1 ifhn=b-ib # fast\n"],
    "pyrun -hosts a -n 2 --depth 2 --cpu-bind {}": ["verbose,list:0-1:2,3", "depth", "mask:3:c"],
    "I_MPI_PIN_DOMAIN={} pyrun -hosts a -n 2": ["omp:compact", "2:scatter", "[3,c]", "cache3"],
    "I_MPI_PIN_PROCESSOR_LIST={} pyrun -hosts a -n 2": ["0,2-3", "allcores:map=scatter"],
    "I_MPI_PIN_PROCESSOR_EXCLUDE_LIST={} pyrun -hosts a -n 2": ["0,2-3"],
    "pyrun -H a -n 1 --tune {file}": ['btl = self,sm\n--mca pml ob1\n-x A=b\nhwloc_base_x = "1"'],
    "pyrun -n 8 --wrap {}": ["0,4-7:valgrind '--log-file=a b.{rank}'", "perf record"],
    "pyrun -n 8 --gdb={}": ["0,4-7", "all"],
    "pyrun -n 1 --fetch {} --fetch-limit 1G": ["out/**/*.h5", "[ab]?.log"],
    "pyrun -n 1 --fetch a --fetch-limit {}": ["1.5G", "100MB"],
    "CUDA_VISIBLE_DEVICES={} pyrun -n 1": ["0,1", "GPU-12ab,MIG-3"],
    "pyrun --standalone --tee {}": ["3", "0:1,1:2"],
    "pyrun --standalone --local-ranks-filter {}": ["0,1"],
    "pyrun --standalone --signals-to-handle {}": ["SIGTERM,SIGUSR1"],
    "pyrun --nnodes {} --rdzv-backend c10d --rdzv-endpoint a:1 --rdzv-id x": ["1:4", "2"],
    "pyrun --nnodes 2 --rdzv-backend c10d --rdzv-id x --rdzv-endpoint {}": ["a:29400", "[::1]:9"],
    "pyrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint a --rdzv-conf {}": [
        "join_timeout=60,last_call_timeout=1.5,is_host=1"
    ],
    "SM_HOSTS={} SM_CURRENT_HOST=b pyrun --nproc-per-node 1": ['["a", "b"]'],
    "CLUSTER_SPEC={} pyrun --nproc-per-node 1": [
        '{"cluster": {"workerpool0": ["a:2222"], "workerpool1": ["b:2222"]}, '
        '"task": {"type": "workerpool1", "index": 0}}'
    ],
    "VC_WORKER_HOSTS={} VC_TASK_INDEX=1 HOSTNAME=b pyrun --nproc-per-node 1": ["a.job,b.job"],
}
PARSERS = {
    "table": (
        lambda text: _cases(_save(text)),
        ['mesh,lr\r\na.msh,1e-3\r\n"b,c",2\r\n', "sep=;\na;b\n1;2\n1;2\n", '{"a": 1, "b": "x"}\n'],
    ),
    "values": (lambda text: _cases("a=" + text.replace("\0", "")), ["1..5", "01..10", "x,y/z,x"]),
    "journal": (_journal, ['{"format":"pyrun-journal","version":1,"kind":"sweep"}\n{"case":"a"}']),
    "backtrace": (
        lambda text: read_printed(text.encode(errors="surrogateescape")),
        [
            "[a:12] [ 0] ./solver(smooth+0x1d)[0x55d0c0a011a6]\n",
            "#0  0x7f00aa in ???\n#1  0x401136 in smooth\n\tat solver.f90:7\n",
            'Current thread 0x7f (most recent call first):\n  File "p.py", line 3 in peek\n',
        ],
    ),
    "program": (
        _program,
        [
            "import os, a.b as c\nfrom . import d\nos.environ['A'] = '1'\n"
            "try:\n    import e\nexcept ImportError:\n    pass\n"
            "def f():\n    os.environ.update(B='1')\nif __name__ == '__main__':\n    f()\n"
        ],
    ),
    **{line: (_in_line(line), sound) for line, sound in _LINES.items()},
}


def try_input(name, text):
    with suppress(PyrunError):
        PARSERS[name][0](text)


def _fuzz():
    names = list(PARSERS)

    def one(data):
        if data and data[0] < len(names):
            try_input(names[data[0]], data[1:].decode(errors="surrogateescape"))

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        (corpus := Path(folder, "corpus")).mkdir()
        for number, (_, sound) in enumerate(PARSERS.values()):
            for index, text in enumerate(sound):
                (corpus / f"{number}-{index}").write_bytes(bytes([number]) + text.encode())
        atheris.Setup([*sys.argv, "-timeout=20", str(corpus)], one)
        atheris.Fuzz()


if __name__ == "__main__":
    _fuzz()
