"""Corrects the dtypes of the statistics that a norm saves for its backward.

The program never sees these tensors, so the recording cannot correct the fake kernels that get them wrong.
"""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten

_NORMS = (aten.native_batch_norm.default, aten.native_layer_norm.default, aten.native_group_norm.default)


def with_real_dtypes(op: Any, args: Any, result: Any) -> Any:
    """Return the fake results of an op, with statistics of the dtype that its real kernel gives.

    On the CPU, a norm with float32 parameters keeps float32 statistics of an input in half precision.
    """
    if op not in _NORMS or not args[0].is_cpu:
        return result
    parameter = next((arg for arg in args[1:] if isinstance(arg, torch.Tensor)), args[0])
    return result[0], *(statistic.to(parameter.dtype) for statistic in result[1:])
