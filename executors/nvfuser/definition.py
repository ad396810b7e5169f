"""Builds the Python source of a FusionDefinition, one statement at a time."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jitcore.ir import prims
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Expression, Size, Symbol
from jitcore.ir.trace import Trace

_TYPES = {
    torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float", torch.float64: "Double",
    torch.int32: "Int32", torch.int64: "Int", torch.bool: "Bool",
}  # fmt: skip
_VIEWS = ("broadcast_in_dim", "squeeze", "reshape", "permute", "slice")
_MAX_RANK = 8
_CONVERSIONS = {torch.float32: "ctypes.c_float({}).value", torch.float64: "float({})", torch.bool: "bool({})"}


class Unsupported(Exception):
    """nvFuser cannot express this region."""


class Val(NamedTuple):
    """A tensor or a scalar of the definition. Its `repr` is the name of its variable."""

    name: str
    dtype: torch.dtype
    shape: Shape | None  # None for a scalar
    filled: bool = False  # none of its dimensions is a broadcast, so it can be stored over an input

    def __repr__(self) -> str:
        return self.name


def type_of(dtype: torch.dtype) -> Val:
    """Return nvFuser's DataType for a dtype, or raise Unsupported."""
    if dtype not in _TYPES:
        raise Unsupported(f"it has no {dtype}")
    return Val(f"DataType.{_TYPES[dtype]}", dtype, None)


def _as_held(value: float, dtype: torch.dtype) -> float:
    """Return a float as it is after rounding to float32 or float64."""
    return struct.unpack("f", struct.pack("f", value))[0] if dtype is torch.float32 else value


class Definition:
    """The statements of a FusionDefinition so far. Equal statements are made only once."""

    def __init__(self, region: Trace) -> None:
        self._positions = {symbol: n for n, symbol in enumerate(region.symbols, len(region.inputs))}
        self._made: dict[tuple[str, str], Val] = {}  # by expression and, for an input, its argument's source
        self._outputs: list[str] = []
        self._viewed: dict[Val, Val] = {}
        self._returned = 0

    def assign(
        self, text: str, dtype: torch.dtype, shape: Shape | None, filled: bool = False, argument: str = ""
    ) -> Val:
        """Return the value of an expression. For an input, `argument` is the source of what `launch` passes for it."""
        if len(shape or ()) > _MAX_RANK:
            raise Unsupported(f"it has more than {_MAX_RANK} dimensions")
        return self._made.setdefault((text, argument), Val(f"v{len(self._made)}", dtype, shape, filled))

    def call(self, op: str, *args: Any, dtype: torch.dtype, shape: Sequence[Size] | None, filled: bool = False) -> Val:
        """Return the result of one of nvFuser's ops, which has the given dtype and shape."""
        text = f"fd.ops.{op}({', '.join(map(repr, args))})"
        result = self.assign(text, dtype, None if shape is None else tuple(shape), filled)
        if op in _VIEWS:
            self._viewed[result] = self.viewed(args[0])
        return result

    def viewed(self, value: Val) -> Val:
        """Return the value that this one is a view of, or this one itself if it is no view."""
        return self._viewed.get(value, value)

    def copy(self, op: str, value: Val, *args: Any) -> Val:
        """Apply an op for the next output alone, since two outputs that are one value would share their memory."""
        text = f"fd.ops.{op}({', '.join(map(repr, (value, *args)))})  # result {self._returned}"
        return self.assign(text, value.dtype, value.shape)

    def tensor(self, argument: str, dtype: torch.dtype, shape: Shape, strides: Shape) -> Val:
        """Define an input tensor. From the strides, nvFuser works out its contiguity, order and expanded dimensions."""
        text = f"fd.define_tensor(sizes={[*shape]}, strides={[*strides]}, dtype={type_of(dtype)}, static_sizes=True)"
        return self.assign(
            text, dtype, shape, all(stride or size == 1 for size, stride in zip(shape, strides)), argument
        )

    def scalar(self, argument: str, dtype: torch.dtype) -> Val:
        """Define a number that is passed at run time. `argument` is the source that computes it in `launch`."""
        return self.assign(f"fd.define_scalar(None, {type_of(dtype)})", dtype, None, argument=argument)

    def _computed(self, number: Expression) -> str:
        """Return the source that computes a symbolic number in `launch`.

        The expression is in a lambda, so that a symbol's name cannot hide a variable of `launch`.
        """
        given = ", ".join(f"inputs[{self._positions[symbol]}]" for symbol in number.symbols)
        return (
            given if type(number) is Symbol else f"(lambda {', '.join(map(repr, number.symbols))}: {number})({given})"
        )

    def constant(self, value: Any, dtype: torch.dtype) -> Val:
        """Return a number with an explicit type, since a bare float would make the arithmetic around it float64."""
        dtype = prims.compute_dtype(dtype)
        if isinstance(value, Expression):
            return self.scalar(_CONVERSIONS.get(dtype, "int({})").format(self._computed(value)), dtype)
        if not dtype.is_floating_point:
            text = repr(bool(value) if dtype is torch.bool else int(value))
        elif not math.isfinite(value):
            text = f'float("{value}")'
        elif _as_held(short := float(f"{value:.6g}"), dtype) == _as_held(value, dtype):
            text = repr(short)
        else:  # nvFuser's own reproducers print six digits, so a literal would be another number there
            return self.scalar(repr(_as_held(float(value), dtype)), dtype)
        return self.assign(f"fd.define_scalar({text}, {type_of(dtype)})", dtype, None)

    def output(self, value: Val) -> str:
        """Add an output, and return the source that names it in `launch`."""
        self._outputs.append(f"fd.add_output({value})")
        self._returned += 1
        return f"results[{self._returned - 1}]"

    def overwrite(self, destination: Val, value: Val) -> None:
        """Store a value over an input tensor."""
        self._outputs.append(f"fd.add_output(fd.ops.set({value}), {destination})")

    def finish(self) -> tuple[str, list[str]]:
        """Return the source of `define`, without what no output needs, and the source of each input's argument."""
        lines, arguments = self._outputs[::-1], []
        needed = set(re.findall(r"\bv\d+", " ".join(lines)))
        for (text, argument), value in reversed(self._made.items()):
            if value.name in needed:
                needed.update(re.findall(r"\bv\d+", text))
                lines.append(f"{value} = {text}")
                if argument:
                    arguments.append(argument)
        return "def define(fd):\n" + "".join(f"    {line}\n" for line in reversed(lines)), arguments[::-1]
