"""Keeps the exception state and tracebacks of interpreted code as CPython would have left them."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Sets the exception that this thread is handling: what `sys.exception()` reports, and what a new exception gets as its
# context. Python code has no way to set that for longer than an `except` block, so this calls CPython's public C API.
set_handled: Callable[[BaseException | None], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)


def restore_handled(error: BaseException | None) -> None:
    """Make `sys.exception()` give `error` again, without copying it from a generator's caller into the generator."""
    set_handled(None)
    if sys.exception() is not error:
        set_handled(error)


@lru_cache(maxsize=4096)
def _relocated(source: str, file: str, line: int, name: str) -> CodeType:
    """Return the code of the lambda in `source`, changed so that it claims to be at the given place."""
    code = eval(compile(source, file, "eval", dont_inherit=True)).__code__
    # Each two-byte entry of the line table covers up to eight code units, and gives them the first line and no columns.
    units = len(code.co_code) // 2
    table = b"".join(bytes((0xE8 | min(units - start, 8) - 1, 0)) for start in range(0, units, 8))
    return code.replace(co_filename=file, co_firstlineno=line, co_name=name, co_qualname=name, co_linetable=table)


def caller_at(file: str, line: int, name: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Return a function that calls its first argument from a real frame with the given file, line, name and globals."""
    return FunctionType(_relocated("lambda fn, /, *args, **kwargs: fn(*args, **kwargs)", file, line, name), namespace)


def _detached_frame(caller: Callable[..., Any], keep_alive: Any) -> FrameType:
    """Return a frame for the line of `caller` that refers to `keep_alive`, and to none of the frames that are running.

    Those hold the arguments of every call, so an exception that was passed to a function would be part of a cycle. The
    frame of a generator that has not started is the only kind that has no caller.
    """
    place = caller.__code__
    code = _relocated("lambda: (yield)", place.co_filename, place.co_firstlineno, place.co_name)
    frame = FunctionType(code, caller.__globals__)().gi_frame
    frame.f_locals["interpreted_frames"] = keep_alive
    return frame


def blame(
    error: BaseException, caller: Callable[..., Any] | None, *, reraised: bool = False, keep_alive: Any = None
) -> None:
    """Replace jitcore's frames at the head of an error's traceback with one frame for the line of `caller`.

    `caller` comes from `caller_at`. No frame is added if it is None, or if the error is only being `reraised`. The new
    frame refers to `keep_alive`, as a real one refers to the program's variables.
    """
    rest = error.__traceback__
    while rest is not None and rest.tb_frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        rest = rest.tb_next
    if caller is not None and not reraised:
        if rest is not None and rest.tb_frame.f_code is caller.__code__:
            rest = rest.tb_next  # the frame of a native call would keep the arguments of that call alive
        frame = _detached_frame(caller, keep_alive)
        rest = TracebackType(rest, frame, frame.f_lasti, frame.f_code.co_firstlineno)
    error.__traceback__ = rest


def is_interrupt(error: BaseException) -> bool:
    """Return whether an exception came from a signal, and so says nothing about the code that it arrived in."""
    if isinstance(error, KeyboardInterrupt):
        return True
    # A signal handler is the one function that is passed the frame which appears to have called it.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in itertools.pairwise(frames):
        if not inner.f_code.co_filename.startswith(_PACKAGE_FOLDER):
            groups = (value if type(value) is tuple else (value,) for value in inner.f_locals.values())
            if any(item is outer for group in groups for item in group):
                return True
    return False


def matches(error: BaseException, expected: Any) -> bool:
    """Return whether an `except` clause for `expected`, a class or a tuple of classes, catches `error`."""
    classes = expected if isinstance(expected, tuple) else (expected,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(type.__subclasscheck__(cls, type(error)) for cls in classes)


def split_group(error: BaseException | None, expected: Any) -> tuple[Any, Any]:
    """Return the part of `error` that an `except*` clause matches, and the rest. Either may be None."""
    if error is None:
        return None, None
    if matches(ExceptionGroup("", [Exception()]), expected) and not matches(Exception(), expected):
        raise TypeError("catching ExceptionGroups with except* is not allowed. Use except instead.")
    if matches(error, expected):
        return error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", (error,)), None
    return error.split(expected) if isinstance(error, BaseExceptionGroup) else (None, error)


def _members(error: BaseException) -> list[BaseException]:
    """Return the exceptions in a group at any depth, without the groups themselves."""
    if isinstance(error, BaseExceptionGroup):
        return [member for inner in error.exceptions for member in _members(inner)]
    return [error]


def _is_part_of(error: BaseException, member_ids: set[int]) -> bool:
    """Return whether `error` is a group that holds only exceptions with these ids."""
    return isinstance(error, BaseExceptionGroup) and all(id(member) in member_ids for member in _members(error))


def merge_group(original: BaseException, outcomes: list[BaseException | None]) -> BaseException | None:
    """Return the exception that propagates from a `try` statement with `except*` clauses, or None.

    `original` is the exception that the body raised. `outcomes` holds what each clause raised, and the unmatched rest.
    """
    errors = [error for error in outcomes if error is not None]
    if not isinstance(original, BaseExceptionGroup):
        return errors[0] if errors else None
    known = {id(member) for member in _members(original)}
    new = [e for e in errors if not _is_part_of(e, known)]
    kept = {id(member) for error in errors if error not in new for member in _members(error)}
    rest = original.subgroup(lambda error: id(error) in kept)
    errors = new if rest is None else [*new, rest]
    if len(errors) > 1:
        return BaseExceptionGroup("", errors)
    return errors[0] if errors else None
