"""What the lines of a prologue do, as data.

A line with a fact runs none of the program's code. A line without one may, and is never moved or dropped.
"""

from __future__ import annotations

from typing import NamedTuple

# The name of the dict in the source of a `DictRead` or a `DictTest`. No name of a script starts with an underscore.
DICT = "_dict"


class PlainRead(NamedTuple):
    """A read that has to be made in each call. Its `source` may raise where the prologue's would lead to a miss."""

    source: str
    variable: str = ""


class DictRead(NamedTuple):
    """A read whose result depends only on the keys of one dict and the identities of its values."""

    mapping: str
    source: str
    key: str = ""  # set if a subscript, which is cheaper, reads the value once the key is known to be present
    variable: str = ""


class CellRead(NamedTuple):
    """A read of one cell of a function's closure, which never changes for that function."""

    function: str
    position: int
    variable: str = ""


class PlainTest(NamedTuple):
    """A guard that has to be tested in each call."""

    failure: str


class DictTest(NamedTuple):
    """A guard whose outcome depends only on the keys of one dict and the identities of its values."""

    mapping: str
    failure: str
    holds_if_empty: bool = False  # set only where the dict's truth runs none of the program's code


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
    """A guard that a container, of a builtin class that is already guarded, has no items."""

    variable: str
    has_weak_references: bool


class TensorTest(NamedTuple):
    """A guard on a plain tensor, by the `TensorGuard` that the script calls `guard`."""

    variable: str
    guard: str


class DistinctTest(NamedTuple):
    """A guard that no two of these variables and constants are the same object."""

    names: tuple[str, ...]


Read = PlainRead | DictRead | CellRead
Fact = Read | PlainTest | DictTest | TypeTest | FunctionTest | EmptyTest | TensorTest | DistinctTest
