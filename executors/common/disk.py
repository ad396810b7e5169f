"""Small files that are kept between processes. A damaged or read-only cache costs time, but is never an error."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from stat import S_IWGRP, S_IWOTH

TOPICS = ("binaries", "cpp", "failures", "traces", "tuning")


def root() -> Path:
    """Return the directory of jitcore's caches. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jitcore"
    return Path(os.environ.get("JITCORE_CACHE_DIR") or default)


def directory(topic: str) -> Path:
    """Return the directory for one of the `TOPICS`. It may not exist yet."""
    assert topic in TOPICS
    return root() / topic


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_note(topic: str, key: str) -> str | None:
    """Return the text that `write_note` stored under this key, or None if it cannot be read."""
    return load(directory(topic) / digest(key.encode())).decode(errors="replace") or None


def write_note(topic: str, key: str, text: str, *, keep_existing: bool = False) -> None:
    store(directory(topic) / digest(key.encode()), text.encode(), keep_existing=keep_existing)


def load(file: Path) -> bytes:
    """Return the contents of a file, or no bytes if it cannot be read or another user could have written it.

    Some of these files are code, so they are trusted only as far as the user's own programs are.
    """
    with contextlib.suppress(OSError), file.open("rb") as opened:
        status = os.fstat(opened.fileno())
        if os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & (S_IWGRP | S_IWOTH)):
            return opened.read()
    return b""


def store(file: Path, data: bytes, *, keep_existing: bool = False) -> None:
    """Write a file that only this user can read. Other processes never see part of it. Failures are ignored."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(data)
        try:
            (os.link if keep_existing else os.replace)(draft.name, file)
        finally:
            Path(draft.name).unlink(missing_ok=True)


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Return the files in a folder, each with its status. Another process may be removing some of them."""
    found = []
    for file in folder.glob("*"):
        with contextlib.suppress(OSError):
            found.append((file, file.lstat()))
    return found


def touch(file: Path) -> None:
    """Mark a file as just used, so that `trim` removes it last."""
    with contextlib.suppress(OSError):
        os.utime(file)


def trim(topic: str, limit: int) -> int:
    """Remove the oldest files of a topic until the rest hold at most `limit` bytes, and return how many those hold."""
    files = sorted(_files(directory(topic)), key=lambda found: -found[1].st_mtime_ns)
    size = sum(status.st_size for _, status in files)
    while size > limit:
        file, status = files.pop()
        size -= status.st_size
        with contextlib.suppress(OSError):
            file.unlink()
    return size


def usage() -> tuple[Path, int]:
    """Return the location of jitcore's caches, and how many bytes they hold."""
    return root(), sum(status.st_size for topic in TOPICS for _, status in _files(directory(topic)))


def clear() -> None:
    """Remove all of jitcore's caches, and nothing else that their directory may hold. Raise OSError if that fails."""
    for topic in TOPICS:
        for file, _ in _files(directory(topic)):
            file.unlink(missing_ok=True)
