"""Small files that are kept between processes. A damaged or read-only cache costs time, but is never an error."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def directory(topic: str) -> Path:
    """Return the directory for one topic within jitcore's cache. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jitcore"
    return Path(os.environ.get("JITCORE_CACHE_DIR") or default) / topic


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_note(topic: str, key: str) -> str | None:
    """Return the text that `write_note` stored under this key, or None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        return (directory(topic) / digest(key.encode())).read_text()
    return None


def write_note(topic: str, key: str, text: str, *, keep_existing: bool = False) -> None:
    store(directory(topic) / digest(key.encode()), text.encode(), keep_existing=keep_existing)


def store(file: Path, data: bytes, *, keep_existing: bool = False) -> None:
    """Write a file atomically, so that other processes never see part of it. Failures are ignored."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(data)
        try:
            (os.link if keep_existing else os.replace)(draft.name, file)
        finally:
            Path(draft.name).unlink(missing_ok=True)
