"""Writes the scalar expressions, loads and stores of one subkernel as lines of C++."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.common.source_writer import SourceWriter
from jitcore.executors.common.subkernels import boundaries
from jitcore.executors.cpp import operations
from jitcore.executors.cpp.operations import TYPES
from jitcore.ir.sizes import Size, divides, hint
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.description import Store, SubKernel
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.scalars import REDUCTIONS, Scalar

_MAX_PERIOD = 4


class Writer(SourceWriter):
    """Writes the statements of one subkernel in C++. The loops that enclose a statement set the attributes here."""

    def __init__(
        self, subkernel: SubKernel, parameters: Parameters, lines: list[str], fresh_outputs: Collection[Proxy]
    ) -> None:
        super().__init__(subkernel, parameters, lines)
        self.fresh_outputs = fresh_outputs  # the outputs whose memory is not an input's
        self.simplified: dict[ModularIndex, str] = {}  # the modular indices that are linear within the current strip
        self.blends: dict[Scalar, str] = {}  # the conditions that hold in all lanes or in none, as masks of bits
        self.prefetched: set[Scalar] = set()  # the loads that an earlier loop has brought into the cache
        self.cold: set[Proxy] = set()  # the tensors that are prefetched although they would fit in the cache
        self.staged: dict[Store, str] = {}  # the array element that each staged store writes in place of its tensor
        self._split: dict[Variable, Index] = {}

    def _boundaries(self, variable: Variable) -> list[Size]:
        """Return in ascending order the boundaries along a variable, in any index, that divide its size."""
        every = [scalar.index for scalar in self.subkernel.scalars] + [store.index for store in self.subkernel.stores]
        found = {size for index in every for size in boundaries(index, variable)}
        return sorted((size for size in found if size != 1 and divides(size, variable.size)), key=hint)

    def period(self, variable: Variable) -> int:
        """Return the few steps after which the indices repeat a pattern, as in interleaved pairs, or 1 if none."""
        first, *rest = self._boundaries(variable) or [1]
        if type(first) is not int or first > _MAX_PERIOD or first == variable.size:
            return 1
        return first if all(divides(first, size) for size in rest) else 1

    def split(self, variable: Variable, period: int = 1, phase: int = 0) -> Size:
        """Split a variable into runs along which all indices are linear, and return the length of a run.

        From then on, the variable `v` is written as `(v_run * length + v) * period + phase`.
        """
        length = next((n for n in self._boundaries(variable) if type(n) is not int or n > _MAX_PERIOD), variable.size)
        parts = Variable(f"{variable.name}_run", variable.size // length), Variable(variable.name, length // period)
        self._split[variable] = indices.combine([*map(indices.of, parts)], [length, period], phase)
        return length // period

    def unsplit(self, variable: Variable) -> None:
        """Undo `split`, so that the variable is written as itself again."""
        del self._split[variable]

    def position(self, variable: Variable) -> str:
        """Return the text of a variable's whole value, from the loop variables that it was split into."""
        return self.index(indices.of(variable))

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else self.indent + text)

    def assign(self, kind: str, text: str, stem: str = "v") -> str:
        """Declare a new variable of the type `kind` with the value `text`, and return its name."""
        self.line(f"{kind} {(name := self.fresh(stem))} = {text};")
        return name

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        """Open a block in braces. The values computed inside it are out of scope afterwards."""
        self.line(f"{header} {{".lstrip())
        with self.scope():
            yield
        self.line("}")

    def loop(
        self, name: str, start: object, end: object, step: int = 1, pragma: str = ""
    ) -> AbstractContextManager[None]:
        """Open a `for` loop, under an OpenMP pragma if one is given."""
        if pragma:
            self.line(f"#pragma omp {pragma}")
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        return self.block(f"for (i64 {name} = {start}; {name} < {end}; {advance})")

    def index(self, index: Index) -> str:
        return self.parameters.index(self.as_looped(index), self.variable, self.simplified)

    def base(self, modular: ModularIndex) -> str:
        """Return the text of the value that a modular index divides."""
        return self.parameters.base(modular, self.variable, self.simplified)

    def as_looped(self, index: Index) -> Index:
        """Return an index in terms of the loop variables that `split` has made."""
        return index.substitute(self._split)

    def element(self, tensor: Proxy, index: Index) -> str:
        return f"{self.parameters.tensors[tensor]}[{self.index(index)}]"

    def _load(self, scalar: Scalar) -> str:
        assert scalar.tensor
        return operations.widened(self.element(scalar.tensor, scalar.index), scalar.dtype)

    def _inside(self, scalar: Scalar) -> str:
        (low, high), text = map(self.size, scalar.value), self.index(scalar.index)
        return f"({text} >= {low}) & ({text} < {high})"

    def _in_range(self, scalar: Scalar) -> str:
        """Set `bad` if an indirect index is invalid, and return the text of that index with negative values wrapped."""
        (low, size), index = map(self.size, scalar.value), self.names[scalar.operands[0]]
        valid = self.assign("const bool", f"({index} >= {low}) & ({index} < {size})")
        self.line(f"bad |= !{valid};")
        # An invalid index must not read outside the tensor. `^ zero` hides where the index came from, because GCC 12
        # gathers at -1 for an index that it can trace back to a true condition.
        return f"({valid} ? {index} + ({index} < 0) * {size} : 0) ^ zero"

    def compute(self, scalars: Iterable[Scalar]) -> None:
        """Assign each expression that is not yet in scope to a variable. Its operands must come before it."""
        for scalar in (scalar for scalar in scalars if scalar not in self.names):
            if scalar.op in _SPECIAL:
                text = _SPECIAL[scalar.op](self, scalar)
            elif scalar.op == "where" and scalar.operands[0] in self.blends and scalar.dtype is not torch.bool:
                mask, choices = self.blends[scalar.operands[0]], (self.names[s] for s in scalar.operands[1:])
                text = operations.rounded(f"blend<{TYPES[scalar.dtype]}>({mask}, {', '.join(choices)})", scalar.dtype)
            else:
                text = operations.apply(scalar, [self.names[operand] for operand in scalar.operands])
            self.names[scalar] = self.assign(f"const {TYPES[scalar.dtype]}", text)

    def store(self, store: Store, value: str | None = None) -> None:
        """Write a store of its own value, or of `value` if that is given."""
        exact = store.value.op not in ("constant", *REDUCTIONS, "across") and store.value.dtype is store.tensor.dtype
        text = operations.narrowed(value or self.names[store.value], store.tensor.dtype, exact)
        self.line(f"{self.staged.get(store) or self.element(store.tensor, store.index)} = {text};")


# The expressions that are not a primitive applied to operands.
_SPECIAL: dict[str, Callable[[Writer, Scalar], str]] = {
    "load": Writer._load,
    "seed": Writer.seed,
    "constant": lambda writer, scalar: operations.constant(writer.parameters.value(scalar.value), scalar.dtype),
    "index": lambda writer, scalar: writer.index(scalar.index),
    "inside": Writer._inside,
    "in_range": Writer._in_range,
}
