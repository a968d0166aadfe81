"""The failure report's remedies for what a framework says of how it was launched."""

import pytest

from support.programs import shell

LIGHTNING = (
    "ValueError: You set `devices=8` and `num_nodes=1` in Lightning, but the product (8 * 1) "
    "does not match the world size (1)."
)


@pytest.mark.parametrize(
    ("flags", "words", "remedy"),
    [
        (["--gpus-per-rank", 1], "CUDA error: invalid device ordinal", "--gpus-per-node N"),
        ([], "SO_ERROR: Connection refused, remote=[127.0.1.1]:6041$1", "/etc/hosts"),
        ([], LIGHTNING, "--nproc-per-node DEVICES"),
    ],
)
def test_a_ranks_last_words_get_a_remedy(pyrun, flags, words, remedy):
    program = shell('echo "$1" >&2; exit 1', words)
    pyrun("-n", 1, flags, program, env={"CUDA_VISIBLE_DEVICES": "0"}).expect(1, remedy)
