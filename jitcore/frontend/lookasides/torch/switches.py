"""Guards the backend switches that only some ops depend on, so that only traces with those ops pay for the guards."""

from __future__ import annotations

from typing import Any

from jitcore import _torch
from jitcore._torch import settings
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.ir import traits
from jitcore.ir.traits import Trait


def guard_for_op(rec: PythonContext, fn: Any, tensors: list[Any]) -> None:
    """Guard the switches that decide what the op `fn` lowers to, or the strides of its results."""
    if traits.has(fn, Trait.CONVOLUTION) and tensors:
        on_cpu = tensors[0].is_cpu
        rec.sources.read_call(settings.cpu_convolution_settings if on_cpu else settings.gpu_convolution_settings)
    elif traits.name(fn) == "einsum" and len(tensors) > 2:
        rec.sources.read_call(settings.einsum_settings)


@lookaside(*_torch.ATTENTION_GETTERS, *_torch.ATTENTION_SETTERS)
def _attention_setting(rec: TensorContext, fn: Any, /, *args: Any) -> Any:
    """Read or set a switch of attention, and note that the guard on torch's global state has to cover them."""
    rec.builder.touched_attention = True
    if fn is settings.attention_order or fn is settings.set_attention_order:
        rec.flags.used_attention_order = True
    data.specialize(rec, args)
    return fn(*args)


def follow_attention_order(rec: TensorContext, before: list[int]) -> None:
    """Adopt the priority order of the attention backends, if the op that just ran has changed it from `before`.

    On some GPUs the first attention call of a process puts cuDNN first, and only then picks its kernel. So the recorded
    call did what it would have done had it started with the new order, as all later calls do.
    """
    if (order := settings.attention_order()) == before or rec.fallback:
        return
    rec.builder.touched_attention = True
    if rec.flags.used_attention_order:
        # Torch has overwritten an order that the program set or read. No later call will see that happen, so a guard
        # that always fails makes the next call record again.
        rec.sources.guard("True", "torch has yet to choose its order of attention backends")
        return

    def reordered(mode: Any) -> Any:
        return mode and mode._replace(attention=(*mode.attention[:-1], tuple(order)))

    for node in rec.builder.nodes:
        node.mode = reordered(node.mode)
    rec.set_ambient(reordered(rec.ambient))
