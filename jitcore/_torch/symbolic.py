"""Wraps torch's fake tensors and symbolic numbers.

A symbolic number, such as a `torch.SymInt`, holds a SymPy expression and belongs to a shape environment. Whenever code
branches on such a number, the environment takes the branch that the recorded values give, and logs a guard.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from jitcore._torch.dispatch import below_autograd

# The logger to which torch writes a traceback whenever a fake kernel raises.
FAKE_TENSOR_LOGGER = FakeTensor.__module__
_BEFORE_2_13 = torch.__version__ < "2.13"


# Fake tensors
_META, _without_dispatch = torch.device("meta"), torch._C._DisableTorchDispatch


class TracingMode(TorchDispatchMode):
    """A dispatch mode that does not turn Dynamo off and on again around each op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def fake_like(mode: FakeTensorMode, proxy: Any, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """Return a fake tensor with a proxy's dtype and device and the given layout, in a storage of its own."""
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides) if type(n) is not int or n)
    with _disable_current_modes(), below_autograd():
        meta = torch.empty(size, dtype=proxy.dtype, device="meta").as_strided(shape, strides, offset)
    return FakeTensor(mode, meta, proxy.device)


class FakeResults:
    """Makes the fake tensors of one mode. Most of `FakeTensor`'s constructor runs only for the first on a device."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._attributes: dict[torch.device, dict[str, Any]] = {}

    def like(self, proxy: Any, base: torch.Tensor | None) -> torch.Tensor:
        """Return a fake tensor like a proxy of fixed sizes, as a view of `base` if there is one."""
        with _without_dispatch():
            meta = torch.empty_strided(proxy.shape, proxy.strides, dtype=proxy.dtype, device=_META)
            if base is not None:
                meta.set_(base.untyped_storage(), proxy.offset, proxy.shape, proxy.strides)
            if (device := proxy.device) not in self._attributes:
                self._attributes[device] = vars(FakeTensor(self._mode, meta, device))
            fake = torch.Tensor._make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device)
        torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(self._attributes[device])
        return fake


def has_known_value(tensor: torch.Tensor) -> bool:
    """Return whether torch follows the value of a fake tensor, as it does for a small constant."""
    return getattr(tensor, "constant", tensor) is not None


def has_value_dependent_sizes(error: Exception) -> bool:
    """Return whether a fake kernel raised `error` because the sizes of its results depend on a tensor's values."""
    return isinstance(error, DynamicOutputShapeException)


def reads_a_value(error: Exception) -> bool:
    """Return whether a fake kernel raised `error` because it has to return a tensor's value, as `item` does."""
    return isinstance(error, DataDependentOutputException)


@contextmanager
def _pooling_without_parity_guards() -> Iterator[None]:
    """Replace the floor division in the meta kernels of pooling by Python's, for the whole process.

    Before torch 2.13, `div_rtn` branches on the remainder, so each pooling guards on the parity of a symbolic size.
    The replacement is what 2.13 has, and gives the same results, so other threads come to no harm.
    """
    meta: Any = sys.modules["torch._meta_registrations"]
    original, meta.div_rtn = meta.div_rtn, operator.floordiv
    try:
        yield
    finally:
        meta.div_rtn = original


@contextmanager
def python_dispatcher() -> Iterator[None]:
    """Use the meta kernels that are written in Python, which keep sizes symbolic, in place of those in C++."""
    from torch._dispatch.python import enable_python_dispatcher

    with _pooling_without_parity_guards() if _BEFORE_2_13 else nullcontext(), enable_python_dispatcher():
        yield


def with_symbolic_matmul(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`, which multiplies matrices, in a way that keeps their sizes symbolic.

    Before torch 2.13, the C++ `matmul` reads sizes as integers. Its counterpart in the Python dispatcher does not.
    """
    with python_dispatcher() if _BEFORE_2_13 else nullcontext():
        return fn(*args, **kwargs)


# Symbolic numbers


def shape_environment() -> Any:
    """Return a new shape environment, in which an op raises if its result or its result's sizes depend on values."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)


def new_symbol(env: Any, name: str, hint: Any, *, is_size: bool) -> Any:
    """Return a new SymInt or SymFloat whose recorded value is `hint`.

    The environment assumes that a size is at least 2. It is not told a float's value, so an op that needs it raises.
    """
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    if type(hint) is float:
        with env.ignore_fresh_unbacked_symbols():
            return env.create_unbacked_symfloat()
    create = env.create_symbol if is_size else env.create_unspecified_symbol
    return symint_of(env, create(hint, ConstantSource(name), DimDynamic.DYNAMIC), hint)


def unknown_value_error() -> type[Exception]:
    """Return the exception that an op raises if it needs the value of a float from `new_symbol`."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def expression_of(number: torch.SymInt | torch.SymFloat) -> Any:
    """Return the SymPy expression of a symbolic number, with its environment's replacements applied."""
    return number.node.expr


def symint_of(env: Any, expression: Any, hint: int) -> torch.SymInt:
    """Return the SymInt for a SymPy expression whose recorded value is `hint`."""
    return env.create_symintnode(expression, hint=hint)


def is_maximum(expression: Any) -> bool:
    """Return whether an expression is a `Max`. SymPy and torch each have a class of that name."""
    return type(expression).__name__ == "Max"


def python_source(expression: Any) -> str:
    """Return Python source for a SymPy expression. The source may use the modules `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


# What a shape environment has learnt


def guard_count(env: Any) -> int:
    """Return how many guards a shape environment has logged."""
    return len(env.guards)


def guards_from(env: Any, start: int) -> list[Any]:
    """Return the conditions of an environment's guards as SymPy expressions, leaving out the first `start`."""
    return [guard.expr for guard in env.guards[start:]]


def replacement_count(env: Any) -> int:
    """Return how many symbols an environment has replaced, because a guard made each equal to another expression."""
    return len(env.replacements)


def with_replacements(env: Any, expression: Any) -> Any:
    """Return a SymPy expression with an environment's replacements applied."""
    return env.replace(expression)


def lower_bound(env: Any, expression: Any) -> int | None:
    """Return the least value that an environment's guards allow an integer expression, or None if there is none."""
    bound = env.bound_sympy(expression).lower
    return int(bound) if bound.is_Integer else None
