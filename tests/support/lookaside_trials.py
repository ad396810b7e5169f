"""Runs a callable that has a lookaside in a random program, in eager and jitted, and compares the two.

A `Table` says what to call each callable with. Its calls are source text, in which each `$name` stands for an
expression that is drawn from the pool of that name. `$self` draws from the pool that is named after the class that
defines the method. The text may also use these names:

- `fn`, the callable;
- `n`, a small int that changes between calls, and `t`, which is `torch.tensor(n)`;
- the globals of the table's module of objects, which is run again for each trial, so that its classes may be changed;
- `undo`, an `ExitStack` that is closed after the trial.

Each argument is made either inside the program or before the call. Between calls, the latter kind is kept, made again,
changed in place or drawn again. A trial compares the result, the class of the exception, the state of the arguments,
the list `LOG` to which the objects' hooks append, and all warnings and output.
"""

import contextlib
import functools
import importlib.util
import io
import random
import re
import sys
import textwrap
import types
import warnings
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import oracle
import torch

import jitcore
from jitcore.frontend import kinds
from jitcore.frontend.lookasides import registry

# The value of `n` in each call. The state changes only when `n` does, so that each repeated value can be a hit.
STEPS = (0, 0, 1, 1, 2, 0)
_PLACEHOLDER = re.compile(r"\$(\w+)")
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


class Row:
    """Callables, and the calls that suit all of them.

    The last line of a call is an expression for its result, and any lines before it are statements. `changes` holds
    statements that may run between calls. A trial of a row that is not `catching` lets no exception through a handler
    of the program, for lookasides that behave differently under one. `setup` is a statement that runs first.
    """

    def __init__(self, callables, *calls, changes=(), catching=True, setup=""):
        self.callables = list(callables) if isinstance(callables, (list, tuple)) else [callables]
        self.calls, self.changes, self.catching, self.setup = calls, changes, catching, setup


@dataclass
class Table:
    objects: str  # the name of the module of objects, which has to define a list `LOG`
    pools: dict  # for each name, a list of expressions, which may hold placeholders themselves
    rows: list


class Step(NamedTuple):
    n: int
    statements: list  # these run before the call, and bind or change the arguments


@dataclass
class Trial:
    """One program that calls `fn`, and the calls to make of it."""

    table: Table
    fn: object
    source: str
    parameters: list
    steps: list
    reached: bool = False  # whether the recorder has entered the lookaside of `fn`
    hits: int = 0

    def __str__(self):
        steps = (f"n = {step.n}; {'; '.join([*step.statements, 'program(...)'])}" for step in self.steps)
        return "\n".join([f"fn = {self.fn!r}", self.source, *steps])


# Drawing a trial


def _pool(table, fn, name):
    return table.pools[fn.__objclass__.__name__ if name == "self" else name]


def _draw(table, fn, name, rng):
    """Return an expression from the pool `name`, without placeholders."""
    return _PLACEHOLDER.sub(lambda inner: f"({_draw(table, fn, inner[1], rng)})", rng.choice(_pool(table, fn, name)))


def draw_trial(table, row, fn, seed):
    """Return a trial of `fn`. Successive seeds go through the row's calls in turn."""
    rng = random.Random(f"{seed} {getattr(fn, '__qualname__', '')} {row.calls[0]}")
    older, new = {}, {}

    def add_argument(placeholder):
        name = f"a{len(older) + len(new)}"
        (older if rng.random() < 0.6 else new)[name] = placeholder[1], _draw(table, fn, placeholder[1], rng)
        return name

    call = row.calls[(seed + row.callables.index(fn)) % len(row.calls)]
    *statements, result = _PLACEHOLDER.sub(add_argument, textwrap.dedent(call).strip()).splitlines()
    body = [*statements, f"result = {result}"]
    if row.catching and rng.random() < 0.8:  # a call that raises is not cached
        body = ["try:", *(f"    {line}" for line in body), "except Exception as error:", "    result = type(error)"]
    returned = ["result", *(name for name in new if rng.random() < 0.5)]
    lines = [*(f"{name} = {text}" for name, (_, text) in new.items()), *body, f"return [{', '.join(returned)}]"]
    parameters = ["n", "t", *older]
    source = "\n    ".join([f"def program({', '.join(parameters)}):", *lines])
    return Trial(table, fn, source, parameters, _draw_steps(table, row, fn, older, rng))


def _draw_steps(table, row, fn, older, rng):
    steps = []
    for n in STEPS:
        statements = [row.setup] if row.setup and not steps else []
        is_new_state = bool(steps) and n != steps[-1].n
        for name, (pool, text) in older.items():
            action = rng.choice(("keep", "make", "change", "change", "draw") if is_new_state else ("keep", "make"))
            if not steps or action == "make":
                statements.append(f"{name} = {text}")
            elif action == "change":
                statements.append(f"change({name}, n)")
            elif action == "draw":
                older[name] = pool, _draw(table, fn, pool, rng)
                statements.append(f"{name} = {older[name][1]}")
        if is_new_state and row.changes and rng.random() < 0.6:
            statements.append(rng.choice(row.changes))
        steps.append(Step(n, statements))
    return steps


def change(obj, n):
    """Change an object in place, without running its hooks. Its items and its attribute `value` are its state."""
    base = kinds.container_base(obj)
    if kinds.is_tensor(obj):
        if obj.dtype is not torch.bool and obj.is_contiguous() and not obj.is_inference():
            obj.data.add_(1)
    elif base in (list, deque) and (n == 1 or not base.__len__(obj)):
        base.append(obj, n)
    elif base in (list, deque):
        base.__setitem__(obj, 0, n + 3)
    elif base is set:
        set.symmetric_difference_update(obj, {n})
    elif kinds.is_a(obj, dict):
        base.__setitem__(obj, next(base.__iter__(obj), n) if n == 1 else n, n + 5)
    elif base is tuple:
        for item in kinds.contents(obj):
            change(item, n)
    elif "value" in (held := _fields(obj)):
        if type(held["value"]) in (int, float):
            object.__setattr__(obj, "value", held["value"] + 1)
        else:
            change(held["value"], n)


# Observing


def _fields(obj):
    """Return what an instance holds in its `__dict__` and its `__slots__`."""
    if kinds.is_singleton(obj) or kinds.is_a(obj, (types.MethodType, io.IOBase)):
        return {}
    members = [member for cls in type(obj).__mro__ if "__slots__" in vars(cls) for member in vars(cls).values()]
    slots = {m.__name__: kinds.slot_value(m, obj) for m in members if type(m) is types.MemberDescriptorType}
    with contextlib.suppress(AttributeError):
        return {**slots, **object.__getattribute__(obj, "__dict__")}
    return slots


def describe(obj, seen):
    """Return the state of an object as nested lists of text and tensors, without running its hooks.

    `seen` holds the mutable objects so far, so that the description also shows which of them are the same.
    """
    cls = type(obj)
    if kinds.is_tensor(obj):
        return [obj, obj.grad if obj.is_leaf else None]
    if cls in kinds.ATOMS or kinds.is_foreign_value(obj):
        return _ADDRESS.sub("address", f"{cls.__name__} {obj!r}")
    if kinds.is_a(obj, type):
        return f"class {type.__getattribute__(obj, '__name__')}"
    if cls not in (tuple, frozenset, slice, torch.Size, types.MethodType, *kinds.C_BOUND):
        if id(obj) in seen:
            return f"object {list(seen).index(id(obj))}"
        seen[id(obj)] = obj
    return [cls.__name__, [describe(part, seen) for part in (*_builtin_parts(obj), *_fields(obj).items())]]


def _builtin_parts(obj):
    """Return the part of an object's state that its builtin base class holds."""
    if (base := kinds.builtin_base(type(obj))) in kinds.SCALARS:
        return base.__getnewargs__(obj)
    if kinds.is_a(obj, (set, frozenset)):
        return sorted(kinds.contents(obj), key=lambda item: str(describe(item, {})))
    if kinds.is_a(obj, io.StringIO):
        return [obj.getvalue()]
    parts = []
    if kinds.container_base(obj):
        parts = list(held.items() if type(held := kinds.contents(obj)) is dict else held)
    names = "start stop step maxlen default_factory args func keywords fget fset __func__ __name__"
    fields = (getattr(base, name, None) for name in names.split())
    return parts + [kinds.slot_value(each, obj) for each in fields if type(each) in kinds.C_SLOTS]


@functools.cache
def _code_of(module):
    return importlib.util.find_spec(module).loader.get_code(module)


def _observe(trial, jit):
    """Run a trial with the program wrapped by `jit`. Return that wrapper, and a snapshot for each call."""
    module = types.ModuleType(trial.table.objects)
    code, scope, snapshots = _code_of(module.__name__), vars(module), []
    with contextlib.ExitStack() as undo:
        undo.callback(sys.modules.pop, module.__name__)
        sys.modules[module.__name__] = module
        exec(code, scope)
        scope.update(fn=trial.fn, change=change, undo=undo)
        exec(trial.source, scope)
        program = jit(scope["program"])
        output = undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        caught = undo.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", jitcore.FallbackWarning)
        torch.default_generator.manual_seed(0)
        random.seed(0)
        for step in trial.steps:
            scope.update(n=step.n, t=torch.tensor(step.n))
            exec("\n".join(step.statements), scope)
            args = [scope[name] for name in trial.parameters]
            scope["LOG"].clear()
            caught.clear()
            try:
                result = program(*args)
            except Exception as error:
                result = ["raised", type(error)]
            warned = [(each.category, each.message.args) for each in caught if each.filename == "<string>"]
            parts = {"arguments": args, "result": result, "log": scope["LOG"], "warnings": warned}
            seen = {}
            described = {name: describe(part, seen) for name, part in parts.items()}
            snapshots.append((described, oracle.snapshot([described, _ADDRESS.sub("address", output.getvalue())])))
    return program, snapshots


def run(trial):
    """Assert that each call of a trial shows the same when it is jitted as in eager, and fill in its statistics."""
    find, handler = registry.find, registry.find(trial.fn)

    def watching_find(fn, *memo):
        found = find(fn, *memo)
        trial.reached |= found is handler and (fn is trial.fn or id(trial.fn) not in registry._BY_IDENTITY)
        return found

    _, expected = _observe(trial, lambda program: program)
    with mock.patch.object(registry, "find", watching_find):
        program, got = _observe(trial, functools.partial(jitcore.jit, executors=["torch"]))
    trial.hits = jitcore.cache_info(program).hits
    for call, ((wanted, wanted_snapshot), (found, found_snapshot)) in enumerate(zip(expected, got)):
        try:
            oracle.assert_same(wanted_snapshot, found_snapshot)
        except AssertionError as error:
            differing = [name for name in wanted if str(wanted[name]) != str(found[name])]
            details = [f"{name}: eager {wanted[name]}\n{name}: jitted {found[name]}" for name in differing]
            raise AssertionError("\n".join([str(trial), f"call {call} differs:", *(details or [str(error)])])) from None
