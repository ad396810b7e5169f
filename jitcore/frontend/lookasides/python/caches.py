"""The lookaside for functions under `functools.lru_cache`.

Such a function is never interpreted, since eager may return what an earlier call has left in the cache. Every call asks
the real cache instead, and tests its answer:

- With constant arguments, the prologue makes the call and guards the result.
- With dynamic arguments and a result of plain data, such as a recipe of sizes, the call is a node. The numbers in the
  result that have changed between recordings are run-time numbers, and the rest of it is checked.
- With dynamic arguments and any other result, such as a mask, the prologue makes the call if it knows the arguments.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from jitcore.frontend import kinds
from jitcore.frontend.dynamic import products
from jitcore.frontend.dynamic.numbers import distinct_copy
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.frontend.lookasides.torch import stale_reads
from jitcore.interpreter import MISSING
from jitcore.ir import checks, traits
from jitcore.ir.nesting import walk
from jitcore.ir.trace import Kind, Node, Variation
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, leaves, map_leaves

_MUTABLE = (list, dict)
_MAX_PARTS = 256  # of a result that counts as plain data


@lookaside(type(functools.cache(print)).__call__)
def _call_cached(rec: TensorContext, fn: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    arguments = (*args, *kwargs.values())
    if any(map(kinds.is_tensor, arguments)) or not rec.sources.reachable((cached, *arguments)):
        return rec.fall_back("it passes a tensor or a new object to an lru_cache", cached, *args, **kwargs)
    numbers: list[Any] = []
    if not data.is_data(rec, arguments, numbers, by_identity=True) or not _may_be_repeated(rec, cached, numbers):
        result = _call_specialized(rec, cached, args, kwargs)
        _observe(rec, cached, arguments, result)
        return result
    try:
        result = cached(*args, **kwargs)
    except Exception:
        data.guard_key(rec, arguments)
        if rec.may_catch():
            rec.stop(f"it may catch an error of {kinds.describe(cached)}, which no guard covers")
        raise
    changes = _observe(rec, cached, arguments, result)
    symbolic = map_leaves(lambda leaf: rec.builder.known(leaf) if kinds.is_atom(leaf) else None, arguments)
    if set(leaves(symbolic)) >= set(map(rec.builder.known, numbers)):  # none of them is hidden in an object
        if changes is not None and _can_be_constants(rec, arguments) and _can_hand_over(rec, result):
            return _record_node(rec, cached, (args, kwargs), result, iter(changes))
        if (tracked := _call_in_prologue(rec, cached, (args, kwargs), result)) is not MISSING:
            return tracked
    return _call_specialized(rec, cached, args, kwargs)


def _call_specialized(rec: PythonContext, cached: Any, args: Any, kwargs: Any) -> Any:
    """Make the prologue repeat a call with constant arguments."""
    has_numbers = any(type(leaf) in (int, float) for leaf in leaves((args, kwargs)))
    data.guard_key(rec, (*args, *kwargs.values()))
    result = data.query(rec, cached, *args, **kwargs)
    if has_numbers and (source := rec.sources.by_id.get(id(result))):
        source.is_fixed = True  # whatever in it has changed did so with the arguments
    return result


def _may_be_repeated(rec: PythonContext, cached: Any, numbers: list[Any]) -> bool:
    """Return whether later calls may pass other values of `numbers`, for which the function really runs.

    It then runs before the call's writes to Python objects, and is asked more than once.
    """
    if not numbers or not all(number in rec.dynamic for number in numbers) or rec.builder.is_in_function:
        return False
    return cached.cache_parameters()["maxsize"] != 0 and not stale_reads.may_read_writes(rec, cached.__wrapped__)


# Results of plain data


class _Change(NamedTuple):
    """How a number or a text in a result has changed. If there are `factors`, it is their product times `scale`."""

    variation: Variation
    factors: tuple[int, ...] = ()
    scale: Fraction = Fraction(1)


def _entries(value: Any) -> dict[Any, Any] | None:
    """Return the items of a dict, a list, a tuple or a named tuple by key or index. Return None for other objects."""
    cls = type(value)
    if cls is dict:
        return value if all(type(key) in (int, str) for key in value) else None
    is_named_tuple = cls.__bases__ == (tuple,) and hasattr(cls, "_fields") and not cls.__dictoffset__
    return dict(enumerate(kinds.contents(value))) if cls in (list, tuple, torch.Size) or is_named_tuple else None


def _parts(result: Any) -> list[Any] | None:
    """Return a result and all that is in it, each container before its items, or None if it is not plain data."""
    parts, pending = list[Any](), [result]
    while pending and len(parts) < _MAX_PARTS:
        parts.append(part := pending.pop())
        if (entries := _entries(part)) is not None:
            pending += reversed(entries.values())
        elif not kinds.is_atom(part):
            return None
    return None if pending else parts


def _observe(rec: PythonContext, cached: Any, arguments: Any, result: Any) -> list[_Change | None] | None:
    """Return how each of the `_parts` of a result has changed between recordings, or None for one that has not."""
    if (observer := rec.dynamic.observer) is None or (parts := _parts(result)) is None:
        return None
    given = [leaf for leaf in leaves(arguments) if type(leaf) is int]
    # Calls with other objects among their arguments say nothing about this one.
    key = id(cached), len(given), *(id(leaf) for leaf in leaves(arguments) if not kinds.is_atom(leaf))
    candidates = [position for position, number in enumerate(given) if number in rec.dynamic]

    def observe(position: int, part: Any) -> _Change | None:
        if type(part) in kinds.TEXTS:
            return _Change(Variation(part)) if observer.has_changed((key, position), part) else None
        variation, product = observer.number((key, position), part), None
        if type(part) is int:
            sample = tuple(given), part
            product = products.fit([sample, *observer.earlier((key, position), sample)], candidates)
        if variation is None or product is None:
            return variation and _Change(variation)
        return _Change(variation, tuple(given[n] for n in product.positions), product.scale)

    return [observe(position, part) for position, part in enumerate(parts)]


def _multiply(rec: PythonContext, factors: tuple[int, ...], scale: Fraction) -> int:
    """Record the product of run-time numbers and a constant, which is known to be whole."""
    product = functools.reduce(functools.partial(data.call_pure, rec, operator.mul), factors)
    if scale.numerator != 1:
        product = data.call_pure(rec, operator.mul, product, scale.numerator)
    return product if scale.denominator == 1 else data.call_pure(rec, operator.floordiv, product, scale.denominator)


def _can_be_constants(rec: PythonContext, arguments: Any) -> bool:
    """Return whether the cache compares the objects among the arguments by identity, so a node may hold them."""
    objects = (leaf for leaf in leaves(arguments) if not kinds.is_atom(leaf) and not kinds.is_singleton(leaf))
    return all(rec.class_attribute(type(obj), "__eq__") is object.__eq__ for obj in objects)


def _can_hand_over(rec: PythonContext, result: Any) -> bool:
    """Return whether the program has no other way to a result's lists and dicts, or got that very result before."""
    mutable = [part for part in _parts(result) or () if type(part) in _MUTABLE]
    if id(result) in rec.dynamic.cached_results:
        return True
    is_shared = any(rec.sources.get(part) or rec.builder.known(part) for part in mutable)
    return not is_shared and len({*map(id, mutable)}) == len(mutable)


def _append(rec: PythonContext, fn: Any, args: Any, kwargs: Any, result: Value, variation: Variation) -> Value:
    rec.builder.append(Node(rec.builder.op(fn, Kind.NUMBER), args, kwargs, result))
    rec.dynamic.values[result] = variation
    return result


def _record_node(
    rec: PythonContext, cached: Any, arguments: Any, result: Any, changes: Iterator[_Change | None]
) -> Any:
    """Record a call whose result is plain data, and return that result with its run-time numbers."""
    builder = rec.builder
    for leaf in (cached, *leaves(arguments)):
        if not kinds.is_atom(leaf):
            rec.sources.guard_identity(leaf)
    args, kwargs = map_leaves(lambda leaf: (kinds.is_atom(leaf) and builder.known(leaf)) or leaf, arguments)
    whole = _append(rec, checks.call_cached, (cached, *args), kwargs, Value(builder.names.fresh()), Variation())
    if earlier := rec.dynamic.cached_results.get(id(result)):  # its lists already hold run-time numbers
        builder.append(Node(checks.CHECK_IS_NUMBER, (whole, earlier[1])))
        return earlier[2]
    start = len(builder.nodes)
    pattern, handed = _take_apart(rec, result, whole, (), changes)
    builder.append(Node(checks.CHECK_PATTERN_NUMBER, (whole, pattern)))
    builder.nodes.insert(start, builder.nodes.pop())  # the parts can only be read from a result that fits the pattern
    parts = _parts(result) or []
    for part in (part for part in parts if type(part) in _MUTABLE):
        rec.dynamic.cached_results[id(result)] = result, whole, handed
        rec.sources.borrowed[id(part)] = [*leaves(arguments), *parts]
    return handed


def _take_apart(
    rec: PythonContext, part: Any, whole: Value, path: tuple[Any, ...], changes: Iterator[_Change | None]
) -> tuple[Any, Any]:
    """Return the pattern for the part of a result that `path` leads to, and what the program gets for that part.

    The program gets the cache's own lists and dicts as values of the trace, so that the epilogue repeats its writes.
    """

    def define(obj: Any, variation: Variation) -> Any:
        _append(rec, checks.part_of, (whole, *path), {}, rec.builder.values.define(obj), variation)
        return obj

    change = next(changes)
    if (entries := _entries(part)) is None:
        if change is None or (copy := distinct_copy(part)) is None:
            return part, part
        if change.factors and rec.builder.known(guess := _multiply(rec, change.factors, change.scale)):
            found = _append(rec, checks.part_of, (whole, *path), {}, Value(rec.builder.names.fresh()), Variation())
            rec.builder.append(Node(checks.CHECK_NUMBER, (found, rec.builder.known(guess))))
            return int, guess
        return type(part), define(copy, change.variation)
    cls = type(part)
    pairs = [_take_apart(rec, item, whole, (*path, key), changes) for key, item in entries.items()]
    patterns, items = tuple(pattern for pattern, _ in pairs), [item for _, item in pairs]
    pattern = checks.Pattern(cls, patterns, tuple(part) if cls is dict else ())
    if cls not in _MUTABLE:
        return pattern, cls(items) if cls in (tuple, torch.Size) else tuple.__new__(cls, items)
    for key, item in zip(tuple(entries), items):
        rec.sources.lend(part, key, item)
    return pattern, define(part, Variation())


# Other results


def _call_in_prologue(rec: TensorContext, cached: Any, arguments: Any, result: Any) -> Any:
    """Make the prologue repeat a call with its own dynamic arguments, and track the result. Else return `MISSING`."""
    builder = rec.builder
    # The function may make tensors, which must not depend on whether it runs here or before the trace.
    if not rec.sources.get(result) and (builder.mode() != rec.ambient or _may_have_drawn(rec)):
        return MISSING
    args, kwargs = map_leaves(functools.partial(_for_prologue, rec), arguments)
    return rec.sources.track(result, rec.dynamic.expressions.call(cached, args, kwargs), None, f"{cached.__name__}()")


def _may_have_drawn(rec: PythonContext) -> bool:
    """Return whether the trace so far may draw random numbers or use a generator."""
    nodes = (node for node in walk(rec.builder.nodes) if node.op.kind is not Kind.NUMBER)
    # An opaque call without tensors may be one of `random` or `manual_seed`.
    return any(
        traits.has(node, Trait.DRAWS) or not any(map(_is_proxy, (*node.inputs, *node.outputs))) for node in nodes
    )


def _is_proxy(value: Value) -> bool:
    return isinstance(value, Proxy)


def _for_prologue(rec: PythonContext, leaf: Any) -> Any:
    """Return a value that the prologue can compute for an argument, or else the argument as a constant.

    The size of an intermediate tensor is guessed to be an equal size of an input, and the trace checks that.
    """
    builder = rec.builder
    if not kinds.is_atom(leaf) or not builder.known(leaf):
        return leaf
    if rec.dynamic.expressions.has(leaf):
        return builder.known(leaf)
    for value, tensor in list(builder.inputs.items()) if type(leaf) is int else ():
        if not isinstance(value, Proxy) or value.wrapping or builder.known(tensor) is not value:
            continue
        changes = rec.dynamic.values.get(value, Variation()).sizes or ()
        for dim in (dim for dim, count in enumerate(changes) if count and value.shape[dim] == leaf):
            size = rec.call(torch.Tensor.size, tensor, dim)
            rec.truth(rec.call(operator.eq, leaf, size))
            return builder.known(size)
    builder.specialize(leaf)
    return leaf
