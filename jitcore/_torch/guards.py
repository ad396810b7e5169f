"""The private parts of torch that guards use: dict versions, one test for many tensors, and a few names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

# The attributes under which a module keeps the dict of its submodules, and the dicts of its parameters and buffers.
MODULE_CHILDREN = "_modules"
MODULE_STATE = ("_parameters", "_buffers")
# The name of the class that `torch.cuda.get_device_properties` returns. A build without CUDA lacks the class itself.
DEVICE_PROPERTIES_CLASS = "_CudaDeviceProperties"

# Returns a number that changes with each write to a dict. On Python 3.11 that is the tag which CPython keeps in each
# dict. On later versions torch counts the events of a dict watcher, and never gives the same number twice. The watcher
# ignores an update of an empty dict from another dict, so the version of an empty dict proves nothing.
dict_version: Callable[[dict[Any, Any]], int] = _guards.dict_version
# The address of the C function `void* (PyObject*)` that returns a tensor's `data_ptr()`. It may throw a C++ exception.
DATA_POINTER_FUNCTION: int = _guards._torchinductor_pyobject_tensor_data_ptr


def batch_matcher(tensors: Sequence[torch.Tensor], sized: Sequence[bool]) -> Callable[..., bool]:
    """Return a function in C++ that tests whether its arguments are distinct and have the fingerprints of `tensors`.

    The test passes only under the thread's present dispatch state. A tensor for which `sized` is false may have any
    sizes and strides.
    """
    sizes = [list(t.shape) if fixed else [None] * t.ndim for t, fixed in zip(tensors, sized)]
    strides = [list(t.stride()) if fixed else [None] * t.ndim for t, fixed in zip(tensors, sized)]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
