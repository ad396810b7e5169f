"""Prepares a function for the interpreter: decodes its code for this version of Python, and binds its arguments."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from jitcore.interpreter.instructions import DecodedCode
from jitcore.interpreter.versions import INTRINSICS, OPCODES

# The key is the code object's id, since code objects from different files can compare equal.
_decoded: dict[int, DecodedCode] = {}


def decode(code: CodeType) -> DecodedCode:
    """Return the decoded form of a code object, which is cached for as long as that object lives."""
    if id(code) not in _decoded:
        _decoded[id(code)] = DecodedCode(code, OPCODES, INTRINSICS)
        weakref.finalize(code, _decoded.pop, id(code), None).atexit = False
    return _decoded[id(code)]


def unsupported(function: FunctionType) -> str | None:
    """Describe what keeps the interpreter from running a function, or return None if it can run it."""
    if not OPCODES:
        return f"the bytecode of Python {sys.version_info.major}.{sys.version_info.minor}"
    return decode(function.__code__).problem


@cache
def _binder(names: tuple[str, ...], positional_only: int, positional: int, star: bool, star_star: bool) -> CodeType:
    """Return the code of a function that has the given signature and returns its parameters' values as a tuple."""
    slots = [f"a{i}" for i in range(len(names))]
    named = len(names) - star - star_star
    parameters = slots[:positional]
    if positional_only:
        parameters.insert(positional_only, "/")
    if star or named > positional:
        parameters.append(f"*{slots[named]}" if star else "*")
    parameters += slots[positional:named]
    if star_star:
        parameters.append(f"**{slots[-1]}")
    binder: Callable[..., Any] = eval(f"lambda {', '.join(parameters)}: ({''.join(f'{s}, ' for s in slots)})")
    return binder.__code__.replace(co_varnames=names)


def bind(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the value of each of a function's parameters in a call.

    CPython binds them, rather than `inspect.Signature`, so that a wrong call raises exactly CPython's error.
    """
    code = function.__code__
    star, star_star = bool(code.co_flags & inspect.CO_VARARGS), bool(code.co_flags & inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + star + star_star
    if len(args) == count == code.co_argcount and not kwargs:
        return args
    stub = _binder(code.co_varnames[:count], code.co_posonlyargcount, code.co_argcount, star, star_star)
    binder = FunctionType(stub, {}, function.__name__, function.__defaults__)
    binder.__kwdefaults__, binder.__qualname__ = function.__kwdefaults__, function.__qualname__
    return binder(*args, **kwargs)
