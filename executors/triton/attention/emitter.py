"""What the emitters of attention's kernels share: parameters, tiles of tensors, and the sweep over kept blocks.

In the source, `b`, `h`, `i` and `j` are the batch, the head, the queries and the keys of a tile of scores. Of `i` and
`j`, the one that the program owns runs down the tile, and the one that it sweeps runs across.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.triton import operations
from jitcore.executors.triton.attention.integers import narrowed
from jitcore.executors.triton.attention.tiles import padded
from jitcore.executors.triton.blocks import Extents, Schedule
from jitcore.executors.triton.writer import Writer
from jitcore.ir.attention.lowered import FULL, PARTIAL, SLOTS
from jitcore.ir.sizes import Size, divides
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Store, SubKernel
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import Scalar, in_order

LOG2_E, LN_2 = "1.4426950408889634", "0.6931471805599453"
MINUS_INFINITY = 'float("-inf")'


def ceil_div(size: Size, step: int) -> Size:
    return (size + step - 1) // step


class Step(NamedTuple):
    """The body of one of the loops of a sweep."""

    applies_mask: bool  # whether the mask function may drop points


class Emitter:
    """Writes the `source` of an attention kernel. It has the attributes that `KernelEmitter` describes."""

    def __init__(self, kernel: Any, schedule: Schedule, extents: Extents, wide: bool) -> None:
        self.kernel, self.wide, self.blocks = kernel, wide, schedule.blocks[0]
        self._printer = printer = Parameters(kernel, "//")
        names = {tensor: name for name, tensor in reversed([*kernel.tensors()])}
        printer.inputs = [(n, False) for n, tensor in enumerate(kernel.region.inputs) if tensor in names]
        printer.tensors = {t: names[t] for t in (*kernel.region.inputs, *kernel.region.outputs) if t in names}
        self.parameters, self.seeds, self.inputs, self.size = (
            printer.tensors,
            printer.seeds,
            printer.inputs,
            printer.size,
        )
        self.programs: Size = 0
        self.bytes_reread = 0
        roots = kernel.roots
        self._scalars = {scalar: scalar for scalar in in_order(roots)} if wide else narrowed(roots)
        self.b, self.h, self.i, self.j = kernel.point.variables
        stores = [Store(kernel.region.nodes[0].result, Index(), self._scalars[root]) for root in roots]
        self.writer = Writer(SubKernel(self.i, self.j, stores), self.blocks, printer, [], "", wide)
        self.line, self.block = self.writer.line, self.writer.block
        self.emit()
        self.numbers = printer.numbers
        self.source = "\n".join([*self._header(), *self.writer.lines, ""])

    def emit(self) -> None:
        """Write the body of the kernel, and set `programs`."""
        raise NotImplementedError

    def _header(self) -> list[str]:
        typed = (f"{name}: tl.float64" if type(number.hint) is float else name for number, name in self.numbers)
        lines = ["@triton.jit", f"def {self.kernel.name}({', '.join((*self.parameters.values(), *typed))}):"]
        if self.wide:
            lines += (f"    {name} = tl.full([], {name}, tl.int64)" for name in self._printer.factors.values())
        return lines

    def lines(self, *texts: str) -> None:
        for text in texts:
            self.line(text)

    # Positions

    def split_program(self, first: Size, **sizes: Size) -> None:
        """Take the next range of the grid, and define a variable for each of its axes. The first varies fastest."""
        self.line(f"program = tl.program_id(0){self.writer.widen}" + ("" if first == 0 else f" - {self.size(first)}"))
        count: Size = 1
        for name, size in sizes.items():
            quotient = "program" if count == 1 else f"program // {self.size(count)}"
            self.line(f"{name} = {quotient} % {self.size(size)}")
            count *= size
        self.programs = first + count

    @property
    def rows_of_tile(self) -> str:
        """The text of the numbers of the rows in the tile that the program owns, whose own number is `tile`."""
        return f"tile * {self.blocks.x} + tl.arange(0, {self.blocks.x})[:, None]"

    def own(self, variable: Variable) -> None:
        """Define the positions that the program owns as the rows of its tile."""
        valid = None if divides(self.blocks.x, variable.size) else f"{variable.name} < {self.size(variable.size)}"
        self.own_as(variable, self.rows_of_tile, valid)

    def own_as(self, variable: Variable, text: str, valid: str | None) -> None:
        self.writer.ragged = set()
        self.owned, self.swept = variable, self.j if variable == self.i else self.i
        self.writer.define(variable, text, valid)
        self.name_positions(self.b, self.h, variable)

    def name_positions(self, *variables: Variable) -> None:
        for position in self.kernel.point.positions:
            if position.value in variables and position in self._scalars:
                self.writer.names[self._scalars[position]] = position.value.name

    def valid(self, *variables: Variable) -> list[str]:
        """Return the masks of the lanes of these variables that lie before their ends."""
        return self.writer.mask(variables)

    # The functions of a point

    def varies_with(self, scalar: Scalar, variable: Variable) -> bool:
        return any(each.op == "argument" or each.value is variable for each in in_order([scalar]))

    def give(self, argument: Scalar, name: str) -> None:
        """Make a variable the score or its gradient."""
        if argument in self._scalars:
            self.writer.names[self._scalars[argument]] = name

    def evaluate(self, scalar: Scalar) -> str:
        """Write what an expression needs, and return its name."""
        self.writer.compute(self.writer.missing([self._scalars[scalar]]))
        return self.writer.names[self._scalars[scalar]]

    def evaluate_tile(self, scalar: Scalar) -> str:
        """Do what `evaluate` does, and return the text of the expression in the shape of a tile of scores."""
        name = self.evaluate(scalar)
        is_tile = any(each.op == "argument" for each in in_order([scalar]))
        return name if is_tile else f"tl.broadcast_to({name}, {list(self.blocks)})"

    def hoist(self, roots: Sequence[Scalar]) -> None:
        """Write the parts of some expressions that are the same all along a sweep."""
        for scalar in in_order(roots):
            if scalar.op != "constant" and not self.varies_with(scalar, self.swept):
                self.evaluate(scalar)

    def kept(self, step: Step, *, checks_owned: bool = False) -> str | None:
        """Return the name of the mask of the points that count in this step, or None if they all do."""
        tests = self.valid(self.swept, *[self.owned] * checks_owned)
        tests += [self.evaluate(self.kernel.keeps)] if step.applies_mask else []
        return self.writer.assign(" & ".join(tests), "kept") if len(tests) > 1 else next(iter(tests), None)

    # Sweeps

    def sweep(self, table: Proxy | None, parts: int = 1) -> Iterator[Step]:
        """Open each loop over the swept positions that the owned tile needs, for the caller to fill.

        With several `parts`, programs take turns at the steps, by their variable `part`.
        """

        def span(first: str, last: str) -> str:
            if parts == 1:
                return f"{first}, {last}"
            self.line(f"first = {first}")
            return f"first + (part + {parts} - first % {parts}) % {parts}, {last}, {parts}"

        length, step = self.swept.size, self.blocks.r
        whole, tiles = self.size(length // step), self.size(ceil_div(length, step))
        is_ragged = not divides(step, length)
        if table is None:
            for bounds, is_tail in [(("0", whole), False), ((whole, tiles), True)][length // step == 0 : 1 + is_ragged]:
                with self.steps(span(*bounds), is_ragged=is_tail):
                    yield Step(applies_mask=False)
            return
        row = f"tile // {ratio}" if (ratio := self.kernel.block // self.blocks.x) > 1 else "tile"
        self.line(f"row_of_runs = {self.address(table, 'b', 'h', row)}")
        scale = "" if self.kernel.block == step else f" * {self.kernel.block // step}"
        for kind, comment in (FULL, "keep every point"), (PARTIAL, "need the mask"):
            starts, ends = ((2 * kind + side) * SLOTS for side in (0, 1))
            self.line(f"# The blocks that {comment}.")
            with self.block(f"for run in range(tl.load(row_of_runs + {starts})):"):
                first, last = (f"tl.load(row_of_runs + {side + 1} + run){scale}" for side in (starts, ends))
                last = last if kind == FULL else f"tl.minimum({last}, {tiles})"
                with self.steps(span(first, last), is_ragged=is_ragged and kind == PARTIAL):
                    yield Step(applies_mask=kind == PARTIAL)

    @contextmanager
    def steps(self, bounds: str, *, is_ragged: bool) -> Iterator[None]:
        swept, step = self.swept, self.blocks.r
        with self.block(f"for step in range({bounds}):"):
            self.line(f"swept = (step * {step} + tl.arange(0, {step})){self.writer.widen}")
            self.writer.define(
                swept, "swept[None, :]", f"{swept.name} < {self.size(swept.size)}" if is_ragged else None
            )
            self.name_positions(swept)
            yield
            self.writer.ragged.discard(swept)

    # Tensors

    def address(self, tensor: Proxy, *coordinates: str) -> str:
        """Return the text of the address of an element. A dimension of size 1 is the same for all coordinates."""
        pairs = ((text, stride) for text, size, stride in zip(coordinates, *tensor.layout) if size != 1 and stride != 0)
        terms = (text if stride == 1 else f"{text} * {self.size(stride)}" for text, stride in pairs)
        return " + ".join((self.parameters[tensor], *terms))

    def _rows(self, tensor: Proxy, head: str, variable: Variable) -> tuple[str, list[str]]:
        """Return the addresses of a tile with a row of a tensor for each position of a variable, and its masks."""
        rows, masks = variable.name, self.valid(variable)
        if variable != self.owned:
            rows, masks = "swept[:, None]", [f"(swept[:, None] < {self.size(variable.size)})" for _ in masks]
        width: Any = tensor.shape[3]
        columns = f"tl.arange(0, {padded(width)})[None, :]"
        masks += [f"({columns} < {width})"] if padded(width) != width else []
        steps = (self.size(stride) for stride in tensor.strides[2:])
        offsets = (
            text if step == "1" else f"{text} * {step}"
            for text, step in zip((rows, columns + self.writer.widen), steps)
        )
        return f"{self.address(tensor, 'b', head)} + ({' + '.join(offsets)})", masks

    def load_rows(self, name: str, tensor: Proxy, head: str, variable: Variable) -> None:
        """Load a tile of queries, keys or the like. It has zeros where it reaches beyond the tensor."""
        address, masks = self._rows(tensor, head, variable)
        self.line(f"{name} = tl.load({address}{mask_argument(masks)}{', other=0.0' if masks else ''})")

    def store_rows(self, tensor: Proxy, head: str, text: str, shift: str = "") -> None:
        """Store a tile with a row for each owned position. `shift` is appended to the text of the addresses."""
        address, masks = self._rows(tensor, head, self.owned)
        self.line(f"tl.store({address}{shift}, ({text}).to({operations.TYPES[tensor.dtype]}){mask_argument(masks)})")

    def of_queries(self, tensor: Proxy) -> str:
        """Return the addresses in a tensor that has one element for each query."""
        step = tensor.strides[2]
        return f"{self.address(tensor, 'b', 'h')} + i" + ("" if step == 1 else f" * {self.size(step)}")

    def zeros(self, width: int) -> str:
        """Return the text of an accumulator with a row of this many elements for each owned position."""
        return f"tl.zeros([{self.blocks.x}, {padded(width)}], tl.float32)"

    def dot(self, left: str, right: str, *accumulator: str) -> str:
        """Return the text of a matrix product. Float32 follows torch's setting for matmul, and not Triton's default."""
        is_exact = self.kernel.inputs.query.dtype is torch.float32 and not self.kernel.allows_tf32
        options = ['input_precision="ieee"'] if is_exact else []
        return f"tl.dot({', '.join((left, right, *accumulator, *options))})"

    def rounded(self, name: str) -> str:
        """Return the text of a float32 tile as an operand of a product."""
        dtype = self.kernel.inputs.query.dtype
        return name if dtype is torch.float32 else f"{name}.to({operations.TYPES[dtype]})"

    @property
    def scale(self) -> str:
        scale = self.kernel.inputs.scale
        return operations.constant(
            float(scale) if isinstance(scale, int) else self._printer.value(scale), torch.float32
        )


def mask_argument(masks: Sequence[str]) -> str:
    return f", mask={' & '.join(masks)}" if masks else ""
