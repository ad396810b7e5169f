"""Reduces the number of local variables in a generated function that has no loops.

CPython needs an extra instruction for each use of a local after the 256th, and a model's prologue has thousands. So
reads whose results are unused are dropped, and variables whose lifetimes do not overlap share a name.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

# Splits a line so that the odd-numbered parts are its string literals, attributes and names. A literal keeps its quotes
# and an attribute keeps its dot, so only a name can equal the name of a variable.
_split = re.compile(r"""(b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|\.?\w+)""").split


class Line(NamedTuple):
    """One line of the function."""

    text: str
    binds: str = ""  # the variable that the line assigns, if the line has no other purpose
    verbatim: bool = False  # its words must not be renamed, since one may be a keyword that looks like a variable


def words_in(source: str) -> list[str]:
    """Return the names, attributes and string literals in some source."""
    return _split(source)[1::2]


def renamed(source: str, new_names: Mapping[str, str]) -> str:
    """Return generated source with other names for some variables. A name just before `=` is a keyword, and stays."""
    parts = _split(source)
    for n in range(1, len(parts), 2):
        if parts[n] in new_names and not parts[n + 1].startswith("="):
            parts[n] = new_names[parts[n]]
    return "".join(parts)


def compact_locals(lines: list[Line]) -> list[str]:
    """Return the lines that are needed, with each variable renamed to a name that is free while it lives."""
    live_lines, last_use = _drop_unused_reads(lines)
    fixed = {word for index, parts in live_lines if lines[index].verbatim for word in parts[1::2]}
    new_names: dict[str, str] = {}  # of the variables that are live
    free_names: list[str] = []
    result = []
    for index, parts in live_lines:
        if (variable := lines[index].binds) and variable not in fixed:
            new_names[variable] = free_names.pop() if free_names else f"_{len(new_names)}"
        result.append("".join([new_names.get(part, part) for part in parts]))
        free_names += [new_names.pop(word) for word in parts[1::2] if word in new_names and last_use[word] == index]
    return result


def _drop_unused_reads(lines: list[Line]) -> tuple[list[tuple[int, list[str]]], dict[str, int]]:
    """Return the index and the parts of each line that is needed, and the index of each word's last line."""
    live_lines = []
    last_use: dict[str, int] = {}
    for index, line in reversed(list(enumerate(lines))):
        if not line.binds or line.binds in last_use:
            parts = _split(line.text)
            live_lines.append((index, parts))
            for word in parts[1::2]:
                last_use.setdefault(word, index)
    return live_lines[::-1], last_use
