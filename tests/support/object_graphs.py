"""Describes everything that can be reached from some Python objects, without running any of their own methods."""

import collections
import enum
import functools
import inspect
import re
import types

import torch

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}", re.IGNORECASE)
_ATOMS = (int, float, complex, bool, bytes, range, types.NoneType, types.NotImplementedType, torch.dtype)
_FIELDS = {
    BaseException: ("args", "__cause__", "__context__", "__suppress_context__"),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    types.FunctionType: ("__qualname__", "__defaults__", "__kwdefaults__", "__closure__"),
    types.CellType: ("cell_contents",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}


MOST_LINES = 20_000


class TooLarge(Exception):
    """There are too many paths to describe. Nesting one tuple twice in the next doubles them."""


def _name(cls):
    return type.__dict__["__qualname__"].__get__(cls)


def _attributes(value, ancestors):
    """Yield the names and values in an object's `__dict__`, its slots, and the fields of its builtin base."""
    for cls in ancestors:
        namespace = type.__dict__["__dict__"].__get__(cls)
        names = [*_FIELDS.get(cls, ()), *namespace.get("__slots__", ()), "__dict__"]
        for name in filter(namespace.__contains__, names):
            if type(namespace[name]) not in (types.MemberDescriptorType, types.GetSetDescriptorType):
                continue
            try:
                field = namespace[name].__get__(value)
            except (AttributeError, ValueError):  # an empty slot or cell
                continue
            yield from dict.items(field) if name == "__dict__" else [(name, field)]


def _items(value, ancestors):
    for cls in ancestors:
        if cls in (dict, collections.OrderedDict):
            return [part for pair in cls.items(value) for part in pair]
        if cls in (list, tuple, set, frozenset, collections.deque):
            return list(cls.__iter__(value))
    return []


def _is_message(cls, args):
    """Return whether an exception's arguments are a sentence from Python or torch, whose wording is no contract."""
    return (
        type(cls) is type
        and cls.__module__ == "builtins"
        and len(args) == 1
        and type(args[0]) is str
        and " " in args[0]
    )


def describe(roots):
    """Return a line for each path from a dict of objects. A mutable object that is met again names its first path."""
    lines, first_paths, storages = [], {}, {}

    def walk(path, value):
        if len(lines) > MOST_LINES:
            raise TooLarge
        cls = type(value)
        if cls is str:
            return lines.append(f"{path} = {_ADDRESS.sub('0x', value)!r}")
        if any(cls is atom for atom in _ATOMS):
            return lines.append(f"{path} = {value!r}")
        ancestors = type.__dict__["__mro__"].__get__(cls)
        if type in ancestors:
            return lines.append(f"{path} is the class {_name(value)}")
        if cls not in (tuple, frozenset, slice, types.MethodType):  # whether two of these are one object is unspecified
            if id(value) in first_paths:
                return lines.append(f"{path} is {first_paths[id(value)][0]}")
            first_paths[id(value)] = path, value
        lines.append(f"{path} is a {_name(cls)}")
        if torch.Tensor in ancestors:
            owner = storages.setdefault(value.untyped_storage().data_ptr(), path) if value.numel() else None
            layout = value.dtype, tuple(value.shape), value.stride(), value.requires_grad
            lines.append(f"{path} = {value.tolist()} {layout} in the memory of {owner}")
        elif enum.Enum in ancestors:
            return walk(f"{path}.value", value._value_)
        elif cls is types.GeneratorType:
            lines.append(f"{path} is {inspect.getgeneratorstate(value)}")
        for base in (int, str):
            if base in ancestors:
                lines.append(f"{path} = {base.__repr__(value)}")
        for n, item in enumerate(_items(value, ancestors)):
            walk(f"{path}[{n}]", item)
        for name, field in _attributes(value, ancestors):
            if name == "args" and _is_message(cls, field):
                continue
            walk(f"{path}.{name}", field)

    for name, root in roots.items():
        walk(name, root)
    return lines


def first_difference(expected, got):
    """Return a text on where two descriptions part, or None if they are equal."""
    if expected == got:
        return None
    n = next((n for n, (want, have) in enumerate(zip(expected, got)) if want != have), min(len(expected), len(got)))
    return f"eager has {expected[n : n + 3]}, compiled has {got[n : n + 3]}"
