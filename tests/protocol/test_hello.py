"""The hello is all that two releases are sure to understand of each other. It never changes."""

import pytest

from pyrun.protocol.frames import FrameReader, encode
from pyrun.protocol.hello import Hello, OtherProtocolError, check_hello

FIRST_RELEASES = b"\x00\x00\x00\x14\x00\x00\x00\x00\x93\xabhello.Hello\x01\xa50.1.0"


def test_a_hello_has_the_bytes_that_the_first_release_sent():
    assert b"".join(encode(Hello(1, "0.1.0"))) == FIRST_RELEASES


def test_the_first_releases_hello_is_understood_and_refused():
    [hello] = FrameReader().feed(FIRST_RELEASES)
    with pytest.raises(OtherProtocolError, match=r"0\.1\.0 \(protocol 1\).*pyorted stop work"):
        check_hello(hello, "the head of work")
