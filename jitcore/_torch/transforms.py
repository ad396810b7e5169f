"""The primitives of `torch.func` and of forward-mode AD, and the wrappers that they put around tensors.

A transform enters a *level*, wraps its arguments for that level, calls the user's function, unwraps the results and
leaves the level. The rest of `torch.func` is ordinary Python.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch

C: Any = torch._C
_F, _A = C._functorch, C._autograd

ENTER_DUAL_LEVEL, EXIT_DUAL_LEVEL = C._enter_dual_level, C._exit_dual_level
# A transform starts with one of these.
OPENERS = (
    _F._vmap_increment_nesting,
    _F._grad_increment_nesting,
    _F._jvp_increment_nesting,
    ENTER_DUAL_LEVEL,
    _A._saved_tensors_hooks_disable,
)
# These leave a level, or set a switch that a transform restores before it ends.
SWITCHES = (
    _F._vmap_decrement_nesting,
    _F._grad_decrement_nesting,
    _F._jvp_decrement_nesting,
    EXIT_DUAL_LEVEL,
    _A._saved_tensors_hooks_enable,
    _F.set_inplace_requires_grad_allowed,
    C._set_fwd_grad_enabled,
)
_LEAVE = {
    _F.TransformType.Vmap: _F._vmap_decrement_nesting,
    _F.TransformType.Grad: _F._grad_decrement_nesting,
    _F.TransformType.Jvp: _F._jvp_decrement_nesting,
    _F.TransformType.Functionalize: _F._func_decrement_nesting,
}
WRAPPERS = (_F._add_batch_dim, _F._remove_batch_dim, _F._wrap_for_grad, _F._unwrap_for_grad)
# The answers of these follow from the `settings` at the start of a call and from the primitives that it has run.
QUERIES = (
    C._are_functorch_transforms_active,
    C._is_fwd_grad_enabled,
    _A._saved_tensors_hooks_get_disabled_error_message,
    _F.get_inplace_requires_grad_allowed,
    _F.get_dynamic_layer_stack_depth,
    _F.maybe_current_level,
    _F.maybe_get_level,
    _F.maybe_get_bdim,
    _F.is_batchedtensor,
    _F.is_gradtrackingtensor,
    _F.is_functorch_wrapped_tensor,
)
ENTER_FUNCTIONALIZE = _F._func_increment_nesting
# Forward-mode AD makes the tangent of a constant with this op. Its result has no memory, and is marked as all zeros.
ZERO_TANGENT = torch.ops.aten._efficientzerotensor.default
CAST = torch.ops.aten._to_copy.default

is_wrapped = _F.is_functorch_wrapped_tensor
depth = _F.get_dynamic_layer_stack_depth

# These load a part of torch once, or look for a mode of `torch.export`, under which nothing is recorded.
_PREPARATIONS = {
    ("torch._functorch.predispatch", "lazy_load_decompositions"),
    ("torch._functorch.vmap", "lazy_load_decompositions"),
    ("torch.autograd.forward_ad", "_maybe_load_decompositions"),
    ("torch._export.utils", "_maybe_find_pre_dispatch_tf_mode_for_export"),
}


def is_preparation(fn: Any) -> bool:
    """Return whether `fn` is a step of a transform that returns None, and that need not run a second time."""
    return type(fn) is FunctionType and (fn.__module__, fn.__name__) in _PREPARATIONS


def disables_compiled_autograd(fn: Any) -> bool:
    """Return whether `fn` makes the context in which a transform keeps Dynamo out of its backward."""
    return type(fn) is FunctionType and (fn.__module__, fn.__name__) == ("torch._dynamo.compiled_autograd", "_disable")


def import_what_follows(primitive: Any) -> None:
    """Import Dynamo if `primitive` starts a `grad`, which would import it later, in code that cannot be interpreted."""
    if primitive is _F._grad_increment_nesting:
        importlib.import_module("torch._dynamo.compiled_autograd")


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor inside all the wrappers that transforms have put around it. It has the batch sizes."""
    while is_wrapped(tensor):
        tensor = _F.get_unwrapped(tensor)
    return tensor


def requires_grad(tensor: torch.Tensor) -> bool:
    """Return whether a tensor requires grad at any level. A wrapper of `vmap` itself always says that it does not."""
    return tensor.requires_grad or (is_wrapped(tensor) and requires_grad(_F.get_unwrapped(tensor)))


class Settings(NamedTuple):
    """The thread's switches that a transform changes and restores."""

    forward_grad: bool
    may_require_grad: bool
    hooks_refused: str | None  # the error that entering saved-tensor hooks would raise


def settings() -> Settings:
    hooks_refused = _A._saved_tensors_hooks_get_disabled_error_message()
    return Settings(C._is_fwd_grad_enabled(), _F.get_inplace_requires_grad_allowed(), hooks_refused)


def _restore(before: Settings) -> None:
    C._set_fwd_grad_enabled(before.forward_grad)
    _F.set_inplace_requires_grad_allowed(before.may_require_grad)
    if before.hooks_refused is None:
        _A._saved_tensors_hooks_enable()


@contextmanager
def unwinding(*, enters_dual_level: bool) -> Iterator[None]:
    """Run a block of primitives. If it raises, leave the levels that it has entered and restore the settings."""
    outer_depth, before = depth(), settings()
    try:
        yield
    except BaseException:
        while depth() > outer_depth:  # torch has a function for this loop, which fails in 2.10
            _LEAVE[_F.peek_interpreter_stack().key()]()
        if enters_dual_level:
            with suppress(RuntimeError):  # torch does not say whether the level is still open
                EXIT_DUAL_LEVEL(level=0)
        _restore(before)
        raise


@contextmanager
def without_levels() -> Iterator[None]:
    """Set the thread's levels aside, so that those which the block enters are numbered from 1."""
    outer = [_F.pop_dynamic_layer_stack() for _ in range(depth())]
    try:
        yield
    finally:
        for level in reversed(outer):
            _F.push_dynamic_layer_stack(level)
