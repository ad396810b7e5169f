"""Writes the innermost loop, and cuts it into strips where an index wraps around or a tensor outgrows the cache.

Within a strip, indices are linear. A large tensor is prefetched ahead of its loads. It is stored with streaming
(non-temporal) stores, so that a cache line is not read only to be overwritten.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitcore.executors.cpp import simd
from jitcore.executors.cpp.operations import STORED
from jitcore.executors.cpp.writer import Writer
from jitcore.ir import layout, philox
from jitcore.ir.sizes import Size, hint
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Store
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.scalars import Scalar

_PAST_CACHE = 32 << 20  # bytes; a tensor of this size is prefetched and streamed
_STRIP = 256  # the elements in a strip that prefetches or streams
_AHEAD = 4096  # how many bytes ahead to prefetch
_SHORTEST_STRIP = 8  # an index that wraps more often than this is not worth strips
_FEWEST_STAGED = 64  # elements; a shorter loop fills too few whole cache lines to stream them
# The C++ helpers that strips may call, by name.
HELPERS = {
    "least": "static inline i64 least(i64 a, i64 b) { return b < a ? b : a; }",
    "prefetch": """\
static inline void prefetch(const void* start, i64 ahead, i64 bytes) {
    for (i64 n = 0; n < bytes; n += 64) __builtin_prefetch(reinterpret_cast<const void*>(u64(start) + ahead + n));
}""",
    "stream": """\
#ifdef __AVX512F__
#define VECTOR 64
#else
#define VECTOR 32
#endif
static inline void stream(void* target, const void* source, i64 bytes) {
    char* to = static_cast<char*>(target);
    const char* from = static_cast<const char*>(source);
    i64 done = 0;
#ifdef __AVX__
    typedef float Vector __attribute__((vector_size(VECTOR), aligned(1)));
    // Whole lines only: part of one would be written to memory twice.
    const i64 head = -u64(to) & 63, end = head + ((bytes - head) & -64);
    if (head < end) {
        if (head) __builtin_memcpy(to, from, head);
        for (done = head; done < end; done += VECTOR) {
            asm volatile("vmovntps %1, %0" : "=m"(*(Vector*)(to + done)) : "v"(*(const Vector*)(from + done)));
        }
    }
#endif
    if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);
}
static inline void fence() {
#ifdef __AVX__
    asm volatile("sfence" ::: "memory");
#endif
}""",
}


class PrefetchTarget(NamedTuple):
    """Where to prefetch when it is not further along the same stretch of memory: `steps` on in the loop `name`."""

    name: str
    steps: int


def ahead_in(name: str, length: Size) -> PrefetchTarget:
    """Return where to prefetch in the outer loop `name`, each step of which covers `length` elements."""
    return PrefetchTarget(name, max(1, _AHEAD // 4 // max(1, hint(length))))


def _is_past_cache(tensor: Proxy | None) -> bool:
    return tensor is not None and hint(layout.span(*tensor.layout)) * tensor.dtype.itemsize >= _PAST_CACHE


def _prefetch(writer: Writer, load: Scalar, target: PrefetchTarget | None) -> None:
    """Prefetch one strip's worth of a load: at `target`, or by default `_AHEAD` bytes further along."""
    assert load.tensor
    address, size = f"&{writer.element(load.tensor, load.index)}", f"(end - strip) * {load.dtype.itemsize}"
    if target is None:
        writer.line(f"prefetch({address}, {_AHEAD}, {size});")
    else:
        soon = writer.assign("const i64", f"{target.name} + {target.steps}", "soon")
        writer.line(f"{{ const i64 {target.name} = {soon}; prefetch({address}, 0, {size}); }}")


def _is_dense(index: Index, name: str, wrapping: Collection[ModularIndex] = ()) -> bool:
    """Return whether each step of the loop `name` moves the index by one, as long as nothing in `wrapping` wraps."""
    moving = [(modular, scale) for modular, scale in index.terms if simd.moves(modular, name)]
    if index.sources() or len(moving) != 1:
        return False
    ((modular, scale),) = moving
    return scale == 1 and (
        modular in wrapping or (type(modular.base) is Variable and modular.size == modular.base.size)
    )


def _find_wrapping(index: Index, name: str, found: dict[ModularIndex, None]) -> None:
    """Add to `found` the modular indices that count up and wrap around in the loop `name`, inner ones first.

    An example is `(x + 1) % 8`, which a padded or shifted operand has.
    """
    for modular, _ in index.terms:
        if type(modular.base) is Index:
            _find_wrapping(modular.base, name, found)
            follows = _is_dense(modular.base, name, found)
        else:
            follows = modular.base.name == name and modular.size != modular.base.size
        if follows and modular.divisor == 1 and hint(modular.size) >= _SHORTEST_STRIP:
            found[modular] = None


@contextmanager
def _strips(
    writer: Writer, name: str, limit: int | None, wrapping: Collection[ModularIndex], masks: Sequence[Scalar]
) -> Iterator[None]:
    """Open a loop over strips, each from `strip` to `end` and at most `limit` long.

    Within a strip no modular index in `wrapping` wraps, and none of `masks` changes.
    """
    # GCC may not vectorise inside a loop that it knows to run once.
    once = not (limit or wrapping or masks)
    with writer.block("" if once else f"for (i64 strip = {name}0, end; strip < {name}1; strip = end)"):
        writer.line(f"const i64 strip = {name}0, end = {name}1;" if once else f"end = {name}1;")
        writer.line(f"const i64 {name} = strip;")  # for the addresses outside the SIMD loop
        stops = [f"strip + {limit}"] if limit else []
        for modular in wrapping:
            size = writer.size(modular.size)
            shift = writer.assign("const i64", f"{writer.base(modular)} % {size} - strip", "shift")
            writer.simplified[modular] = f"({name} + {shift})"
            stops.append(f"{size} - {shift}")
        writer.compute(masks)
        for mask in masks:
            (low, high), now = map(writer.size, mask.value), writer.assign("const i64", writer.index(mask.index), "at")
            stops.append(f"({now} < {high} ? strip + ({now} < {low} ? {low} : {high}) - {now} : end)")
        for stop in stops:
            writer.line(f"end = least(end, {stop});")
        yield
        writer.simplified = {}


class _StripPlan(NamedTuple):
    """The reasons to cut one SIMD loop into strips. If all are empty, the loop stays whole."""

    wrapping: Collection[ModularIndex]  # the modular indices that wrap around in the loop
    masks: list[Scalar]  # the tests of position that change only at the ends of a range
    loads: list[Scalar]  # to prefetch
    stores: list[Store]  # to stage in an array and then stream to memory
    draws: list[Scalar]  # the random numbers to draw for a whole strip at once


def _plan_strips(
    writer: Writer, name: str, max_steps: Size, scalars: Sequence[Scalar], stores: Sequence[Store]
) -> _StripPlan:
    """Return the reasons to cut into strips the loop `name`, which computes `scalars` and makes `stores`."""
    wrapping: dict[ModularIndex, None] = {}
    for index in (*(scalar.index for scalar in scalars), *(store.index for store in stores)):
        _find_wrapping(writer.as_looped(index), name, wrapping)

    def is_dense(index: Index) -> bool:
        return _is_dense(writer.as_looped(index), name, wrapping)

    def is_streamed(access: Scalar | Store) -> bool:
        return (_is_past_cache(access.tensor) or access.tensor in writer.cold) and is_dense(access.index)

    masks = [scalar for scalar in scalars if scalar.op == "inside" and is_dense(scalar.index)]
    loads = [s for s in scalars if s.op == "load" and s not in writer.prefetched and is_streamed(s)]
    staged = [store for store in stores if store.tensor in writer.fresh_outputs and is_streamed(store)]
    draws = [
        s for s in scalars if s.op == "uniform" and s.value == philox.CONSECUTIVE and is_dense(s.operands[2].index)
    ]
    steps = hint(max_steps)
    if steps < 2 * _SHORTEST_STRIP:
        masks, draws = [], []
    return _StripPlan(wrapping, masks, loads, staged if steps >= _FEWEST_STAGED else [], draws)


def _draw(writer: Writer, name: str, scalar: Scalar, length: Size) -> None:
    """Draw the random numbers of one strip into an array, so that four neighbours share a call of Philox."""
    *state, position = scalar.operands
    writer.compute(writer.missing(state))
    array = writer.fresh("drawn")
    writer.line(f"alignas(64) float {array}[{length} + 8];")
    arguments = array, *(writer.names[part] for part in state), writer.index(position.index), "end - strip"
    numbers = writer.assign("const float*", f"uniform_run({', '.join(arguments)})", "numbers")
    writer.names[scalar] = f"{numbers}[{name} - strip]"


@contextmanager
def _staging(writer: Writer, name: str, arrays: dict[Store, str], length: Size) -> Iterator[None]:
    """Redirect some stores of one strip to arrays of `length` elements, and afterwards stream those to memory."""
    for store, array in arrays.items():
        writer.line(f"alignas(64) {STORED[store.tensor.dtype]} {array}[{length}];")
    writer.staged = {store: f"{array}[{name} - strip]" for store, array in arrays.items()}
    yield
    writer.staged = {}
    for store, array in arrays.items():
        destination = writer.element(store.tensor, store.index)
        writer.line(f"stream(&{destination}, {array}, (end - strip) * {store.tensor.dtype.itemsize});")


@contextmanager
def lanes(
    writer: Writer,
    name: str,
    max_steps: Size,
    scalars: Sequence[Scalar],
    stores: Sequence[Store],
    clauses: str = "",
    target: PrefetchTarget | None = None,
) -> Iterator[None]:
    """Open a SIMD loop from `<name>0` to `<name>1`, in which the caller will compute `scalars` and make `stores`.

    The bounds are at most `max_steps` apart. `clauses` are added to the loop's OpenMP pragma.
    """
    plan = _plan_strips(writer, name, max_steps, scalars, stores)
    if not any(plan):
        with simd.loop(writer, name, (f"{name}0", f"{name}1"), scalars, clauses):
            yield
        return
    writer.prefetched.update(plan.loads)
    arrays = {store: writer.fresh("staged") for store in plan.stores}
    short = type(max_steps) is int and max_steps <= 2 * _STRIP
    limit = _STRIP if (plan.loads or plan.stores or plan.draws) and not short else None
    length = max_steps if short else _STRIP
    with _strips(writer, name, limit, plan.wrapping, plan.masks):
        for load in plan.loads:
            _prefetch(writer, load, target)
        for scalar in plan.draws:
            _draw(writer, name, scalar, length)
        with (
            _staging(writer, name, arrays, length),
            simd.loop(writer, name, ("strip", "end"), scalars, clauses, plan.masks),
        ):
            yield
