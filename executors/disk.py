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
    with contextlib.suppress(OSError):
        (folder := directory(topic)).mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
            draft.write(text)
        os.replace(draft.name, folder / digest(key.encode()))  # whole or not at all, for other processes
