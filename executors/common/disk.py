"""Small notes kept between processes. A damaged or read-only cache only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def directory(topic: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jitcore"
    return Path(os.environ.get("JITCORE_CACHE_DIR") or default) / topic


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def recall(topic: str, key: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return (directory(topic) / digest(key.encode())).read_text()
    return None


def remember(topic: str, key: str, text: str) -> None:
    store(directory(topic) / digest(key.encode()), text.encode())


def store(file: Path, data: bytes) -> None:
    """Whole or not at all, for other processes."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(data)
        os.replace(draft.name, file)
