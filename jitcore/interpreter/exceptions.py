"""Exception state and tracebacks as CPython would have left them."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType, TracebackType
from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Sets what `sys.exception()` reports and what a new exception gets as its context.
set_handled: Callable[[BaseException | None], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)


@lru_cache(maxsize=4096)
def _relocated(file: str, line: int, name: str) -> CodeType:
    code = eval(compile("lambda fn, /, *args, **kwargs: fn(*args, **kwargs)", file, "eval", dont_inherit=True)).__code__
    # One line and no columns for each run of up to eight code units.
    units = len(code.co_code) // 2
    table = b"".join(bytes((0xE8 | min(units - start, 8) - 1, 0)) for start in range(0, units, 8))
    return code.replace(co_filename=file, co_firstlineno=line, co_name=name, co_qualname=name, co_linetable=table)


def caller_at(file: str, line: int, name: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """A function that calls its first argument from a real frame on the given line."""
    return FunctionType(_relocated(file, line, name), namespace)


def blame(error: BaseException, caller: Callable[..., Any] | None, *, again: bool = False) -> None:
    """Replace jitcore's frames at the head of a traceback with one for `caller`'s line."""
    rest = error.__traceback__
    while rest is not None and rest.tb_frame.f_code.co_filename.startswith(_OURS):
        rest = rest.tb_next
    if caller is not None and not again:
        frame = caller(sys._getframe)
        if rest is None or rest.tb_frame.f_code is not frame.f_code:
            rest = TracebackType(rest, frame, frame.f_lasti, frame.f_code.co_firstlineno)
    error.__traceback__ = rest


def matches(error: BaseException, expected: Any) -> bool:
    classes = expected if isinstance(expected, tuple) else (expected,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(cls in type(error).__mro__ for cls in classes)


def split_group(error: BaseException | None, expected: Any) -> tuple[Any, Any]:
    """What an `except*` clause takes, and what it leaves."""
    if error is None:
        return None, None
    if matches(ExceptionGroup("", [Exception()]), expected) and not matches(Exception(), expected):
        raise TypeError("catching ExceptionGroups with except* is not allowed. Use except instead.")
    if matches(error, expected):
        return error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error]), None
    return error.split(expected) if isinstance(error, BaseExceptionGroup) else (None, error)


def _members(error: BaseException) -> list[BaseException]:
    return (
        [m for inner in error.exceptions for m in _members(inner)] if isinstance(error, BaseExceptionGroup) else [error]
    )


def merge_group(original: BaseException, outcomes: list[BaseException | None]) -> BaseException | None:
    """What leaves a `try` with `except*` clauses, given what they raised and left."""
    errors = [error for error in outcomes if error is not None]
    if not isinstance(original, BaseExceptionGroup):
        return errors[0] if errors else None
    known = {id(member) for member in _members(original)}
    new = [e for e in errors if not isinstance(e, BaseExceptionGroup) or any(id(m) not in known for m in _members(e))]
    kept = {id(member) for error in errors if error not in new for member in _members(error)}
    rest = original.subgroup(lambda error: id(error) in kept)
    errors = new if rest is None else [*new, rest]
    return BaseExceptionGroup("", errors) if len(errors) > 1 else errors[0] if errors else None
