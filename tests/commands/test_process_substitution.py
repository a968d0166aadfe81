"""Ranks open the pipes that the caller's shell has made for their arguments."""

from support.ways import every_way, ways


def bash(pyrun, words):
    return pyrun.run("bash", "-c", f"{pyrun.line('-n', 1)} {words}").expect(0)


@ways("plain", "universe", "standby", "nodes")
def test_a_rank_reads_and_writes_them(pyrun):
    result = bash(pyrun, "dd status=none if=<(echo data) of=>(tr a-z A-Z); wait $!")
    assert (result.stdout, result.stderr) == ("DATA\n", "")


@every_way
def test_a_python_rank_reads_one(pyrun, tmp_path):
    (tmp_path / "show.py").write_text("import sys; print(open(sys.argv[1]).read(), end='')")
    assert bash(pyrun, "show.py <(echo data)").stdout == "data\n"


def test_the_script_itself_may_be_one(pyrun):
    assert bash(pyrun, "python <(echo 'print(6 * 7)')").stdout == "42\n"


def test_a_file_that_the_caller_opened(pyrun, tmp_path):
    (tmp_path / "in").write_text("data\n")
    assert bash(pyrun, "cat /dev/fd/63 /proc/self/fd/7 63<in 7<in").stdout == "data\n" * 2


def test_a_ranks_own_descriptors_are_left_alone(pyrun):
    words = "/dev/fd/1 /dev/fd/3 /dev/fd/x tmp/dev/fd/9/ 'cat /dev/fd/9'"
    assert bash(pyrun, f"echo {words} 9</dev/null").stdout == words.replace("'", "") + "\n"
