"""Private functions and attributes that torch's public API uses, and that a recording therefore meets."""

from __future__ import annotations

from types import FunctionType, ModuleType

import torch

from jitcore._torch.operators import PYTHON_OPERATOR_MODULES

group_tensors_by_device_and_dtype = torch._C._group_tensors_by_device_and_dtype
log_api_usage = torch._C._log_api_usage_once

# The names of attributes that lookasides read through the recorder, so that the reads are guarded.
CUSTOM_OP_OVERLOAD = "_opoverload"  # of the object that `torch.library.custom_op` returns
RNN_WEIGHTS = "_flat_weights"  # of an `nn.RNNBase`
TENSOR_VERSION = "_version"

OpNamespace = torch._ops._OpNamespace
# The classes of `torch.ops`, of its namespaces and of their operators, whose `__getattr__` makes attributes on demand.
OP_CONTAINERS = (torch._ops._Ops, OpNamespace, type(torch.ops.higher_order), torch._ops.OpOverloadPacket)


def loads_lazily(module: ModuleType, name: str) -> bool:
    """Return whether a module may come to hold `name` merely because some code asks for it or imports it."""
    return type(module) in OP_CONTAINERS or (type(module) is ModuleType and name not in vars(module))


def computes_with_tensors(fn: FunctionType) -> bool:
    """Return whether a Python function of torch is an operator or a helper of one, and no part of torch's machinery."""
    module = str(fn.__module__)
    return module in (*PYTHON_OPERATOR_MODULES, "torch._linalg_utils") or module.startswith("torch.nn.")
