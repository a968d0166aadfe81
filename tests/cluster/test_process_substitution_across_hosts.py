"""A pipe that the caller's shell has made exists on the caller's host alone."""


def test_ranks_elsewhere_are_told_why_they_cannot_open_it(cluster):
    pyrun = cluster.pyrun
    line = pyrun.line("-H", "head,node01", "--keep-going", "cat")
    result = pyrun.run("bash", "-c", f"{line} <(echo data)")
    assert result.expect(1, "node01", "exists only on head", "--ship").stdout == "data\n"
