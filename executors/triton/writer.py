"""Writes the scalar expressions, loads and stores of one subkernel as lines of Triton."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.common.source_writer import SourceWriter
from jitcore.executors.triton import operations, unpacking
from jitcore.executors.triton.blocks import Blocks
from jitcore.ir import prims
from jitcore.ir.sizes import below, divides
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.description import Store, SubKernel
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import REDUCTIONS, Scalar

INDEX_LIMIT = 2**31 - 1  # a kernel whose indices all stay below this computes them in 32 bits
VECTOR = 8  # the elements of a half type in one 128-bit access

Condition = tuple[Scalar, bool]  # a test of position, and the outcome that it must have


def _guarding_conditions(subkernel: SubKernel) -> dict[Scalar, frozenset[Condition]]:
    """Return for each expression the tests of position that hold wherever its value is used.

    A piece of a `cat`, for example, is used only within its own range, so its loads can be masked elsewhere.
    """
    found: dict[Scalar, frozenset[Condition]] = {store.value: frozenset() for store in subkernel.stores}
    for scalar in reversed(subkernel.scalars):
        inherited = frozenset() if scalar.op in (*REDUCTIONS, "dot", "across", "cumsum", "in_range") else found[scalar]
        selects = scalar.op == "where" and scalar.operands[0].op == "inside" and not scalar.operands[0].operands
        for position, operand in enumerate(scalar.operands):
            own = inherited | {(scalar.operands[0], position == 1)} if selects and position else inherited
            found[operand] = found.get(operand, own) & own
    return found


class Writer(SourceWriter):
    """Writes the statements of one subkernel in Triton. With `wide`, indices have 64 bits."""

    def __init__(
        self, subkernel: SubKernel, blocks: Blocks, parameters: Parameters, lines: list[str], suffix: str, wide: bool
    ) -> None:
        super().__init__(subkernel, parameters, lines, suffix)
        self.blocks, self.widen = blocks, ".to(tl.int64)" if wide else ""
        self.carried: dict[Scalar, str] = {}  # for each `cumsum` in a loop, the total of the blocks before this one
        self.ragged: set[Variable] = set()  # the variables whose blocks can run past the end, and so have a mask
        self._starts_at_vector = False
        self._conditions = _guarding_conditions(subkernel)
        self._bit_fields = unpacking.bit_fields(subkernel)
        self._operands = {operand for scalar in subkernel.scalars for operand in scalar.operands}

    def assign(self, text: str, stem: str = "v") -> str:
        """Assign `text` to a new variable, and return its name."""
        name = self.fresh(stem)
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Open an indented block. The values computed inside it are out of scope afterwards."""
        self.line(header)
        with self.scope():
            yield

    @contextmanager
    def in_whole_vectors(self) -> Iterator[None]:
        """Promise, for the accesses inside, that a block of a contiguous row starts at a multiple of `VECTOR`."""
        self._starts_at_vector = True
        yield
        self._starts_at_vector = False

    def is_row(self, index: Index) -> bool:
        """Return whether an index counts through contiguous rows, from a multiple of `VECTOR`."""
        x, r = self.subkernel.x, self.subkernel.r
        rows = indices.combine([indices.of(x), indices.of(r)], [r.size, 1])
        return index.terms == rows.terms and divides(VECTOR, index.constant)

    def define(self, variable: Variable, text: str, valid: str | None) -> None:
        """Define a loop variable. If its block can run past the end, `valid` is the text of the mask of real lanes."""
        self.line(f"{self.variable(variable)} = {text}")
        if valid:
            self.ragged.add(variable)
            self.line(f"{self.variable(variable)}_mask = {valid}")

    def mask(self, variables: Iterable[Variable]) -> list[str]:
        """Return the names of the masks of those of these variables that have one."""
        return sorted(f"{self.variable(variable)}_mask" for variable in self.ragged.intersection(variables))

    def masked(self, variable: Variable, value: str, outside: str) -> str:
        """Return the text of `value` with `outside` in the lanes that lie past the end of a variable's range."""
        masks = self.mask([variable])
        return f"tl.where({masks[0]}, {value}, {outside})" if masks else value

    def index(self, index: Index) -> str:
        return self.parameters.index(index, self.variable)

    def _address(self, tensor: Proxy, index: Index) -> str:
        if self._starts_at_vector and self.is_row(index):
            return f"{self.parameters.tensors[tensor]} + tl.multiple_of({self.index(index)}, [1, {VECTOR}])"
        return self.parameters.tensors[tensor] + (f" + ({self.index(index)})" if index != Index() else "")

    def _load(self, scalar: Scalar) -> str:
        """Return the text of a load, which skips the lanes that are out of range or whose value is not used."""
        assert scalar.tensor
        varies = self.subkernel.depends[scalar]
        masks = self.mask(varies)
        tests = [
            (self._inside(test), holds)
            for test, holds in self._conditions[scalar]
            if frozenset() < self.subkernel.depends[test] <= varies
        ]
        masks += sorted(f"({text})" if holds else f"~({text})" for text, holds in tests)
        text = f"tl.load({self._address(scalar.tensor, scalar.index)}{_mask_argument(masks)})"
        if scalar.dtype in prims.FLOAT8:
            return f"{text}.to(tl.uint8, bitcast=True)"
        return f"{text}.to(tl.float32)" if scalar.dtype in prims.HALVES else text

    def _index_value(self, scalar: Scalar) -> str:
        """Return the text of a scalar's index as a Triton value, even if the index is constant."""
        index = scalar.index
        if index.terms:
            return f"({self.index(index)})"
        return operations.constant(self.value(index.constant), prims.INTEGERS[-1])

    def _inside(self, scalar: Scalar) -> str:
        """Return the text of a test that an index lies in a range, without a bound that always holds."""
        (low, high), text = scalar.value, self._index_value(scalar)
        if low != 0 and not below(scalar.index.largest, high):
            return f"({text} >= {self.size(low)}) & ({text} < {self.size(high)})"
        return f"{text} >= {self.size(low)}" if low != 0 else f"{text} < {self.size(high)}"

    def _in_range(self, scalar: Scalar) -> str:
        """Assert that an indirect index is valid, and return the text of that index with negative values wrapped."""
        (low, size), index = map(self.size, scalar.value), self.names[scalar.operands[0]]
        valid = self.assign(f"({index} >= {low}) & ({index} < {size})")
        masks = _mask_argument(self.mask(self.subkernel.depends[scalar]))
        self.line(f'tl.device_assert({valid}, "an index is out of range for a dimension of size {size}"{masks})')
        wrapped = f"tl.where({index} < 0, {index} + {size}, {index})" if low != "0" else index
        return f"tl.where({valid}, {wrapped}, 0)"  # an invalid index must not read outside the tensor

    def _uniform(self, scalar: Scalar) -> str:
        *state, position = scalar.operands
        unsigned = "tl.uint64" if self.widen else "tl.uint32"
        operands = [*(self.names[part] for part in state), f"{self._index_value(position)}.to({unsigned})"]
        return f"uniform({', '.join((*operands, *map(str, scalar.value)))})"

    def _compares_positions(self, scalar: Scalar) -> bool:
        """Return whether a scalar compares a position with another, or with a value that varies less, like a label."""
        if scalar.op not in prims.PREDICATES or not any(map(_is_position, scalar.operands)):
            return False
        depends = self.subkernel.depends
        return all(_is_position(operand) or depends[operand] < depends[scalar] for operand in scalar.operands)

    def _in_32_bits(self, scalar: Scalar) -> str:
        """Return the text of an int32 that compares with every position as the int64 `scalar` does."""
        if _is_position(scalar):
            return self._index_value(scalar)
        return f"tl.minimum(tl.maximum({self.names[scalar]}, {-INDEX_LIMIT}), {INDEX_LIMIT}).to(tl.int32)"

    def _primitive(self, scalar: Scalar) -> str:
        """Write a primitive, and return the name of its result."""
        if unpacked := unpacking.text(scalar, self.names, self._bit_fields):
            return self.assign(unpacked)
        narrows = not self.widen and self._compares_positions(scalar)
        operands = [self._in_32_bits(operand) if narrows else self.names[operand] for operand in scalar.operands]
        name = text if (text := operations.unrounded(scalar, operands)).isidentifier() else self.assign(text)
        # A value that is only stored is rounded by its store.
        if operations.needs_rounding(scalar) and scalar in self._operands:
            return self.assign(operations.rounded(name, scalar.dtype))
        return name

    def _cumsum(self, scalar: Scalar) -> str:
        """Return the text of the running totals of a block, and add the block to the total that is carried along."""
        block = self.assign(f"tl.broadcast_to({self.names[scalar.operands[0]]}, {list(self.blocks)})")
        if (carried := self.carried.get(scalar)) is None:
            return f"tl.cumsum({block}, 1) + {operations.constant(0, scalar.dtype)}"  # a sum is never -0
        totals = self.assign(f"tl.cumsum({block}, 1) + {carried}")
        self.line(f"{carried} = {carried} + tl.sum({block}, 1)[:, None]")
        return totals

    def compute(self, scalars: Iterable[Scalar]) -> None:
        """Assign each expression to a variable. Its operands must be in scope, or come before it."""
        for scalar in scalars:
            special = _SPECIAL.get(scalar.op)
            self.names[scalar] = self.assign(special(self, scalar)) if special else self._primitive(scalar)

    def store(self, store: Store, value: str) -> None:
        subkernel, variables = self.subkernel, self.subkernel.store_variables(store)
        address = self._address(store.tensor, store.index)
        if subkernel.x.size == 1:  # `x` is always 0, but it gives the address the shape of the value
            address, variables = f"{address} + {self.variable(subkernel.x)}", variables | {subkernel.x}
        if store.tensor.dtype in prims.HALVES:
            value = f"{value}.to({operations.TYPES[store.tensor.dtype]})"
        elif store.tensor.dtype in prims.FLOAT8:  # the pointer is to bytes when compiled, and to float8 if interpreted
            value = f"{value}.to({self.parameters.tensors[store.tensor]}.dtype.element_ty, bitcast=True)"
        if store.index.is_indirect:  # the index may be the same for several values
            address = f"tl.broadcast({address}, {value})[0]"
        self.line(f"tl.store({address}, {value}{_mask_argument(self.mask(variables))})")

    def store_all(self, stores: list[Store], reuse: dict[Proxy, Proxy]) -> None:
        """Make some stores whose values are in scope. `reuse` gives the inputs whose memory outputs take."""
        # Several threads may hold one element, and all must have loaded it before one stores it.
        if overwrites(stores, reuse, self.subkernel.loads):
            self.line("tl.debug_barrier()")
        for store in stores:
            self.store(store, self.names[store.value])


def overwrites(stores: list[Store], reuse: dict[Proxy, Proxy], scalars: Iterable[Scalar]) -> bool:
    """Return whether one of `stores` writes to memory that one of `scalars` loads."""
    overwritten = {reuse.get(store.tensor, store.tensor) for store in stores}
    return any(scalar.tensor in overwritten for scalar in scalars)


def _is_position(scalar: Scalar) -> bool:
    """Return whether a scalar is the value of an index that is not constant."""
    return scalar.op == "index" and bool(scalar.index.terms)


def _mask_argument(masks: list[str]) -> str:
    return f", mask={' & '.join(masks)}" if masks else ""


# The expressions that are not a primitive applied to operands.
_SPECIAL: dict[str, Callable[[Writer, Scalar], str]] = {
    "load": Writer._load,
    "seed": lambda writer, scalar: operations.constant(writer.seed(scalar), scalar.dtype),
    "uniform": Writer._uniform,
    "constant": lambda writer, scalar: operations.constant(writer.value(scalar.value), scalar.dtype),
    "index": lambda writer, scalar: f"{writer._index_value(scalar)}.to(tl.int64)",
    "put": lambda writer, scalar: writer.names[scalar.operands[0]],
    "inside": Writer._inside,
    "in_range": Writer._in_range,
    "cumsum": Writer._cumsum,
}
