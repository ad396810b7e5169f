"""A kernel description as Triton source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from jitcore.executors.index import Digit, Index, Variable
from jitcore.executors.kernel import Kernel, Store, distinct_bytes
from jitcore.executors.scalars import Scalar, in_order
from jitcore.executors.triton import operations
from jitcore.executors.triton.schedule import Schedule
from jitcore.ir import prims
from jitcore.ir.values import Proxy

_BLOCK = "[XBLOCK, RBLOCK]"
_COMBINE = {"sum": "add", "amax": "maximum", "amin": "minimum"}


def _identity(reduction: Scalar) -> float:
    if reduction.op == "sum":
        return 0
    if reduction.dtype.is_floating_point:
        return -math.inf if reduction.op == "amax" else math.inf
    limits = torch.iinfo(reduction.dtype)
    return limits.min if reduction.op == "amax" else limits.max


def _digit(digit: Digit) -> str:
    plain = type(digit.base) is Variable
    text, bound = (digit.base.name, digit.base.size) if plain else (f"({_index(digit.base)})", digit.base.largest + 1)
    text += f" // {digit.divisor}" if digit.divisor > 1 else ""
    return text + (f" % {digit.size}" if digit.divisor * digit.size < bound else "")


def _index(index: Index) -> str:
    terms = sorted(index.terms, key=lambda term: -term[1])
    parts = [_digit(digit) if scale == 1 else f"{_digit(digit)} * {scale}" for digit, scale in terms]
    return " + ".join([*parts, *([str(index.constant)] if index.constant or not parts else [])])


class Emitter:
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        region = kernel.region
        touched = {load.tensor for load in kernel.loads} | {store.tensor for store in kernel.stores}
        self.used = [position for position, proxy in enumerate(region.inputs) if proxy in touched]
        self.pointers: dict[Proxy, str] = {region.inputs[position]: f"in{n}" for n, position in enumerate(self.used)}
        self.pointers |= {proxy: f"out{n}" for n, proxy in enumerate(region.outputs)}
        self.ragged = {kernel.x: kernel.x.size % schedule.x_block, kernel.r: kernel.r.size % schedule.r_block}
        indices = [scalar.index for scalar in kernel.scalars] + [store.index for store in kernel.stores]
        reach = max(kernel.x.size + schedule.x_block, kernel.r.size + schedule.r_block, *map(_reach, indices))
        self.widen = ".to(tl.int64)" if reach >= 2**31 else ""
        self.names: dict[Scalar, str] = {}
        self.lines: list[str] = []
        self.indent = "    "
        self.count = 0
        self.bytes_loaded = 0  # by loops over r, each counted apart
        self.source = self._function()

    def _line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def _assign(self, text: str, prefix: str = "v") -> str:
        self.count += 1
        self._line(f"{prefix}{self.count} = {text}")
        return f"{prefix}{self.count}"

    def _mask(self, variables: set[Variable]) -> str:
        masks = [f"{v.name}_mask" for v in (self.kernel.x, self.kernel.r) if v in variables and self.ragged[v]]
        return f", mask={' & '.join(masks)}" if masks else ""

    def _address(self, tensor: Proxy, index: Index) -> str:
        return self.pointers[tensor] + (f" + ({_index(index)})" if index != Index() else "")

    def _expression(self, scalar: Scalar) -> str:
        if scalar.tensor:
            load = f"tl.load({self._address(scalar.tensor, scalar.index)}{self._mask(scalar.index.variables())})"
            return f"{load}.to(tl.float32)" if scalar.dtype in prims.HALVES else load
        if scalar.op == "constant" or (scalar.op == "index" and not scalar.index.terms):
            return operations.constant(scalar.index.constant if scalar.op == "index" else scalar.value, scalar.dtype)
        if scalar.op == "index":
            return f"({_index(scalar.index)}).to(tl.int64)"
        return operations.apply(scalar, [self.names[operand] for operand in scalar.operands])

    def _missing(self, roots: Sequence[Scalar]) -> list[Scalar]:
        return in_order(roots, self.names)

    def _compute(self, scalars: Sequence[Scalar]) -> None:
        for scalar in scalars:
            self.names[scalar] = self._assign(self._expression(scalar))

    def _define(self, variable: Variable, start: str, block: str, axis: str) -> None:
        self._line(f"{variable.name} = {start}tl.arange(0, {block}){self.widen}{axis}")
        if self.ragged[variable]:
            self._line(f"{variable.name}_mask = {variable.name} < {variable.size}")

    @contextmanager
    def _over_row(self, roots: Sequence[Scalar]) -> Iterator[None]:
        """Compute `roots` for each block of the row. What does not vary along it is computed once, before."""
        needed, varying = self._missing(roots), self.kernel.varying
        if not self.schedule.looped:
            self._compute(needed)
            yield
            return
        self._compute([scalar for scalar in needed if scalar not in varying])
        self._line(f"for start in range(0, {self.kernel.r.size}, RBLOCK):")
        self.indent += "    "
        self._define(self.kernel.r, "start + ", "RBLOCK", "[None, :]")
        self._compute([scalar for scalar in needed if scalar in varying])
        self.bytes_loaded += distinct_bytes((s.tensor, s.index) for s in needed if s.tensor and s in varying)
        yield
        self.indent = self.indent[:-4]
        self.names = {scalar: name for scalar, name in self.names.items() if scalar not in varying}

    def _reduce(self, reductions: list[Scalar]) -> None:
        blocks = {}
        if self.schedule.looped:
            blocks = {s: self._assign(operations.constant(_identity(s), s.dtype, _BLOCK), "total") for s in reductions}
        with self._over_row([scalar.operands[0] for scalar in reductions]):
            for scalar in reductions:
                value = f"tl.broadcast_to({self.names[scalar.operands[0]]}, {_BLOCK})"
                if self.ragged[self.kernel.r]:
                    value = f"tl.where(r_mask, {value}, {operations.constant(_identity(scalar), scalar.dtype)})"
                if self.schedule.looped:
                    step = Scalar(_COMBINE[scalar.op], scalar.dtype, scalar.operands)
                    self._line(f"{blocks[scalar]} = {operations.apply(step, [blocks[scalar], value])}")
                else:
                    blocks[scalar] = self._assign(value)
        for scalar, block in blocks.items():
            result = f"tl.{scalar.op.removeprefix('a')}({block}, 1)[:, None]"
            if scalar.op != "sum" and scalar.dtype.is_floating_point:  # `tl.max` skips NaN
                spoilt = f"tl.max(({block} != {block}).to(tl.int32), 1)[:, None] != 0"
                result = f"tl.where({spoilt}, {operations.constant(math.nan, scalar.dtype)}, {result})"
            self.names[scalar] = self._assign(result)

    def _store(self, stores: list[Store]) -> None:
        kernel = self.kernel
        # Several threads may hold one element, and all must have loaded it before one stores it.
        if not {store.tensor for store in stores}.isdisjoint(load.tensor for load in kernel.loads):
            self._line("tl.debug_barrier()")
        for tensor, index, value in stores:
            variables = index.variables()
            address = self._address(tensor, index) + ("" if kernel.x in variables else " + x")  # x is 0 then
            narrow = f".to({operations.TYPES[tensor.dtype]})" if tensor.dtype in prims.HALVES else ""
            self._line(f"tl.store({address}, {self.names[value]}{narrow}{self._mask(variables)})")

    def _function(self) -> str:
        kernel, reduces = self.kernel, self.kernel.r.size > 1
        self._define(kernel.x, f"tl.program_id(0){self.widen} * XBLOCK + ", "XBLOCK", "[:, None]" if reduces else "")
        if reduces and not self.schedule.looped:
            self._define(kernel.r, "", "RBLOCK", "[None, :]")
        for reductions in kernel.rounds:
            self._reduce(reductions)
        along = [store for store in kernel.stores if kernel.r in store.index.variables()]
        once = [store for store in kernel.stores if store not in along]
        self._compute(self._missing([store.value for store in once]))
        if along:
            with self._over_row([store.value for store in along]):
                self._store(along)
        self._store(once)
        parameters = [*self.pointers.values(), "XBLOCK: tl.constexpr", *["RBLOCK: tl.constexpr"] * reduces]
        return "\n".join(["@triton.jit", f"def {kernel.name}({', '.join(parameters)}):", *self.lines, ""])


def _reach(index: Index) -> int:
    inner = [_reach(digit.base) for digit, _ in index.terms if type(digit.base) is Index]
    return max([abs(index.constant), index.largest, *inner])
