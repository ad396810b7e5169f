"""Run-time numbers are told from constants by identity, so each has to be an object of its own."""

from __future__ import annotations

import ctypes
import marshal
import sys
from typing import Any


class _Unshared(int):
    __slots__ = ()


class _Text(str):
    __slots__ = ()


def _distinct_int(value: int) -> int:
    if abs(value) >> sys.int_info.bits_per_digit:
        return int(_Unshared(value))
    # Every way to make a small int gives the shared one, so a new int of one digit is overwritten before anyone has it.
    copy, source, header = int(_Unshared(1 << 14)), _Unshared(value), object.__basicsize__
    ctypes.memmove(id(copy) + header, id(source) + header, int.__basicsize__ + int.__itemsize__ - header)
    return copy


def distinct_copy(value: Any) -> Any:
    """An equal object with an identity of its own, or None where CPython shares them all."""
    if type(value) is int:
        return _distinct_int(value)
    if type(value) is str:
        copy, again = (str.__str__(_Text(value)) for _ in range(2))
    else:
        copy, again = (marshal.loads(marshal.dumps(value)) for _ in range(2))
    return None if copy is again else copy
