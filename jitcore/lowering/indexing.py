"""Replacements for the calls in which torch would specialize a symbol needlessly: subscripts and matrix products."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitcore._torch import symbolic


def _dimensions(item: Any) -> int:
    """Return how many of a tensor's dimensions one item of a subscript indexes."""
    if isinstance(item, list):
        item = torch.tensor(item)
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return int(not (item is None or item is Ellipsis or isinstance(item, bool)))


def _select(tensor: Tensor, subscript: Any) -> tuple[Tensor, Any]:
    """Apply the symbolic integers of a subscript with `select`. Return the result and the rest of the subscript."""
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    if not any(isinstance(item, torch.SymInt) for item in items):
        return tensor, subscript
    for position in reversed([n for n, item in enumerate(items) if isinstance(item, torch.SymInt)]):
        from_end = any(item is Ellipsis for item in items[:position])
        dim = -sum(map(_dimensions, items[position:])) if from_end else sum(map(_dimensions, items[:position]))
        tensor = tensor.select(dim, items.pop(position))
    return tensor, tuple(items) or Ellipsis


def _get(tensor: Tensor, subscript: Any) -> Tensor:
    selected, rest = _select(tensor, subscript)
    return selected if rest is Ellipsis and selected is not tensor else selected[rest]


def _set(tensor: Tensor, subscript: Any, value: Any) -> None:
    selected, rest = _select(tensor, subscript)
    selected[rest] = value


_MATMULS = (operator.matmul, torch.matmul, Tensor.matmul, torch.nn.functional.linear)
# For each such function, what to call in its place when a trace has symbols.
KEEPING_SYMBOLS: dict[Any, Any] = {operator.getitem: _get, operator.setitem: _set}
KEEPING_SYMBOLS |= {fn: partial(symbolic.with_symbolic_matmul, fn) for fn in _MATMULS}
