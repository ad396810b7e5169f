"""Makes Triton's interpreter run the same source as a GPU, so that kernels can be tested on a CPU.

The interpreter lacks libdevice, inline PTX, asserts, TF32 and bfloat16 arithmetic, and has a few bugs. It has no hooks
for mending those, so `like_a_gpu` patches it for the length of one launch. This module is the only one that patches the
interpreter, and it is imported only when TRITON_INTERPRET is set.

`standalone.py` copies this module's source into reproducers, so it may import only `_process` from jitcore.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from jitcore._process import without_warnings


def _in_numpy(name: str, *args: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(getattr(np, name)(*(arg.numpy() for arg in args))))


# Torch's vector code for these is less exact than libdevice near overflow or underflow.
_FROM_NUMPY = {name: partial(_in_numpy, name) for name in ("fmod", "log1p", "sinh", "cosh")}


class Libdevice:
    """A stand-in for Triton's `libdevice` module, which computes each function with torch."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = _FROM_NUMPY.get(name) or getattr(torch.ops.aten, "round" if name == "rint" else name)

        def call(*args: Any) -> Any:
            widest = max(args, key=lambda arg: len(arg.shape))
            data = function(*(torch.from_numpy(np.array(arg.handle.data)) for arg in args)).numpy()
            kind = tl.block_type(widest.dtype, list(data.shape)) if widest.shape else widest.dtype
            return tl.tensor(interpreter.TensorHandle(data, widest.dtype), kind)

        return call


def prepare(kernel: Any) -> None:
    """Give a kernel the stand-in for libdevice, and let it call its helpers as plain Python functions.

    The interpreter would patch the whole language again for each call of a helper.
    """
    namespace = kernel.fn.__globals__
    jitted = {name: value for name, value in namespace.items() if isinstance(value, interpreter.InterpretedFunction)}
    namespace.update({name: helper.fn for name, helper in jitted.items() if helper is not kernel})
    namespace["libdevice"] = Libdevice()


def _flushed(x: torch.Tensor) -> torch.Tensor:
    """Return `x` with zeros in place of its denormals."""
    return torch.ops.aten.where(x.abs() < torch.finfo(x.dtype).tiny, x * 0, x)


# The instructions that helpers use, each from one 32-bit value to another of the same type.
PTX: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;": lambda x: x.bfloat16().float(),
    "mov.b32 $0, $1;": lambda x: x,
    "ex2.approx.ftz.f32 $0, $1;": lambda x: _flushed(torch.ops.aten.exp2(x)),
    "rcp.approx.ftz.f32 $0, $1;": lambda x: _flushed(torch.ops.aten.reciprocal(_flushed(x))),
}


def _inline_ptx(text: str, constraints: str, values: list[Any], *options: Any) -> Any:
    (operand,) = values
    result = interpreter.TensorHandle(PTX[text](torch.from_numpy(np.array(operand.data))).numpy(), operand.dtype)
    return SimpleNamespace(get_result=lambda position: result)


def _reduce(self: Any, operands: Any, general: Callable[..., Any] = interpreter.ReduceOps.generic_reduce) -> Any:
    """Reduce with a helper as the combining function. The interpreter would call it once for each element."""
    extreme = {"max_or_nan": np.max, "min_or_nan": np.min}.get(getattr(self.combine_fn, "__name__", ""))
    return self.min_max(operands[0], extreme) if extreme else general(self, operands)


def _cast(source: Any, target: Any) -> Any:
    """Cast as a GPU does. The interpreter's own conversion to bfloat16 does not round to the nearest value."""
    if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
        bits = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return interpreter.InterpreterBuilder.cast_impl(interpreter.interpreter_builder, source, target)


def _binary(left: Any, right: Any, op: Any) -> Any:
    """Apply a binary op, and give a comparison the type bool."""
    result = interpreter.InterpreterBuilder.binary_op(interpreter.interpreter_builder, left, right, op)
    # The interpreter gives a comparison the type of its operands, and would then broadcast it as that type.
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _fma(a: Any, b: Any, c: Any) -> Any:
    """Multiply and add with one rounding. The interpreter's own rounds the product too."""
    data = torch.ops.aten.addcmul(*(torch.from_numpy(np.array(operand.data)) for operand in (c, a, b))).numpy()
    return interpreter.TensorHandle(data, c.dtype.scalar)


def _dot(a: Any, b: Any, accumulator: Any, precision: Any, *options: Any) -> Any:
    """Multiply matrices as tensor cores do. The interpreter would multiply the bits of bfloat16, and ignore TF32."""

    def operand(handle: Any) -> Any:
        if handle.dtype.scalar == tl.bfloat16:
            return _cast(handle, tl.float32)
        if handle.dtype.scalar == tl.float32 and precision.name == "TF32":  # the 13 lowest bits are not read
            return interpreter.TensorHandle((handle.data.view(np.int32) & -(1 << 13)).view(np.float32), tl.float32)
        return handle

    builder = interpreter.interpreter_builder
    return interpreter.InterpreterBuilder.create_dot(builder, operand(a), operand(b), accumulator, precision, *options)


def _assert(condition: Any, message: str) -> None:
    if not condition.data.all():
        raise AssertionError(message)


def _argument(value: Any, convert: Callable[[Any], Any] = interpreter._implicit_cvt) -> Any:
    """Convert an argument of a kernel. The interpreter would leave a float as a constant, whose zero has no sign."""
    if type(value) is not float:
        return convert(value)
    return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.float64), tl.float64)


def _patch_tensor(tensor: Any, *scope: Any, patch: Callable[..., Any] = interpreter._patch_lang_tensor) -> None:
    """Patch Triton's tensor class as the interpreter does, and then mend its `__index__`.

    Triton 3.6 takes `int` of an array for a loop's bound, which newer NumPy refuses. The interpreter sets this
    attribute itself, so ours lasts only as long as its own patch would.
    """
    patch(tensor, *scope)
    tensor.__index__ = lambda self: int(self.handle.data.item())


@contextmanager
def like_a_gpu() -> Iterator[None]:
    """Patch Triton's interpreter within the block, and restore it afterwards."""
    builder = interpreter.interpreter_builder
    # One thread at a time, because these patches and the interpreter's own are seen by the whole process. Warnings are
    # silenced because NumPy warns about masked lanes.
    with without_warnings(), np.errstate(all="ignore"):
        before = dict(vars(builder))
        builder.options = replace(builder.options, debug=True, sanitize_overflow=False)
        builder.cast_impl, builder.binary_op, builder.create_assert = _cast, _binary, _assert
        builder.create_fma, builder.create_inline_asm, builder.create_dot = _fma, _inline_ptx, _dot
        reduce, interpreter.ReduceOps.generic_reduce = interpreter.ReduceOps.generic_reduce, _reduce
        convert, interpreter._implicit_cvt = interpreter._implicit_cvt, _argument
        patch, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, _patch_tensor
        try:
            yield
        finally:
            interpreter._implicit_cvt, interpreter._patch_lang_tensor = convert, patch
            interpreter.ReduceOps.generic_reduce, builder.__dict__ = reduce, before
