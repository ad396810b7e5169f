"""Makes the objects that serve as run-time numbers.

The recorder tells a run-time number from an equal constant by its identity, so each must be an object of its own. It
must also have exactly the builtin type, because the program and torch's C++ get to see it. This is hard only for the
ints from -5 to 256, of which CPython hands out one shared object each.
"""

from __future__ import annotations

import ctypes
import marshal
import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_SHARED_INTS = range(-5, 257)
# Any int that has one digit and is not shared.
_UNSHARED_INT = 1 << 14
# The bytes of an int of one digit that hold its sign and its digit. They follow the header that all objects have.
_PAYLOAD_OFFSET = object.__basicsize__
_PAYLOAD_SIZE = int.__basicsize__ + int.__itemsize__ - _PAYLOAD_OFFSET


class _IntSubclass(int):
    """An int that is never shared. Converting one to `int` makes a new object, unless CPython shares that value."""

    __slots__ = ()


class _StrSubclass(str):
    __slots__ = ()


def distinct_copy(value: Any) -> Any:
    """Return a new object with the type and value of a number or a text, or None if there is no way.

    A caller that gets None has to specialize on the value. That happens for the empty string, for one.
    """
    copy = _copy(value)
    return None if copy is _copy(value) else copy


def _copy(value: Any) -> Any:
    """Return a copy of `value`, or a shared object with that value."""
    if type(value) is int:
        return _small_int_copier()(value) if value in _SHARED_INTS else int(_IntSubclass(value))
    if type(value) is str:
        return str.__str__(_StrSubclass(value))
    if type(value) is bytes:
        return b"".join((value, b""))
    if type(value) in (float, complex):
        return marshal.loads(marshal.dumps(value))
    return value.__array__()[()]  # a NumPy scalar


@cache
def _small_int_copier() -> Callable[[int], int]:
    """Return the first way to copy shared ints that works on this Python, or `int`, which gives the shared object."""
    if _copies_all_shared_ints(_unmarshal_small_int):
        return _unmarshal_small_int
    if _has_expected_int_layout() and _copies_all_shared_ints(_overwrite_new_int):
        return _overwrite_new_int
    return int


def _copies_all_shared_ints(copier: Callable[[int], int]) -> bool:
    """Return whether `copier` gives an exact, equal and unshared int for every value that CPython shares."""
    copies = zip(map(copier, _SHARED_INTS), _SHARED_INTS)
    return all(type(copy) is int and copy is not n and copy == n and repr(copy) == repr(n) for copy, n in copies)


def _unmarshal_small_int(value: int) -> int:
    """Load a small int from marshal's format for long ints. Up to Python 3.13, the result is a new object."""
    # Python 3.11 leaves the digit of such a zero uninitialised, and a subclass of int copies it over its `__dict__`.
    if not value and sys.version_info < (3, 12):
        return _overwrite_new_int(0) if _has_expected_int_layout() else 0
    digits = struct.pack("<H", abs(value)) if value else b""
    signed_digit_count = (value > 0) - (value < 0)
    return marshal.loads(b"l" + struct.pack("<i", signed_digit_count) + digits)


def _overwrite_new_int(value: int) -> int:
    """Make a new int of one digit, and overwrite its sign and digit with those of the small int `value`.

    This is jitcore's only write to the memory of a Python object. From Python 3.14 on, every known way to make a small
    int gives the shared object. The write is safe because nothing else refers to the new int yet, and because
    `_has_expected_int_layout` has been checked.
    """
    # The bytes come from an instance of a subclass, since a shared int carries a flag that marks it as immortal.
    copy, template = int(_IntSubclass(_UNSHARED_INT)), _IntSubclass(value)
    ctypes.memmove(id(copy) + _PAYLOAD_OFFSET, id(template) + _PAYLOAD_OFFSET, _PAYLOAD_SIZE)
    return copy


def _has_expected_int_layout() -> bool:
    """Return whether ints are laid out as `_overwrite_new_int` assumes. This function only reads memory."""
    if sys.implementation.name != "cpython":  # elsewhere, an id is not an address
        return False
    template = _IntSubclass(_UNSHARED_INT)
    first, second = int(template), int(template)
    if first is second or first.__sizeof__() != _PAYLOAD_OFFSET + _PAYLOAD_SIZE:
        return False
    # Equal ints must have equal payloads, which rules out pointers, and the payload must end with the digit.
    payloads = {ctypes.string_at(id(number) + _PAYLOAD_OFFSET, _PAYLOAD_SIZE) for number in (template, first, second)}
    return len(payloads) == 1 and payloads.pop().endswith(_UNSHARED_INT.to_bytes(int.__itemsize__, sys.byteorder))
