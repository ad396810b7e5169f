"""Private functions and attributes that torch's public API uses, and that a recording therefore meets."""

from __future__ import annotations

import torch

group_tensors_by_device_and_dtype = torch._C._group_tensors_by_device_and_dtype
log_api_usage = torch._C._log_api_usage_once

# The names of attributes that lookasides read through the recorder, so that the reads are guarded.
CUSTOM_OP_OVERLOAD = "_opoverload"  # of the object that `torch.library.custom_op` returns
RNN_WEIGHTS = "_flat_weights"  # of an `nn.RNNBase`
TENSOR_VERSION = "_version"
