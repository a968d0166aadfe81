"""--standby over ssh and in a Slurm allocation."""

from support import standby
from support.programs import shell

DAEMONS = shell("echo $(hostname) $(cut -d' ' -f4 /proc/$PPID/stat)")


def test_later_runs_use_the_daemons_and_a_crashed_host_gets_a_new_one(cluster):
    with standby.standing_by(cluster.pyrun) as kept:
        line = "-H", "node01:1,node02:1", DAEMONS
        first = kept.ok(line).lines
        assert kept.ok(line).lines == first
        cluster.crash("node02")
        cluster.heal("node02")
        again = kept.ok(line).lines
        assert [each.split()[0] for each in again] == ["node01", "node02"]
        assert again != first


def test_they_end_with_their_allocation_and_leave_room_for_srun(slurm):
    line = slurm.pyrun.line(standby.FLAGS, DAEMONS)
    script = shell(f"{line} > first && srun true && {line} > second")
    slurm.pyrun.run("salloc", "--quiet", "-N2", "-n2", script).expect(0)
    first, second = (
        sorted((slurm.pyrun.cwd / name).read_text().splitlines()) for name in ("first", "second")
    )
    assert len(first) == 2
    assert first == second
    slurm.pyrun.until_no_survivors()
