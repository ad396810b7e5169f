"""Describes the lines of a prologue as data, so that pruning can rewrite them without parsing Python.

A *fact* says that a line is a certain kind of read or test. A line that has a fact runs none of the program's code. A
line without one may do so, and is therefore never moved or dropped.

All strings here are Python source. `variable` is the prologue's variable that a read assigns or that a test is about,
`source` is the expression that is read, and `failure` is an expression that is true if the guard fails.
"""

from __future__ import annotations

from typing import NamedTuple

# What the source of a `DictRead` or a `DictTest` calls its dict. It cannot clash with a variable of the prologue,
# since none of those starts with an underscore.
DICT = "_dict"


class PlainRead(NamedTuple):
    """A read that has to be made in each call. Its `source` may raise in a call for which the prologue would miss."""

    source: str
    variable: str = ""


class DictRead(NamedTuple):
    """A read whose result depends only on the keys of the dict `mapping` and on the identities of its values."""

    mapping: str
    source: str
    key: str = ""  # if set, the cheaper `mapping[key]` reads the same value once the key is known to be present
    variable: str = ""


class CellRead(NamedTuple):
    """A read of one cell of a function's closure. A given function always has the same cells."""

    function: str
    position: int
    variable: str = ""


class PlainTest(NamedTuple):
    """A guard that has to be tested in each call."""

    failure: str


class DictTest(NamedTuple):
    """A guard whose outcome depends only on the keys of the dict `mapping` and on the identities of its values."""

    mapping: str
    failure: str
    holds_if_empty: bool = False  # an empty dict passes; set only if `bool(mapping)` runs none of the program's code


class TypeTest(NamedTuple):
    """A guard on the class of `variable`. If it is `permanent`, the object can never get another class."""

    variable: str
    cls: str
    permanent: bool


class FunctionTest(NamedTuple):
    """A guard on a function's code, which can be replaced, and on its globals, which cannot."""

    variable: str
    code: str
    scope: str


class EmptyTest(NamedTuple):
    """A guard that a builtin container has no items. An earlier guard has tested the container's class."""

    variable: str
    has_weak_references: bool  # the container supports them, so a baseline can watch it


class TensorTest(NamedTuple):
    """A guard on a plain tensor. `guard` is the prologue's name for the `TensorGuard` that tests it."""

    variable: str
    guard: str


class DistinctTest(NamedTuple):
    """A guard that no two of these variables and constants are the same object."""

    names: tuple[str, ...]


Read = PlainRead | DictRead | CellRead
Fact = Read | PlainTest | DictTest | TypeTest | FunctionTest | EmptyTest | TensorTest | DistinctTest
