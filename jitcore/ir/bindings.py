"""Finds the fastest way to call each ATen op from generated code.

A C binding such as `torch.Tensor.add` is faster than `torch.ops.aten.add.Tensor`, but it may dispatch another overload
or change the arguments. So each binding is probed on meta tensors, and used only if it dispatches the very same call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from jitcore import _torch
from jitcore._process import without_warnings
from jitcore.ir import traits
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves, map_leaves

# The bindings by name, read once so that a later patch of torch does not reach generated code.
_BINDING_NAMESPACES = [
    {name: fn for name in dir(home) if type(fn := getattr(home, name)) in (BuiltinFunctionType, MethodDescriptorType)}
    for home in (_torch.TensorBase, *_torch.OPERATOR_NAMESPACES)
]
_EQUIVALENT_BINDINGS: dict[Any, frozenset[int]] = {}  # the results of `_equivalent_bindings`, by op and argument types


class _Dispatched(BaseException):
    """Carries the first dispatched op and its arguments out of a probe, before any kernel runs."""


class _ProbeMode(_torch.TorchDispatchMode):
    """A dispatch mode that raises `_Dispatched` at the first op."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Dispatched(func, repr(map_leaves(lambda x: id(x) if isinstance(x, torch.Tensor) else x, (args, kwargs))))


def _candidates(op: Any) -> list[Callable[..., Any]]:
    """Return the C bindings that have the same name as an ATen op."""
    name = op.overloadpacket.__name__
    return [namespace[name] for namespace in _BINDING_NAMESPACES if name in namespace]


def _first_dispatch(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """Return the first op that a call dispatches and a description of its arguments, or None if there is none."""
    try:
        with _torch.below_autograd(), _ProbeMode():
            fn(*args, **kwargs)
    except _Dispatched as dispatched:
        return dispatched.args
    except Exception:
        pass  # the binding does not accept these arguments
    return None


def _equivalent_bindings(node: Node) -> frozenset[int]:
    """Return the indices of the `_candidates` that dispatch the node's op with the node's arguments unchanged.

    The answer depends only on the types of the arguments, the lengths of lists, and which tensors have no dimensions.
    """
    kinds = tuple(
        leaf.ndim == 0 if isinstance(leaf, Proxy) else type(hint(leaf)) for leaf in leaves((node.args, node.kwargs))
    )
    key = node.op.fn, kinds, tuple(type(arg) is list and len(arg) for arg in node.args), tuple(node.kwargs)
    if key not in _EQUIVALENT_BINDINGS:
        with without_warnings(), _torch.without_modes():
            args, kwargs = map_leaves(_probe_argument, (node.args, node.kwargs))
            wanted = _first_dispatch(node.op.fn, args, kwargs)
            found = (n for n, fn in enumerate(_candidates(node.op.fn)) if _first_dispatch(fn, args, kwargs) == wanted)
            _EQUIVALENT_BINDINGS[key] = frozenset(found if wanted else ())
    return _EQUIVALENT_BINDINGS[key]


def _probe_argument(leaf: Any) -> Any:
    """Return a small meta tensor for a proxy, and the recorded value for any other argument."""
    if isinstance(leaf, Proxy):
        return torch.empty([2] if leaf.ndim else [], dtype=leaf.dtype, device="meta")
    return hint(leaf)


def aten_for(nodes: Iterable[Node]) -> ModuleType:
    """Return a replacement for `torch.ops.aten` in the code of `nodes`, with faster bindings where possible."""
    usable: dict[Any, frozenset[int]] = {}  # for each op, the candidates that suit all of its nodes
    for node in nodes:
        if not traits.has(node, Trait.ATEN):
            continue
        # The binding of a factory, which has no inputs, would also read the default device and initialise CUDA.
        equivalent = _equivalent_bindings(node) if node.inputs and node.observed is None else frozenset()
        usable[node.op.fn] = usable.get(node.op.fn, equivalent) & equivalent
    aten = ModuleType("aten")  # CPython reads the attributes of a module faster than those of other objects
    for op, indices in usable.items():
        packet, overload = str(op).split(".")[1:]
        fn = _candidates(op)[min(indices)] if indices else op
        setattr(vars(aten).setdefault(packet, ModuleType(packet)), overload, fn)
    return aten
