"""The directory that holds jitcore's caches."""

import pytest

from jitcore.executors.common import disk


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JITCORE_CACHE_DIR", str(tmp_path))


def test_clearing_removes_every_cache_and_none_of_the_users_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert disk.usage() == (tmp_path, 0)
    for topic in disk.TOPICS:
        disk.write_note(topic, "key", "four")
    assert disk.usage() == (tmp_path, 4 * len(disk.TOPICS))
    disk.clear()
    assert disk.usage() == (tmp_path, 0)
    assert disk.read_note("tuning", "key") is None
    assert (tmp_path / "notes.txt").read_text() == "mine"
