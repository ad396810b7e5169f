"""The files of the cache of traces. Each holds a checksum of its key and its contents, and then the contents."""

from __future__ import annotations

import contextlib
import os

from jitcore.executors.common import disk

_TOPIC, _LIMIT_VARIABLE, _DEFAULT_LIMIT = "traces", "JITCORE_TRACE_CACHE_MB", "1024"
_TRIMS = 16  # how often a process measures the cache while it writes as much as the limit
_room = 0  # the bytes that this process may write before it measures the cache again


def limit() -> int:
    """Return how many bytes the cache may hold. If that is 0, it is neither read nor written."""
    setting = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT
    with contextlib.suppress(ValueError, OverflowError):
        if (size := int(float(setting) * 2**20)) >= 0:
            return size
    raise ValueError(f"{_LIMIT_VARIABLE} must be a number of MiB, or 0 to turn the cache off, not {setting!r}")


def _checksum(key: str, contents: bytes) -> str:
    return disk.digest(key.encode() + contents)


def read(key: str) -> tuple[bytes, str] | None:
    """Return what was written under a key and its checksum, or None if no sound file of this user's holds it."""
    file = disk.directory(_TOPIC) / key
    header, _, contents = disk.load(file).partition(b"\n")
    if header != (checksum := _checksum(key, contents)).encode():
        return None
    disk.touch(file)
    return contents, checksum


def write(key: str, contents: bytes) -> str:
    """Store some contents under a key if they fit in the cache, and return their checksum."""
    global _room
    checksum, most = _checksum(key, contents), limit()
    if len(data := b"%s\n%s" % (checksum.encode(), contents)) <= most:
        disk.store(disk.directory(_TOPIC) / key, data)
        if (_room := min(_room, most // _TRIMS) - len(data)) < 0:
            _room = most - disk.trim(_TOPIC, most)
    return checksum
