"""Every private PyTorch API that jitcore relies on, so that a new release of torch is checked in one place.

Each module wraps one topic in functions with plain names. The ones that many folders use are also exported from here.
Nothing in this package imports the rest of jitcore, and `tests/test_borrowed_ground.py` fails if other code names a
private part of torch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from jitcore._torch.autograd import (
    FunctionBase,
    InferenceGuard,
    after_backward_pass,
    bump_versions,
    checks_for_nan,
    current_autograd_node,
    graph_task,
    has_hooks,
    hook_table,
    is_whole_pass,
    keeps_graph,
    next_sequence_number,
    register_hook,
    requested_gradients,
    saved_tensor_hooks,
    set_grad_enabled,
    set_versions,
    untied_alias,
    version,
    view_base,
    wanted_inputs,
    will_run,
    without_nan_checks,
    without_saved_tensor_hooks,
)
from jitcore._torch.devices import (
    CudaEventBase,
    CudaStreamBase,
    generator_alias,
    initialise_cuda,
    is_capturing,
    sets_device,
)
from jitcore._torch.dispatch import (
    any_autocast,
    below_autograd,
    interposed,
    is_undisturbed,
    profiling,
    records_ranges,
    with_autograd,
    without_modes,
    without_overrides,
)
from jitcore._torch.distributed import finished_work, is_dtensor_internal_op, wait_for
from jitcore._torch.dynamo import marked_dynamic, only_disables_dynamo, tags_modules_for_dynamo
from jitcore._torch.operators import (
    OPERATOR_NAMESPACES,
    composite_kernel,
    custom_op_body,
    is_lowered_away,
    is_operator,
    operator_name,
    overload_of,
    overloads,
    schema,
    schemas,
)
from jitcore._torch.settings import (
    ATTENTION_GETTERS,
    ATTENTION_SETTERS,
    attention_settings,
    dispatch_settings,
    kernel_settings,
    set_attention_settings,
)
from jitcore._torch.symbolic import (
    fake_like,
    new_symbol,
    python_dispatcher,
    python_source,
    shape_environment,
    unknown_value_error,
    with_symbolic_matmul,
)
from jitcore._torch.tensors import (
    TensorBase,
    assert_on_device,
    fingerprint,
    has_lazy_bits,
    has_memory,
    is_transformed,
    make_subclass,
    matcher,
    storage_id,
    unsized_fingerprint,
)

__all__ = [
    "after_backward_pass",
    "has_hooks",
    "is_whole_pass",
    "wanted_inputs",
    "will_run",
    "ATTENTION_GETTERS",
    "ATTENTION_SETTERS",
    "CudaEventBase",
    "CudaStreamBase",
    "CustomOpDef",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionBase",
    "InferenceGuard",
    "OPERATOR_NAMESPACES",
    "OpOverload",
    "OpOverloadPacket",
    "TensorBase",
    "TorchDispatchMode",
    "any_autocast",
    "assert_on_device",
    "attention_settings",
    "below_autograd",
    "bump_versions",
    "checks_for_nan",
    "composite_kernel",
    "current_autograd_node",
    "custom_op_body",
    "dispatch_settings",
    "fake_like",
    "fingerprint",
    "finished_work",
    "graph_task",
    "has_lazy_bits",
    "has_memory",
    "hook_table",
    "initialise_cuda",
    "interposed",
    "is_capturing",
    "is_dtensor_internal_op",
    "is_lowered_away",
    "is_operator",
    "is_transformed",
    "is_undisturbed",
    "keeps_graph",
    "kernel_settings",
    "make_subclass",
    "marked_dynamic",
    "matcher",
    "new_symbol",
    "next_sequence_number",
    "only_disables_dynamo",
    "operator_name",
    "overload_of",
    "overloads",
    "profiling",
    "python_dispatcher",
    "python_source",
    "records_ranges",
    "register_hook",
    "requested_gradients",
    "saved_tensor_hooks",
    "schema",
    "schemas",
    "set_attention_settings",
    "set_grad_enabled",
    "set_versions",
    "sets_device",
    "shape_environment",
    "generator_alias",
    "storage_id",
    "tags_modules_for_dynamo",
    "unknown_value_error",
    "unsized_fingerprint",
    "untied_alias",
    "version",
    "view_base",
    "wait_for",
    "with_autograd",
    "with_symbolic_matmul",
    "without_modes",
    "without_nan_checks",
    "without_overrides",
    "without_saved_tensor_hooks",
]

C: Any = torch._C
