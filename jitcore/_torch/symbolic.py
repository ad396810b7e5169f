"""Makes fake tensors and torch's symbolic numbers."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from jitcore._torch.dispatch import below_autograd


def fake_like(mode: FakeTensorMode, proxy: Any, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """A fake tensor with a proxy's dtype and device, in a storage of its own."""
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides) if type(n) is not int or n)
    with _disable_current_modes(), below_autograd():
        meta = torch.empty(size, dtype=proxy.dtype, device="meta").as_strided(shape, strides, offset)
    return FakeTensor(mode, meta, proxy.device)


@contextmanager
def python_dispatcher() -> Iterator[None]:
    """Lets the meta kernels that are written in Python, and keep sizes symbolic, take the place of C++ ones."""
    from torch._dispatch.python import enable_python_dispatcher

    # In torch 2.10 this floor division asks for the remainder, so that each pooling would guard on parity.
    meta: Any = sys.modules["torch._meta_registrations"]
    divide, meta.div_rtn = meta.div_rtn, operator.floordiv
    try:
        with enable_python_dispatcher():
            yield
    finally:
        meta.div_rtn = divide


def shape_environment() -> Any:
    """It has no sizes that depend on values: an op that makes one has to raise."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)


def new_symbol(env: Any, name: str, hint: Any, *, is_size: bool) -> Any:
    """A float has no hint there, so that an op which needs its value raises."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    if type(hint) is float:
        with env.ignore_fresh_unbacked_symbols():
            return env.create_unbacked_symfloat()
    create = env.create_symbol if is_size else env.create_unspecified_symbol
    return env.create_symintnode(create(hint, ConstantSource(name), DimDynamic.DYNAMIC), hint=hint)


def unknown_value_error() -> type[Exception]:
    """What asking for the value of such a float raises."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def python_source(expression: Any) -> str:
    """Of a SymPy expression. It may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def with_symbolic_matmul(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An older torch's C++ matmul reads sizes as integers. Its twin in the Python dispatcher does not."""
    with python_dispatcher() if torch.__version__ < "2.13" else nullcontext():
        return fn(*args, **kwargs)
