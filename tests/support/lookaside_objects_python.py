"""The classes and functions that the arguments in `lookaside_arguments_python` are made of.

Each object keeps its state in `value`, and its hooks note their calls in `LOG`. Those of keys do not, since Python does
not say how often a key is hashed or compared.
"""

# ruff: noqa: F401

import abc
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import io
import itertools
import logging
import math
import operator
import random
import re
import sys
import threading
import types
import typing
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import numpy as np
import torch

LOG = []
SETTINGS = {"flag": False}


def note(hook, result=None):
    LOG.append(hook)
    return result


def take(iterable):
    """Return the first few items, and the class of the exception that ends them early."""
    items = []
    try:
        for item in iterable:
            items.append(item)
            if len(items) == 4:
                break
    except Exception as error:
        items.append(type(error))
    return items


def attempt(fn, *args):
    try:
        return fn(*args)
    except Exception as error:
        return type(error)


def echo(*args, **kwargs):
    return note("echo", (args, kwargs))


def first(*args):
    return note("first", args[0] if args else 0)


def fail(*args):
    raise note("fail", LookupError())


def scaled(x: int, factor=2, *, shift=0):
    return x * factor + shift


def generate(*items):
    for item in items:
        note(("received", (yield note("generate", item))))


def generate_then_fail(*items):
    yield from generate(*items)
    fail()


def hooked(name, base, **results):
    """Return a subclass whose methods note their calls. A result of None stands for what the base class returns."""

    def method(hook, result):
        def run(self, *args, **kwargs):
            note(f"{name}.{hook}")
            return getattr(base, hook)(self, *args, **kwargs) if result is None else result(self, *args, **kwargs)

        return run

    hashing = {"__hash__": base.__hash__} if "__eq__" in results and base is not Box else {}
    return type(name, (base,), {hook: method(hook, result) for hook, result in results.items()} | hashing)


def held(self, *args):
    return self.value


def declined(self, *args):
    return NotImplemented


# Objects that implement a protocol


class Box:
    """An object without hooks."""

    shared = 1

    def __init__(self, value=0):
        self.value = value

    def get(self, *args, **kwargs):
        return self.value, args, kwargs


class Child(Box):
    pass


class Slotted:
    __slots__ = ("value", "other")

    def __init__(self, value):
        self.value = value


class Key(Box):
    def __hash__(self):
        return 1

    def __eq__(self, other):
        return type(other) is Key and self.value == other.value


class Ordered(Box):
    def __lt__(self, other):
        return note("lt", self.value < getattr(other, "value", other))

    def __gt__(self, other):
        return note("gt", self.value > getattr(other, "value", other))

    def __eq__(self, other):
        return note("eq", self.value == getattr(other, "value", other))


class Countdown(Box):
    def __iter__(self):
        return note("iter", self)

    def __next__(self):
        if self.value <= 0:
            raise StopIteration
        self.value -= 1
        return note("next", self.value)


class Disabled(Box):
    __iter__ = __reversed__ = __contains__ = __hash__ = __len__ = __bool__ = __add__ = None

    def __getitem__(self, index):
        return [1][index]


_OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
    "divmod",
]
_FORWARD, _REFLECTED, _IN_PLACE = ([f"__{prefix}{name}__" for name in _OPERATORS] for prefix in ("", "r", "i"))
_COMPARISONS = ["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"]
_UNARY = ["__neg__", "__pos__", "__invert__", "__abs__", "__round__", "__floor__", "__ceil__", "__trunc__"]

Index = hooked("Index", Box, __index__=held)
Int = hooked("Int", Box, __int__=held)
Real = hooked("Real", Box, __float__=held)
Imaginary = hooked("Imaginary", Box, __complex__=held)
Truth = hooked("Truth", Box, __bool__=held)
Sized = hooked("Sized", Box, __len__=held)
Hashed = hooked("Hashed", Box, __hash__=held)
Unary = hooked("Unary", Box, **dict.fromkeys(_UNARY, held))
Text = hooked("Text", Box, __str__=held, __repr__=held, __format__=held)
Shown = hooked("Shown", Box, __repr__=lambda self: f"<{self.value}é>")
Path = hooked("Path", Box, __fspath__=held)
Operand = hooked("Operand", Box, **dict.fromkeys(_FORWARD + _REFLECTED + _COMPARISONS, held))
DerivedOperand = hooked("DerivedOperand", Operand, **dict.fromkeys(_REFLECTED))
Reflected = hooked("Reflected", Box, **dict.fromkeys(_REFLECTED, held))
Declining = hooked("Declining", Box, **dict.fromkeys(_FORWARD + _REFLECTED + _IN_PLACE + _COMPARISONS, declined))
Iterable = hooked("Iterable", Box, __iter__=lambda self: iter(self.value))
BadIterable = hooked("BadIterable", Box, __iter__=held)
Subscripted = hooked("Subscripted", Box, __getitem__=lambda self, at: self.value[at])
Subscripted.__len__ = lambda self: len(self.value)  # CPython may ask for a length as a hint, so this one is silent
Container = hooked("Container", Box, __contains__=held, __setitem__=held, __delitem__=held)
Mapping = hooked("Mapping", Box, keys=lambda self: list(self.value), __getitem__=lambda self, key: self.value[key])
Callable = hooked("Callable", Box, __call__=held)
Writer = hooked("Writer", Box, write=lambda self, text: note(text), flush=held)
Fallback = hooked("Fallback", Box, __getattr__=lambda self, name: name if name == "other" else getattr(0, name))
Watched = hooked("Watched", Box, __getattribute__=None, __setattr__=None, __delattr__=None)
Listed = type("Listed", (Box,), {"__dir__": lambda self: ["b", "a" * self.value]})
Stateful = hooked("Stateful", Box, __getstate__=lambda self: {"value": 7})
Descriptor = hooked("Descriptor", Box, __get__=held, __set_name__=held)
DataDescriptor = hooked("DataDescriptor", Box, __get__=held, __set__=held)


class Described(Box):
    shared = Descriptor(3)
    other = DataDescriptor(4)
    __class__ = property(lambda self: note("class", int))
    failing = property(lambda self: self.absent)
    twice = property(lambda self: note("get", self.value * 2), lambda self, new: note("set"), lambda self: note("del"))
    static = staticmethod(echo)
    bound = classmethod(echo)

    @functools.cached_property
    def cached(self):
        return note("cached", self.value)


# Subclasses of builtins: plain ones, and ones that override what C code may or may not call

Dict, Odict, Default, List, Tuple, Deque, Set, Frozen, Integer, Float, Str, Bytes, Namespace, Partial = (
    type(f"Plain_{base.__name__}", (base,), {})
    for base in (dict, OrderedDict, defaultdict, list, tuple, deque, set, frozenset, int, float, str, bytes)
    + (SimpleNamespace, functools.partial)
)
_READS = {"__getitem__": None, "__contains__": None, "__setitem__": None, "__delitem__": None}
_NINE = {"__iter__": lambda self: iter([9])}
LoudDict, LoudOdict, LoudDefault, LoudList = (
    hooked(f"Loud_{base.__name__}", base, **_READS) for base in (dict, OrderedDict, defaultdict, list)
)
OddDict, OddOdict, OddList, OddTuple, OddDeque, OddSet, OddFrozen = (
    hooked(f"Odd_{base.__name__}", base, **_NINE) for base in (dict, OrderedDict, list, tuple, deque, set, frozenset)
)
BuiltDict, BuiltOdict, BuiltDefault, BuiltDeque = (
    hooked(f"Built_{base.__name__}", base, __init__=None) for base in (dict, OrderedDict, defaultdict, deque)
)
Missing = hooked("Missing", dict, __missing__=lambda self, key: 8)
AddingList = hooked("AddingList", list, __radd__=lambda self, other: 8, __eq__=lambda self, other: True)
OddInt = hooked(
    "OddInt", int, **dict.fromkeys(["__radd__", "__index__", "__int__", "__lt__", "__rmod__"], lambda *_: 1)
)
OddFloat = hooked("OddFloat", float, __float__=lambda self: 0.5, __floor__=lambda self: 8, __rmul__=lambda *_: 8)
OddStr = hooked("OddStr", str, __str__=lambda self: "odd", __repr__=lambda self: "odd", __rmod__=lambda *_: "odd")
LoudError = hooked("LoudError", ValueError, __str__=lambda self: "loud")
LoudGetter = hooked("LoudGetter", property, __init__=None)
Pair = collections.namedtuple("Pair", "value other")


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


# Metaclasses


class Meta(type):
    shared = 5

    def __instancecheck__(cls, obj):
        return note("instancecheck", SETTINGS["flag"])

    def __subclasscheck__(cls, other):
        return note("subclasscheck", [1] if SETTINGS["flag"] else [])

    def __call__(cls, *args):
        return note("call", super().__call__(*args))

    def __getattr__(cls, name):
        return note("getattr", 6) if name == "other" else getattr(0, name)

    def __getitem__(cls, key):
        return note("getitem", key)

    def __len__(cls):
        return note("len", int(SETTINGS["flag"]))

    def __repr__(cls):
        return note("repr", f"meta {SETTINGS['flag']}")


class Hooked(Box, metaclass=Meta):
    pass


class Agreeable(type):
    def __eq__(cls, other):
        return cls is other or other is Child

    __hash__ = type.__hash__


class Equal(Box, metaclass=Agreeable):
    pass


class Abstract(abc.ABC):
    @abc.abstractmethod
    def get(self): ...


class Structural(abc.ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, other):
        return hasattr(other, "get") or NotImplemented


@typing.runtime_checkable
class HasValue(typing.Protocol):
    value: int


class Subscriptable(Box):
    def __class_getitem__(cls, key):
        return note("class_getitem", key)


class Generic(typing.Generic[typing.AnyStr]):
    def __class_getitem__(cls, key):
        return note("class_getitem", SETTINGS["flag"])


class Registering(Box):
    def __init_subclass__(cls, **options):
        note(("init_subclass", options))


class Foreign(Box):
    def __new__(cls, value=0):
        return note("new", Child(value) if value else object.__new__(cls))

    def __init__(self, value=0):
        return note("init", value or None)


Returning = hooked("Returning", Box, __init__=lambda self, value=None: value)


# Long-lived objects

VARIABLE = contextvars.ContextVar("variable", default=3)
KEPT = Box(1)
KEPT_ERROR = OSError(1)
MODULE = types.ModuleType("module")
MODULE.value = 1
MODULE.__getattr__ = lambda name: note("module", 2) if name == "other" else getattr(0, name)
LOGGER = logging.Logger("trial", logging.INFO)
LOGGER.manager = logging.Manager(LOGGER)
LOGGER.manager.loggerDict["trial"] = LOGGER
LOGGER.addHandler(HANDLER := logging.Handler())
HANDLER.emit = lambda record: note(
    (record.levelno, attempt(lambda: record.getMessage()[:]), getattr(record, "value", None))
)


@functools.lru_cache
def remembered(*args, **kwargs):
    return len(args), len(kwargs), *(type(arg).__name__ for arg in args)
