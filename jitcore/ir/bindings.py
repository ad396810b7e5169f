"""The quickest way to call an ATen op from Python, which is often not through `torch.ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from jitcore import _torch
from jitcore._process import alone_and_quiet
from jitcore.ir import traits
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Node
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves, map_leaves

_HOMES = (_torch.TensorBase, *_torch.OPERATOR_NAMESPACES)
_FAITHFUL: dict[Any, frozenset[int]] = {}


class _Dispatched(BaseException):
    pass


class _Listener(_torch.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Dispatched(func, repr(map_leaves(lambda x: id(x) if isinstance(x, torch.Tensor) else x, (args, kwargs))))


def _candidates(op: Any) -> list[Callable[..., Any]]:
    name = op.overloadpacket.__name__
    return [found for home in _HOMES if callable(found := getattr(home, name, None))]


def _what_it_runs(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        with _torch.below_autograd(), _Listener():
            fn(*args, **kwargs)
    except _Dispatched as dispatched:
        return dispatched.args
    except Exception:
        pass
    return None


def _faithful(node: Node) -> frozenset[int]:
    """Which candidates dispatch this very op with these very arguments. That depends on their kinds alone."""
    kinds = tuple(
        leaf.ndim == 0 if isinstance(leaf, Proxy) else type(hint(leaf)) for leaf in leaves((node.args, node.kwargs))
    )
    key = node.op.fn, kinds, tuple(type(arg) is list and len(arg) for arg in node.args), tuple(node.kwargs)
    if key not in _FAITHFUL:
        with alone_and_quiet(), _torch.without_modes():
            args, kwargs = map_leaves(_stand_in, (node.args, node.kwargs))
            wanted = _what_it_runs(node.op.fn, args, kwargs)
            found = (n for n, fn in enumerate(_candidates(node.op.fn)) if _what_it_runs(fn, args, kwargs) == wanted)
            _FAITHFUL[key] = frozenset(found if wanted else ())
    return _FAITHFUL[key]


def _stand_in(leaf: Any) -> Any:
    return (
        torch.empty([2] * min(leaf.ndim, 1), dtype=leaf.dtype, device="meta") if isinstance(leaf, Proxy) else hint(leaf)
    )


def aten_for(nodes: Iterable[Node]) -> ModuleType:
    """Stands in for `torch.ops.aten` in the code of these nodes."""
    usable: dict[Any, frozenset[int]] = {}
    aten = ModuleType("aten")  # CPython reads the attributes of a module fastest
    for node in (node for node in nodes if traits.has(node, Trait.ATEN)):
        # A factory's binding also looks at the default device, and starts CUDA.
        quick = _faithful(node) if node.inputs and node.observed is None else frozenset()
        usable[node.op.fn] = usable.get(node.op.fn, quick) & quick
    for op, quick in usable.items():
        packet, overload = str(op).split(".")[1:]
        fn = _candidates(op)[min(quick)] if quick else op
        setattr(vars(aten).setdefault(packet, ModuleType(packet)), overload, fn)
    return aten
