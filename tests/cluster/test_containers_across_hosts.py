"""An image's MPI libraries on real hosts."""

import json

from support.images import apptainer, bwrap, checks, closing_runtime
from support.mpi_checks import QUICK, sum_of
from support.programs import script

HOSTS = ["-H", "node01:2,node02:1"]


def test_open_mpi_with_a_remapped_uid(cluster, openmpi):
    runtime = bwrap("--unshare-user", "--uid", 1234)
    result = cluster.pyrun.ok(HOSTS, runtime, checks(openmpi), "allreduce", env=QUICK)
    assert result.stdout == sum_of(3)


def test_mpich_without_descriptors(cluster, mpich, tmp_path):
    result = cluster.pyrun.ok(HOSTS, closing_runtime(tmp_path), checks(mpich), "allreduce")
    assert result.stdout == sum_of(3)


def test_apptainer_over_ssh(cluster, mpi):
    result = cluster.pyrun.ok(HOSTS, apptainer("--sharens"), checks(mpi), "allreduce", env=QUICK)
    assert result.stdout == sum_of(3)


def test_apptainer_under_slurm(slurm, mpi):
    pyrun = slurm.pyrun.under("salloc", "--quiet", "-N2", "--ntasks-per-node=1")
    assert pyrun.ok(apptainer(), checks(mpi), "allreduce", env=QUICK).stdout == sum_of(2)


def test_check_names_the_hosts_whose_image_is_missing_or_another(cluster, tmp_path):
    runtime = script(tmp_path / "apptainer", 'shift 2; exec "$@"')
    for host, text in ("node01", "new"), ("node02", "new"), ("node03", "old"):
        cluster.change(host, f"echo {text} >/run/image.sif", "rm /run/image.sif")
    job = [runtime, "exec", "/run/image.sif", "true"]
    result = cluster.one_rank_each(4)("--check", "--json", job).expect(125)
    failed = [each for each in json.loads(result.stdout)["findings"] if each["verdict"] == "failed"]
    assert {each["hosts"][0]: "differs" in each["text"] for each in failed} == {
        "node03": True,
        "node04": False,
    }


def test_apptainer_sees_shipped_files_from_any_directory(cluster):
    """The scratch folder is in /run here, which Apptainer does not bind."""
    (cluster.pyrun.cwd / "input").write_text("42\n")
    program = "/bin/sh", "-c", 'read -r line <"$0"; echo $line', "input"
    result = cluster.pyrun.ok(HOSTS, "--ship", "input", apptainer(), program)
    assert result.stdout == "42\n" * 3
