"""The same lines under torchrun and pyrun give the same arguments, variables, output and files."""

import json
import re
import shlex
import socket
import subprocess
import sys

import pytest
from packaging.version import Version

from support.needs import need
from support.programs import script
from support.runner import BIN

PATIENCE = 120
WORKER = """
import json, os, sys, time
env = dict(os.environ)
rank, attempt = env["RANK"], env["TORCHELASTIC_RESTART_COUNT"]
with open(env["TORCHELASTIC_ERROR_FILE"], "w") as file:
    file.write("{}")
with open(f"seen.{attempt}.{rank}", "w") as file:
    json.dump({"argv": sys.argv[1:], "env": env}, file)
for stream in sys.stdout, sys.stderr:
    stream.write(f"said by {rank}: apple\\nsaid by {rank}: a,b\\nsaid by {rank}: plum\\n")
    stream.flush()
if int(attempt) < int(env["TORCHELASTIC_MAX_RESTARTS"]):
    os.remove(env["TORCHELASTIC_ERROR_FILE"])
    open(f"done.{attempt}.{rank}", "w").close()
    while not all(os.path.exists(f"done.{attempt}.{n}") for n in range(int(env["WORLD_SIZE"]))):
        time.sleep(0.05)
    if rank == "0":
        sys.exit(1)
    time.sleep(600)
"""
LINES = [
    "fit.py --lr 3 -n 2 : x --device=${local_rank}",
    "--standalone --nproc_per_node=2 --log_dir logs --tee 3 --local_ranks_filter 1 --role w fit.py",
    "--nproc-per-node 3 --log-dir logs -t 0:1,2:3 -r 1:2 --duplicate-stdout-filters apple,a,,b "
    "--duplicate-stderr-filters plum --logs-specs default --event-log-handler null -m fit",
    "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id mine "
    "--local-addr 127.0.0.1 --max-restarts 1 --log-dir logs -r 3 --shutdown-timeout 5 fit.py",
    "PYTHON_EXEC=../python CUDA_VISIBLE_DEVICES=5,3 OMP_NUM_THREADS=3 --nproc-per-node 2 "
    "--virtual-local-rank --master-addr 127.0.0.1 --master-port PORT "
    "--signals-to-handle SIGTERM,SIGUSR1 fit",
    "-m torch.distributed.launch --nproc_per_node 2 fit.py --lr 3",
    "PET_NPROC_PER_NODE=2 PET_TEE=1 PET_LOG_DIR=logs PET_ROLE=r PET_RUN_PATH=1 PYTHON_EXEC=false "
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE=${role_name}/${rank}/${local_rank}> --no-python fit.py",
]
# Those that a launcher or its Python adds for its own ends. Only torchrun serves a store.
NOT_COMPARED = ("TORCHELASTIC_USE_AGENT_STORE", "KMP_", "TORCHINDUCTOR_", "LC_CTYPE")
RANKS_LINE = r"(?m)^\S*said by.*"  # Not as a failure report quotes it.
UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def without_chance(text):
    return re.sub(r"(logs/\w+?)_\w{8}/", r"\1_*/", re.sub(UUID, "UUID", text))


def outcome(runner, command, line, folder):
    """What the user and the ranks see of a run."""
    folder.mkdir()
    for name in "fit.py", "fit":
        (folder / name).write_text(WORKER)
    port, env = free_port(), {"PWD": folder}
    words = shlex.split(line.replace("PORT", port))
    while re.match(r"[A-Z_]+=", words[0]):
        name, _, env[name] = words.pop(0).partition("=")
    result = runner.run(command, words, env=env, cwd=folder, timeout=PATIENCE).expect(0)

    def plain(name, value):
        if name == "MASTER_PORT":
            return "as given" if value == port else "chosen"
        if name == "MASTER_ADDR" and "-addr" not in line:
            return "chosen"
        if name == "TORCHELASTIC_ERROR_FILE" and "logs" not in line:
            return "temporary"
        return without_chance(value.replace(str(folder), "."))

    seen = {path.name: json.loads(path.read_text()) for path in folder.glob("seen.*")}
    return {
        "arguments": {who: each["argv"] for who, each in seen.items()},
        "variables": {
            (who, name): plain(name, value)
            for who, each in seen.items()
            for name, value in each["env"].items()
            if not name.startswith(NOT_COMPARED)
        },
        "stdout": result.lines,
        "stderr": sorted(re.findall(RANKS_LINE, result.stderr)),
        "files": {
            without_chance(f"{path.relative_to(folder)}/"): path.is_file()
            and sorted(path.read_text().splitlines())
            for path in folder.glob("logs/**/*")
        },
    }


@pytest.fixture(scope="module")
def recent_torch(torch_python):
    """Before 2.13, torchrun lacks some options, and calls a run without an id "none"."""
    code = "from importlib.metadata import version; print(version('torch'))"
    release = subprocess.check_output([torch_python, "-c", code], text=True)
    need(Version(release) >= Version("2.13"), "conda-forge has no PyTorch 2.13 for this Python")


@pytest.mark.usefixtures("recent_torch")
@pytest.mark.parametrize("line", LINES)
def test_a_line_means_the_same(pyrun, torch_python, tmp_path, line):
    script(tmp_path / "python", f'WRAPPED=yes exec {sys.executable} "$@"')
    real, stand_in = torch_python.resolve().with_name("torchrun"), tmp_path / "torchrun"
    stand_in.symlink_to(BIN / "pyrun")
    if line.startswith("-m"):
        real, stand_in = torch_python, BIN / "pyrun"
    theirs = outcome(pyrun, real, line, tmp_path / "theirs")
    ours = outcome(pyrun, stand_in, line, tmp_path / "ours")
    assert theirs["arguments"]
    # Our ranks also get the variables of MPI libraries, but not one that torchrun leaves unset.
    compared = {name for _, name in theirs["variables"]} | {"OMP_NUM_THREADS", "WRAPPED"}
    ours["variables"] = {key: text for key, text in ours["variables"].items() if key[1] in compared}
    for aspect in theirs:
        assert ours[aspect] == theirs[aspect], aspect
