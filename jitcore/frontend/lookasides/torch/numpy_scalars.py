"""Turns the run-time NumPy scalars among an op's arguments into Python numbers, of which lowering can make symbols.

Torch's argument parser reads a NumPy scalar as the Python number of the same value. A scalar that is not converted
stays a NumPy scalar in the trace, and its op runs unfused.
"""

from __future__ import annotations

import types
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.ir.values import leaves, map_leaves

# These take a tensor's dtype from the type of the scalar.
_CONSTRUCTORS = frozenset(("tensor", "as_tensor", "asarray", "new_tensor", "new"))
# These refuse the narrower floats, and take a list of unsigned bytes for a mask.
_SUBSCRIPTS = frozenset(("getitem", "setitem", "__getitem__", "__setitem__"))


def _is_run_time(rec: PythonContext, leaf: Any) -> bool:
    return kinds.is_numpy_scalar(leaf) and rec.builder.known(leaf) is not None


def are_among(rec: PythonContext, arguments: Any) -> bool:
    """Return whether any leaf of an op's unpacked arguments is a run-time NumPy scalar."""
    return any(_is_run_time(rec, leaf) for leaf in leaves(arguments))


def as_python_numbers(rec: PythonContext, fn: Any, arguments: Any) -> Any:
    """Return the arguments with each run-time NumPy scalar converted that `fn` cannot tell from a Python number."""
    if type(fn) not in (types.BuiltinFunctionType, *kinds.C_INSTANCE_METHODS) or fn.__name__ in _CONSTRUCTORS:
        return arguments

    def convert(leaf: Any) -> Any:
        if not _is_run_time(rec, leaf):
            return leaf
        kind = leaf.dtype.kind
        if kind == "u" or (kind == "f" and fn.__name__ in _SUBSCRIPTS and not isinstance(leaf, float)):
            return leaf
        return data.call_pure(rec, float if kind == "f" else int, leaf)

    return map_leaves(convert, arguments)
