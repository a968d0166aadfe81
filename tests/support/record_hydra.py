"""Records where Hydra and Intel MPI put ranks, for seeded random lines.

    python -m support.record_hydra MPICH/mpiexec.hydra INTEL/mpiexec.hydra > hydra.jsonl

Every host is this machine, behind a stand-in for ssh, with a topology from an XML file.
"""

import hashlib
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .maps import CONFORMANCE

SSH = """#!/bin/sh
while case $1 in -*) true;; *) false;; esac; do shift; done
export NODE=$1; shift; eval exec "$@"
"""
APP = '#!/bin/sh\necho "on $NODE app ${0#*app} cpus $I_MPI_PIN_INFO"\n'
# Threads, cores, and the levels above.
TOPOLOGIES = {
    "p1c4": (4, 4, ["socket"]),
    "p2c4t2": (16, 8, ["socket", "numa"]),
    "p3c2t2": (12, 6, ["socket"]),
    "p2n2l2c2": (16, 16, ["socket", "numa", "l3cache"]),
}


def dealing(rng, _):
    names = rng.choices(["n0", "n1", "n2", "n3"], k=rng.randint(1, 5))
    entries = [name + rng.choice(["", "", ":1", ":2", ":3"]) for name in names]
    args, files = ["-hosts", ",".join(entries)], {}
    if rng.random() < 0.6:
        args, files = ["-f", "hosts"], {"hosts": "\n".join(entries) + "\n"}
    args += rng.choice([[], ["-ppn", str(rng.randint(1, 4))]])
    if rng.random() < 0.2:
        return [*args, "./app0"], files, {}
    args += ["-n", str(rng.randint(1, 14)), "./app0"]
    return args + rng.choice([[], [], [":", "-n", str(rng.randint(1, 6)), "./app1"]]), files, {}


def binding(rng, topology):
    threads, _, levels = TOPOLOGIES[topology]
    cpus = rng.sample(range(threads), 4)
    listed = "user:{}+{},{},{}".format(*cpus)
    word = rng.choice([*levels, "core", "core:2", "core:3", "hwthread", "hwthread:2", "rr", listed])
    args = ["-hosts", "n0,n1", "-ppn", str(rng.randint(1, 5)), "-n", str(rng.randint(1, 14))]
    if rng.random() < 0.2:
        hosts = f"n0:{rng.randint(1, 4)} binding={word}\nn1:2\n"
        return ["-f", "hosts", "-bind-to", "core", "./app0"], {"hosts": hosts}, {}
    if word in ("core", "hwthread", *levels) and rng.random() < 0.6:
        args += ["-map-by", rng.choice(["socket", "core", "core:2"])]
    if rng.random() < 0.2:
        return [*args, "./app0"], {}, {"HYDRA_BINDING": word}
    return [*args, "-bind-to", word, "./app0"], {}, {}


def intel_dealing(rng, _):
    hosts = rng.sample(["n0", "n1", "n2", "n3"], rng.randint(1, 4))
    env, count = {"I_MPI_PIN": "off"}, str(rng.randint(1, 4))
    args = rng.choice([[], ["-n", str(rng.randint(1, 14))]])
    if rng.random() < 0.3:
        text = "".join(f"{host}{rng.choice(['', ':2', ':3'])}\n" for host in hosts)
        return ["-machinefile", "hosts", "-n", "11", "./app0"], {"hosts": text}, env
    if flag := rng.choice([["-ppn", count], ["-perhost", count], ["-grr", count], ["-rr"], []]):
        return ["-hosts", ",".join(hosts), *flag, *args, "./app0"], {}, env
    return ["-hosts", ",".join(hosts), *args, "./app0"], {}, env | {"I_MPI_PERHOST": count}


def intel_pinning(rng, topology):
    _, cores, levels = TOPOLOGIES[topology]
    if rng.random() < 0.15:
        env = {"I_MPI_PIN_PROCESSOR_LIST": rng.choice(["1,3", "0,2"])}
        return ["-hosts", "n0", "-ppn", str(rng.randint(2, 5)), "./app0"], {}, env
    upper = [level.replace("l3cache", "cache3") for level in levels]
    domain = rng.choice([*upper, "auto", "auto", "core", "core", "omp", "omp:compact", "2", "4"])
    env = {"I_MPI_PIN_DOMAIN": domain}
    if domain.startswith("omp"):
        env["OMP_NUM_THREADS"] = rng.choice("24")
    if domain == "core" and (order := rng.choice(["", "compact", "scatter", "spread"])):
        env["I_MPI_PIN_ORDER"] = order
    return ["-hosts", "n0", "-ppn", str(rng.randint(1, cores)), "./app0"], {}, env


def ask(mpiexec, topology, args, files, env):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"ssh": SSH, "app0": APP, "app1": APP, **files}.items():
            Path(folder, name).write_text(text)
            Path(folder, name).chmod(0o755)
        env = env | {
            "PATH": f"{Path(mpiexec).parent}:/usr/bin:/bin",
            "HWLOC_XMLFILE": str(CONFORMANCE / "topologies" / f"{topology}.xml"),
            "HYDRA_TOPO_DEBUG": "1",
        }
        reach = ["-launcher", "ssh", "-launcher-exec", f"{folder}/ssh", "-localhost", "localhost"]
        argv = ["timeout", "-s", "KILL", "30", mpiexec, *reach, "-prepend-rank", *args]
        text = subprocess.check_output(argv, cwd=folder, env=env, text=True, input="")
    masks = dict(re.findall(r"^\[(\d+)\] process \d+ binding: (\d+)", text, re.M))
    ranks = {}
    for rank, host, app, cpus in re.findall(r"^\[(\d+)\] on (\S+) app (\d) cpus (.*)", text, re.M):
        bound = [cpu for cpu, bit in enumerate(masks.get(rank, "")) if bit == "1"]
        bound = bound or sorted(map(int, filter(None, cpus.split(","))))
        ranks[int(rank)] = [host, int(app), bound or None]
    return [ranks[rank] for rank in range(len(ranks))]


def main(hydra, intel):
    rng, seen = random.Random(1), set()
    plan = (hydra, dealing, 70), (hydra, binding, 90), (intel, intel_dealing, 30)
    for mpiexec, family, count in (*plan, (intel, intel_pinning, 110)):
        about = subprocess.check_output([mpiexec, "--version"], text=True)
        version = re.search(r"Version:?\s+([\d.]+)", about)[1]
        for _ in range(count):
            topology = rng.choice(list(TOPOLOGIES))
            args, files, env = family(rng, topology)
            case = {"topology": topology, "args": args, "files": files, "env": env}
            name = f"{family.__name__}-{hashlib.sha256(repr(case).encode()).hexdigest()[:6]}"
            if name not in seen:
                seen.add(name)
                oracle = f"{'Intel MPI' if mpiexec == intel else 'MPICH'} {version}"
                ranks = ask(mpiexec, **case)
                print(json.dumps({"id": name, "oracle": oracle, **case, "ranks": ranks}))


if __name__ == "__main__":
    main(*sys.argv[1:])
