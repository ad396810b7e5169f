"""Drops the unused reads of a generated function without loops, and lets its variables share names.

CPython needs an extra instruction for each use of a local after the 256th, and a model has thousands.
"""

from __future__ import annotations

import re
from typing import NamedTuple

# Splits a line at its string literals, attributes and names, of which only the last can equal a variable's name.
_split = re.compile(r"""(b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|\.?\w+)""").split


class Line(NamedTuple):
    text: str
    binds: str = ""  # the variable of a read that has no other purpose
    verbatim: bool = False  # it may use a variable's name for something else, such as a keyword


def tidy(lines: list[Line]) -> list[str]:
    """Return the lines that are needed, with each variable renamed to a name that is free while it lives."""
    last_use: dict[str, int] = {}
    kept: set[str] = set()
    needed = []
    for index, line in reversed(list(enumerate(lines))):
        if not line.binds or line.binds in last_use:
            parts = _split(line.text)
            needed.append((index, line.binds, parts))
            for word in parts[1::2]:
                last_use.setdefault(word, index)
            if line.verbatim:
                kept.update(parts[1::2])
    names: dict[str, str] = {}
    free: list[str] = []
    tidied = []
    for index, binds, parts in reversed(needed):
        if binds and binds not in kept:
            names[binds] = free.pop() if free else f"_{len(names)}"
        tidied.append("".join([names.get(part, part) for part in parts]))
        free += [names.pop(word) for word in parts[1::2] if word in names and last_use[word] == index]
    return tidied
