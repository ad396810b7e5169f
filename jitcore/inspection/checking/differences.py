"""Finds the values in which two runs differ by more than rounding explains.

A tolerance alone cannot tell: a gradient that cancels to zero is all rounding error, and Adam scales that up to a full
step. So where values are not close, the reference runs again with each op's results nudged, to see how far they move.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.executors.common.comparison import OpBounds, nudge_result
from jitcore.inspection.checking.snapshots import SeenTensor, has_values
from jitcore.ir import prims, traits
from jitcore.ir.traits import Trait
from jitcore.ir.values import leaves

Values = Mapping[Any, Any]  # each is a SeenTensor, or a Python value that `==` compares
_TRIALS = 4
_SPREADS = 4  # the wrong elements of a tensor may be off by this many times as much as a nudge moves any of them


class _Nudging(_torch.TorchDispatchMode):
    """A dispatch mode that moves each new floating-point result by as much as rounding might."""

    supports_higher_order_operators = True

    def __init__(self, trial: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(trial)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {_torch.storage_id(tensor) for tensor in _float_tensors((args, kwargs))}
        for tensor in _float_tensors(result):
            if _torch.storage_id(tensor) not in given and _torch.is_dense(tensor):
                tensor.copy_(nudge_result(tensor, traits.has(func, Trait.MATMUL), self._generator))
        return result


def _float_tensors(tree: Any) -> list[Tensor]:
    tensors = (leaf for leaf in leaves(tree) if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.dtype in prims.FLOATS and has_values(tensor)]


def _numbers(value: Any) -> Tensor | None:
    """Return the numbers in a value for which rounding matters. A float has often come from a float32 tensor."""
    if isinstance(value, SeenTensor):
        return value.values
    return torch.tensor(value, dtype=torch.float32, device="cpu") if type(value) is float else None


def _other_kind(got: Any, want: Any) -> str | None:
    """Describe how two values differ, apart from the numbers in tensors and floats."""
    if isinstance(got, SeenTensor) and isinstance(want, SeenTensor):
        name = next((name for name in want.facts if got.facts[name] != want.facts[name]), None)
        return name and f"{name} is {got.facts[name]}, and {want.facts[name]} in eager"
    if type(got) is type(want) and (type(want) is float or got == want):
        return None
    shown = ["a tensor" if isinstance(value, SeenTensor) else f"{value!r:.80}" for value in (got, want)]
    return f"it is {shown[0]}, and {shown[1]} in eager"


def _is_explained(got: Tensor, want: Tensor, nudged: Tensor) -> bool:
    """Return whether a nudge has moved some elements about as far as they are off."""
    got, want, nudged = (each.to(torch.cdouble if each.is_complex() else torch.double) for each in (got, want, nudged))
    return bool((got - want).abs().max() <= _SPREADS * (nudged - want).abs().nan_to_num(0, 0).max())


def differences(got: Values, want: Values, rerun: Callable[[], Values] | None = None) -> dict[Any, str]:
    """Return a description of each value that both runs have and that differs, in the order of `got`.

    `rerun` repeats the run that gave `want`. Without it, only the tolerance applies.
    """
    found: dict[Any, str] = {}
    doubtful: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}  # the mask of the elements that are off, and their values
    for path in (path for path in got if path in want):
        ours, exact = _numbers(got[path]), _numbers(want[path])
        if text := _other_kind(got[path], want[path]):
            found[path] = text
        elif ours is not None and exact is not None and (mask := ~OpBounds([exact.dtype]).close(ours, exact)).any():
            doubtful[path] = mask, (off := ours[mask]), (expected := exact[mask])
            sample = f"{off[0].item():.6g} where eager has {expected[0].item():.6g}"
            found[path] = f"{len(off)} of {mask.numel()} elements differ, such as {sample}" if mask.ndim else sample
    for trial in range(_TRIALS):
        if rerun is None or not doubtful:
            break
        try:
            with _Nudging(trial):
                values = rerun()
        except Exception:  # a nudge has left the domain of an op
            continue
        for path, (mask, off, expected) in list(doubtful.items()):
            nudged = _numbers(values.get(path))
            if nudged is not None and nudged.shape == mask.shape and _is_explained(off, expected, nudged[mask]):
                del doubtful[path], found[path]
    return found
