"""The user's secret, as it is stored."""

import os

import pytest

from pyrun.protocol import secret
from pyrun.protocol.errors import AccessError
from support.needs import need


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "pyrun/secret"


def test_version_1_stays_readable(file):
    secret.load()
    file.write_text(f"pyrun-secret 1 {'07' * 32}\n")
    assert secret.load() == b"\7" * 32


def test_the_loser_of_a_race_takes_the_winners_secret(file, monkeypatch):
    winners = secret.load()
    monkeypatch.setattr(os.path, "exists", lambda _: False)  # As NFS's cache may answer.
    assert secret.load() == winners
    assert list(file.parent.iterdir()) == [file]


def test_another_users_secret_is_refused(file):
    need(os.geteuid() == 0, "only root can give a file away")
    secret.load()
    os.chown(file, 65534, 65534)
    with pytest.raises(AccessError, match="another user"):
        secret.load()
