"""Recognises the private steps of `flex_attention` and `create_block_mask`, and calls the operators behind them.

Torch's modules for these import Dynamo, which takes seconds, so each is imported only when it is needed.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.utils import checkpoint

from jitcore._torch.dispatch import with_autograd

C: Any = torch._C
_PUBLIC = "torch.nn.attention.flex_attention"


def _public() -> Any:
    return importlib.import_module(_PUBLIC)


def _operators() -> Any:
    return importlib.import_module("torch._higher_order_ops.flex_attention")


def _is_function(module: str, name: str) -> Callable[[Any], bool]:
    return lambda fn: type(fn) is FunctionType and fn.__code__.co_name == name and fn.__module__ == module


is_entry_point = _is_function(_PUBLIC, "flex_attention")
validates_device = _is_function(_PUBLIC, "_validate_device")
makes_empty_block_mask = _is_function(_PUBLIC, "_create_empty_block_mask")
transposes_blocks = _is_function(_PUBLIC, "_transpose_ordered")
makes_mask = _is_function(_PUBLIC, "create_mask")
reduces_mask = _is_function(_PUBLIC, "_convert_mask_to_block_mask")
looks_for_symbols = _is_function("torch.fx.experimental.symbolic_shapes", "has_free_unbacked_symbols")


def is_operator(fn: Any) -> bool:
    """Return whether `fn` is the higher-order operator that `flex_attention` calls, and that Dynamo's graphs hold."""
    return issubclass(type(fn), HigherOrderOperator) and fn.name() == "flex_attention"


def is_code_of(code: CodeType, name: str) -> bool:
    """Return whether `code` belongs to the function `name` of torch's public module."""
    return code.co_name == name and code.co_filename == getattr(sys.modules.get(_PUBLIC), "__file__", None)


def marks_static(fn: Any) -> bool:
    """Return whether `fn` is Dynamo's `mark_static`."""
    return type(fn) is FunctionType and (fn.__module__, fn.__name__) == ("torch._dynamo.decorators", "mark_static")


def annotates(fn: Any) -> bool:
    """Return whether `fn` makes the context that attaches a note to the nodes of an FX graph."""
    return type(fn) is FunctionType and (fn.__module__, fn.__name__) == ("torch.fx.traceback", "annotate")


def import_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def empty_block_mask_parts() -> tuple[type, tuple[int, int]]:
    """Return the class of block masks, and the block size by which one says that it has a single block."""
    return _public().BlockMask, (_public()._LARGE_SPARSE_BLOCK_SIZE,) * 2


def keeps_everything() -> Any:
    """Return the mask function of a call that has none."""
    return _public().noop_mask


def classifier() -> tuple[Callable[[Any], Any], Any]:
    """Return the function by which torch tells score functions from mask functions, and its answer for the former."""
    return _public()._get_mod_type, _public()._ModificationType.SCORE_MOD


def tensor_lookups() -> AbstractContextManager[Any]:
    """Return a context in which `x[i]` is a gather even if `i` is a single number, so that `vmap` can batch it."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def over_positions(function: Callable[..., Any], *, takes_score: bool) -> Callable[..., Any]:
    """Return a function of one point, mapped over the four vectors of positions and over a tensor of scores."""
    return _public()._vmap_for_bhqkv(function, prefix=(0,) if takes_score else ())


def reduce_mask(mask: torch.Tensor, **options: Any) -> tuple[Any, Any]:
    """Return which blocks of a mask are partly kept, and which are wholly kept or else None."""
    return _public()._convert_mask_to_block_mask(mask, **options)


def block_lister() -> Callable[[torch.Tensor], Any]:
    """Return the function that lists the blocks in each row of a dense matrix, as a count and a permutation."""
    return _public()._dense_to_ordered


def has_backward_blocks(blocks: tuple[Any, ...]) -> bool:
    """Return whether the flat form of a block mask has the indices without which torch refuses a backward."""
    return blocks[7] is not None


def block_size(blocks: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the two block sizes from the flat form of a block mask, less its function."""
    return blocks[-2:]


def forward(*args: Any) -> Any:
    """Call the operator. It stores every score, reads no block, and gives its statistics in units of log 2."""
    return _operators().flex_attention(*args)


def backward(*args: Any) -> Any:
    return _operators().flex_attention_backward(*args)


def forward_through_dynamo(*args: Any) -> Any:
    """Call the operator as eager does, so that Dynamo finds the tensors which its functions capture."""
    from torch._higher_order_ops.utils import setup_compilation_env

    operator = _operators().flex_attention
    with setup_compilation_env() as backend:
        return torch.compile(lambda *given: operator(*given), backend=backend, fullgraph=True)(*args)


def score_derivative(score_function: Any, query: torch.Tensor, tensors: tuple[torch.Tensor, ...]) -> Any:
    """Return the function that `backward` takes for the derivative of a score function."""
    with with_autograd(), torch.enable_grad(), tensor_lookups():
        point = query.new_zeros((), requires_grad=True), *(query.new_zeros((), dtype=torch.int) for _ in range(4))
        return _operators().create_fw_bw_graph(score_function, point, tensors)[1]


def ends_recomputation(error: Exception) -> bool:
    """Return whether `error` is how a checkpoint stops its function, once that has saved all that is needed."""
    return isinstance(error, checkpoint._StopRecomputationError)


def allows_tf32() -> bool:
    """Return whether a float32 matrix product on a GPU may round its operands to TF32."""
    return C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
