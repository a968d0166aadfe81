"""What a sweep with `--journal JOURNAL` leaves in a Runner's folder."""

import json

JOURNAL = "j.jsonl"


def cases_of(runner, *flags, journal=JOURNAL):
    return json.loads(runner.pyorted("results", journal, "--json", flags).expect(0).stdout)["cases"]


def output_of(runner, case, rank=0):
    return (runner.cwd / "j.out" / case / f"rank.{rank}.stdout").read_text()


def lines_of(runner, name):
    path = runner.cwd / name
    return path.read_text().splitlines() if path.exists() else []


def recorded(path):
    """The cases of a journal's whole lines, in their order, read as the manual describes."""
    names = []
    for line in path.read_bytes().splitlines()[1:] if path.exists() else ():
        try:
            names.append(json.loads(line)["case"])
        except ValueError:
            pass
    return names
