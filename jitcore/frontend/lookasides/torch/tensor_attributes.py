"""Records reads and writes of a tensor's attributes, for the lookasides in `python/attributes.py`."""

from __future__ import annotations

import operator
from typing import Any

import torch

from jitcore._torch import callables
from jitcore.frontend import kinds
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.torch import grad_attribute, wrapper_sizes
from jitcore.frontend.lookasides.torch.tensors import call, call_opaque
from jitcore.interpreter import MISSING
from jitcore.ir import checks

# The attributes that follow from metadata, which the guards and checks fix.
_METADATA = (
    "shape", "dtype", "device", "ndim", "layout", "requires_grad", "itemsize", "nbytes", "names", "is_cpu", "is_cuda",
    "is_meta", "is_mps", "is_xpu", "is_xla", "is_ipu", "is_mtia", "is_maia", "is_vulkan", "is_mkldnn", "is_nested",
    "is_quantized", "is_sparse", "is_sparse_csr",
)  # fmt: skip
_VIEWS = ("T", "mT", "H", "mH", "real", "imag")


def read(rec: TensorContext, tensor: Any, descriptor: Any) -> Any:
    """Record the read of an attribute that torch defines in C, given its descriptor."""
    name = descriptor.__name__
    if name in _METADATA:
        return _read_metadata(rec, tensor, descriptor)
    if name in _VIEWS:
        return call(rec, getattr, tensor, name)
    if name in ("data", callables.TENSOR_VERSION):
        return call_opaque(rec, getattr, tensor, name)
    if name == "grad":
        return grad_attribute.read(rec, tensor)
    if name in ("is_leaf", "grad_fn") and (found := _read_history(rec, tensor, descriptor)) is not MISSING:
        return found
    if name == "grad_fn":  # after a boundary, it would be jitcore's node
        rec.abandon("it reads a tensor's grad_fn")
    return rec.fall_back(f"it reads a tensor's {name}", descriptor.__get__, tensor)


def _read_metadata(rec: TensorContext, tensor: Any, descriptor: Any) -> Any:
    """Return an attribute as a constant, or as run-time numbers if it depends on dynamic sizes."""
    rec.builder.value_of(tensor)
    if descriptor.__name__ == "shape" and tensor in rec.dynamic:
        return call(rec, torch.Tensor.size, tensor)
    if descriptor.__name__ == "nbytes" and tensor in rec.dynamic:
        return rec.call(operator.mul, call(rec, torch.Tensor.numel, tensor), tensor.itemsize)
    return descriptor.__get__(tensor)


def _read_history(rec: PythonContext, tensor: Any, descriptor: Any) -> Any:
    """Return `is_leaf` or `grad_fn`, or `MISSING` if the guards cannot ensure that later calls get the same answer."""
    builder = rec.builder
    if not (proxy := builder.value_of(tensor)):
        return MISSING
    # Nothing in the call turns a tensor with history into a leaf, so a guard on the start of the call still applies.
    rec.sources.attribute(tensor, "is_leaf")
    if descriptor.__name__ == "is_leaf" or tensor.is_leaf:
        return descriptor.__get__(tensor)
    if not builder.is_input_storage(proxy.storage) and kinds.is_builtin_type(type(tensor.grad_fn)):
        # Its class follows from the trace. If the program keeps it or calls its methods, the recording stops then.
        return tensor.grad_fn
    if rec.sources.get(tensor) and not any(proxy in node.writes for node in builder.nodes):
        return rec.sources.slot(tensor, descriptor)
    return MISSING


def write(rec: TensorContext, tensor: Any, name: str, value: Any) -> None:
    """Record the write of an attribute that torch defines in C, or its deletion if `value` is `MISSING`."""
    if name == "grad" and (value is None or value is MISSING or kinds.is_tensor(value)):
        grad_attribute.write(rec, tensor, None if value is MISSING else value)
    elif value is MISSING:
        rec.fall_back(f"it deletes a tensor's {name}", delattr, tensor, name)
    elif name in ("real", "imag"):
        rec.call(operator.setitem, rec.call(getattr, tensor, name), ..., value)
    else:
        call(rec, setattr, tensor, name, value)


def read_wrapper(rec: TensorContext, tensor: Any, name: str) -> Any:
    """Record the read of an inner tensor of a wrapper subclass that the trace knows.

    Return `MISSING` for any other attribute, which the caller then reads as usual. Stop the recording if an op may have
    set that attribute to something that the guards do not fix.
    """
    proxy = rec.builder.known(tensor)
    if proxy is None or proxy.wrapping is None:
        return MISSING
    if name in proxy.wrapping.names:
        # In compiled code, the pending result of a collective is the very tensor that it wraps in eager.
        return call_opaque(rec, getattr, tensor, name, *([tensor] if proxy.wrapping.pending else []))
    if name not in (*getattr(type(tensor), "__slots__", ()), *vars(tensor), "__dict__"):
        return MISSING
    changed = any(node.op is checks.REBIND and node.result is proxy for node in rec.builder.nodes)
    if changed or not (rec.sources.get(tensor) or proxy.wrapping.complete):
        rec.stop(f"it reads the {name} of a {type(tensor).__name__}, which an op has set")
    if tensor in rec.dynamic and not rec.sources.get(tensor) and not rec.fallback:  # the attribute may hold sizes
        return wrapper_sizes.read_attribute(rec, tensor, name)
    return MISSING
