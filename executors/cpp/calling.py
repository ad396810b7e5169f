"""Turns the entry point of a C++ library into a builtin function that takes tensors and numbers, with `calling.cpp`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jitcore._torch.guards import DATA_POINTER_FUNCTION
from jitcore.executors.common import background
from jitcore.executors.cpp.toolchain import Toolchain

# The letters for the kinds of argument. The entry point gets a tensor's address, which may be passed in its place.
TENSOR, INTEGER, REAL = "T", "q", "d"
_PYTHON_API = (
    "PyBytes_AsString PyLong_AsLongLong PyFloat_AsDouble PyLong_FromLongLong PyErr_Occurred PyErr_SetString "
    "PyEval_SaveThread PyEval_RestoreThread PyCFunction_NewEx"
)


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _build(tools: Toolchain) -> Callable[[bytes], Callable[..., int]]:
    """Build the library, and return its function that makes a launch function from the bytes that describe it."""
    library = tools.library(Path(__file__).with_suffix(".cpp").read_text(), ("-fexceptions",))
    table = [_address(ctypes.pythonapi[name]) for name in _PYTHON_API.split()]
    table += [DATA_POINTER_FUNCTION, id(RuntimeError), id(int)]
    table.append(object.__basicsize__ - struct.calcsize("P"))  # the class is an object's last field, with any build
    library.initialize(struct.pack(f"{len(table)}P", *table))
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("bind", library))


@cache
def prepare(tools: Toolchain) -> background.Build[Callable[[bytes], Callable[..., int]]]:
    """Start building, in the background, the library that `function` needs."""
    return background.Build(_build, tools)


def function(
    tools: Toolchain, entry: Any, letters: str, threads: int, constants: Sequence[int] = ()
) -> Callable[..., int]:
    """Return a function that calls `int entry(int threads, const void* arguments)` without holding the GIL.

    It takes an argument for each of `letters`. The entry point gets `constants` and then those, in 8 bytes each. If an
    argument is of the wrong kind or is a tensor without memory, the function raises and the entry point is not called.
    """
    header = struct.pack(f"P{3 + len(constants)}q", _address(entry), threads, len(constants), len(letters), *constants)
    return prepare(tools).result()(header + letters.encode())
