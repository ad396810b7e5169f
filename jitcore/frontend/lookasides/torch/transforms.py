"""The lookasides for the primitives of `torch.func` and of forward-mode AD.

The Python code of a transform is interpreted like any other, and so is the user's function. Entering a level, wrapping
a tensor, unwrapping it and leaving the level are nodes. So are the ops on the wrappers. Lowering gathers all these into
one node, and runs them on fake tensors. Dynamo's graphs are made of the same primitives.
"""

from __future__ import annotations

from collections import OrderedDict
from contextlib import nullcontext
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import transforms
from jitcore.frontend import kinds
from jitcore.frontend.effects import Effect
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch.tensors import is_argument
from jitcore.frontend.transform_state import SWITCHES_INFERENCE
from jitcore.ir.trace import Kind
from jitcore.ir.values import leaves

_SWITCHES, _WRAPPERS, _QUERIES = (
    {*map(id, functions)}
    for functions in (transforms.OPENERS + transforms.SWITCHES, transforms.WRAPPERS, transforms.QUERIES)
)
_SET_ITEM = (dict.__setitem__, OrderedDict.__setitem__)


def _outside_state() -> tuple[Any, ...]:
    """Return what decides how a transform starts. `grad` raises under saved-tensor hooks."""
    return *transforms.settings(), bool(_torch.saved_tensor_hooks())


def _guard_outside_state(rec: TensorContext) -> None:
    state = rec.builder.transforms
    expected = (*state.at_start, state.had_hooks)
    rec.sources.guard_value(f"{rec.sources.script.constant(_outside_state)}()", expected, "the state of torch.func")


@family(lambda fn: id(fn) in _SWITCHES)
def _switch(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a primitive that enters or leaves a level, or sets a switch. A level's number is the same in each call."""
    builder, state = rec.builder, rec.builder.transforms
    if not is_argument(rec, (args, kwargs)):
        return rec.fall_back("it passes objects to a torch.func transform for its options", fn, *args, **kwargs)
    if not (state.is_open or fn in transforms.OPENERS):
        return _switch_outside(rec, fn, args, kwargs)
    if state.is_open and state.inference != torch.is_inference_mode_enabled():
        return rec.fall_back(SWITCHES_INFERENCE, fn, *args, **kwargs)
    _guard_outside_state(rec)
    transforms.import_what_follows(fn)
    result = None

    def run() -> None:
        nonlocal result
        before = transforms.settings()
        result = rec.native(fn, *args, **kwargs)
        if not state.is_open:
            state.before, state.first_effect = before, len(rec.effects.log)
            state.inference = torch.is_inference_mode_enabled()
        state.dual_levels += (fn is transforms.ENTER_DUAL_LEVEL) - (fn is transforms.EXIT_DUAL_LEVEL)
        if state.has_ended():
            state.before = None
            _forget_swaps(rec, state.first_effect)

    try:
        builder.record(builder.op(fn, Kind.TRANSFORMED), data.unpack(rec, (args, kwargs)), run)
    except Exception:
        rec.stop("torch refuses to start one of its torch.func transforms, as it does under saved-tensor hooks")
        raise
    return result


def _switch_outside(rec: TensorContext, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Set a switch outside any transform. No node would have the new setting, so it has to be the old one."""
    _guard_outside_state(rec)
    data.specialize(rec, (args, kwargs))
    before = transforms.settings()
    result = rec.native(fn, *args, **kwargs)
    if transforms.settings() != before:
        rec.stop("it switches forward-mode AD outside a transform, as the function from vjp does in inference mode")
    return result


def _forget_swaps(rec: TensorContext, start: int) -> None:
    """Drop each logged write of a tensor to a dict's older entry that a later write replaces, from position `start` on.

    `functional_call` puts wrappers in a module and takes them out again. They do not exist when the epilogue runs.
    """
    kept: list[Effect] = []
    replaced: set[tuple[int, str]] = set()
    for effect in reversed(rec.effects.log[start:]):
        if effect.fn not in _SET_ITEM or type(effect.args[1]) is not str or rec.builder.known(effect.args[1]):
            replaced = {place for place in replaced if all(id(arg) != place[0] for arg in effect.args)}
        else:
            container, key, value = effect.args
            source = rec.sources.get(container)
            if (id(container), key) in replaced and kinds.is_tensor(value) and source and key in source.original:
                continue
            replaced.add((id(container), key))
        kept.append(effect)
    rec.effects.log[start:] = reversed(kept)


@family(lambda fn: id(fn) in _WRAPPERS)
def _wrap(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a primitive that wraps a tensor for a level, or unwraps it."""
    builder = rec.builder
    if not builder.transforms.is_open or not is_argument(rec, (args, kwargs)):
        return rec.fall_back("it wraps a tensor outside a torch.func transform", fn, *args, **kwargs)
    arguments = data.unpack(rec, (args, kwargs))
    return builder.record(builder.op(fn, Kind.SOURCE), arguments, lambda: rec.native(fn, *args, **kwargs))


@family(lambda fn: id(fn) in _QUERIES)
def _query(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Answer a question about the levels, the switches or a tensor's wrappers. The answer is a constant."""
    _guard_outside_state(rec)
    for tensor in filter(kinds.is_tensor, leaves((args, kwargs))):
        rec.builder.value_of(tensor)
    return rec.native(fn, *args, **kwargs)


@family(transforms.is_preparation)
def _prepare(rec: TensorContext, fn: Any, /) -> Any:
    return rec.native(fn)


@family(transforms.disables_compiled_autograd)
def _without_compiled_autograd(rec: TensorContext, fn: Any, /) -> Any:
    return nullcontext()


@lookaside(transforms.ENTER_FUNCTIONALIZE)
def _functionalize(rec: TensorContext, fn: Any, /, *args: Any) -> Any:
    return rec.fall_back("it uses torch.func.functionalize", fn, *args)


@lookaside(torch.func.linearize)
def _linearize(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rec.fall_back("it calls torch.func.linearize, which traces a graph of its own", fn, *args, **kwargs)
