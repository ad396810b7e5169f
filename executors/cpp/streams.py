"""The innermost loop, cut into strips where an index wraps around or a tensor outgrows the cache.

Within a strip, indices are linear. A large tensor is fetched ahead of its loads, and stored around the cache, so that
a line is not read only to be overwritten.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitcore.executors.cpp import simd
from jitcore.executors.cpp.operations import STORED
from jitcore.executors.cpp.writer import Writer
from jitcore.ir import layout
from jitcore.ir.sizes import Size, hint
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Store
from jitcore.kernel.index import Index, ModularIndex, Variable
from jitcore.kernel.scalars import Scalar

_PAST_CACHE = 32 << 20  # bytes
_STRIP, _AHEAD = 256, 4096  # elements, and bytes
_SHORTEST_STRIP = 8
_FEWEST_STAGED = 64  # elements; shorter runs fill too few whole lines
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


class Later(NamedTuple):
    """Where loads will be soon, if not further along the same stretch of memory: some steps on in an outer loop."""

    name: str
    steps: int


def later(name: str, length: Size) -> Later:
    """For an outer loop whose every step covers `length` elements."""
    return Later(name, max(1, _AHEAD // 4 // max(1, hint(length))))


def _is_past_cache(tensor: Proxy | None) -> bool:
    return tensor is not None and hint(layout.span(*tensor.layout)) * tensor.dtype.itemsize >= _PAST_CACHE


def _prefetch(writer: Writer, load: Scalar, later: Later | None) -> None:
    assert load.tensor
    address, size = f"&{writer.element(load.tensor, load.index)}", f"(end - strip) * {load.dtype.itemsize}"
    if later is None:
        writer.line(f"prefetch({address}, {_AHEAD}, {size});")
    else:
        soon = writer.assign("const i64", f"{later.name} + {later.steps}", "soon")
        writer.line(f"{{ const i64 {later.name} = {soon}; prefetch({address}, 0, {size}); }}")


def _is_dense(index: Index, name: str, wrapping: Collection[ModularIndex] = ()) -> bool:
    """Whether each step of the loop with this name moves the index by one, as long as no `wrapping` digit wraps."""
    moving = [(digit, scale) for digit, scale in index.terms if simd.moves(digit, name)]
    if index.sources() or len(moving) != 1:
        return False
    ((digit, scale),) = moving
    return scale == 1 and (digit in wrapping or (type(digit.base) is Variable and digit.size == digit.base.size))


def _find_wrapping(index: Index, name: str, found: dict[ModularIndex, None]) -> None:
    """The digits like `(x + 1) % 8`, as a padded or shifted operand has, with inner ones first."""
    for digit, _ in index.terms:
        if type(digit.base) is Index:
            _find_wrapping(digit.base, name, found)
            follows = _is_dense(digit.base, name, found)
        else:
            follows = digit.base.name == name and digit.size != digit.base.size
        if follows and digit.divisor == 1 and hint(digit.size) >= _SHORTEST_STRIP:
            found[digit] = None


@contextmanager
def _strips(
    writer: Writer, name: str, limit: int | None, wrapping: Collection[ModularIndex], masks: Sequence[Scalar]
) -> Iterator[None]:
    """Defines `strip` and `end`, at most `limit` apart, between which no digit wraps and no mask changes."""
    # GCC may not vectorise inside a loop that it knows to run once.
    once = not (limit or wrapping or masks)
    with writer.block("" if once else f"for (i64 strip = {name}0, end; strip < {name}1; strip = end)"):
        writer.line(f"const i64 strip = {name}0, end = {name}1;" if once else f"end = {name}1;")
        writer.line(f"const i64 {name} = strip;")  # for the addresses outside the SIMD loop
        stops = [f"strip + {limit}"] * bool(limit)
        for digit in wrapping:
            size = writer.size(digit.size)
            shift = writer.assign("const i64", f"{writer.base(digit)} % {size} - strip", "shift")
            writer.known[digit] = f"({name} + {shift})"
            stops.append(f"{size} - {shift}")
        writer.compute(masks)
        for mask in masks:
            (low, high), now = map(writer.size, mask.value), writer.assign("const i64", writer.index(mask.index), "at")
            stops.append(f"({now} < {high} ? strip + ({now} < {low} ? {low} : {high}) - {now} : end)")
        for stop in stops:
            writer.line(f"end = least(end, {stop});")
        yield
        writer.known = {}


@contextmanager
def lanes(
    writer: Writer,
    name: str,
    most: Size,
    scalars: Sequence[Scalar],
    stores: Sequence[Store],
    clauses: str = "",
    later: Later | None = None,
) -> Iterator[None]:
    """A SIMD loop over `name`, within bounds at `most` apart, that computes `scalars` and makes `stores`."""
    wrapping: dict[ModularIndex, None] = {}
    for index in (*(scalar.index for scalar in scalars), *(store.index for store in stores)):
        _find_wrapping(writer.as_looped(index), name, wrapping)
    masks = [s for s in scalars if s.op == "inside" and _is_dense(writer.as_looped(s.index), name, wrapping)]
    masks = masks if hint(most) >= 2 * _SHORTEST_STRIP else []

    def streams(access: Scalar | Store) -> bool:
        return _is_past_cache(access.tensor) and _is_dense(writer.as_looped(access.index), name, wrapping)

    loads = [s for s in scalars if s.op == "load" and s not in writer.fetched and streams(s)]
    stores = stores if hint(most) >= _FEWEST_STAGED else ()
    arrays = {s: writer.fresh("staged") for s in stores if s.tensor in writer.unread and streams(s)}
    if not (loads or arrays or wrapping or masks):
        with simd.loop(writer, name, (f"{name}0", f"{name}1"), scalars, clauses):
            yield
        return
    writer.fetched.update(loads)
    short = type(most) is int and most <= 2 * _STRIP
    with _strips(writer, name, _STRIP if (loads or arrays) and not short else None, wrapping, masks):
        for load in loads:
            _prefetch(writer, load, later)
        for store, array in arrays.items():
            writer.line(f"alignas(64) {STORED[store.tensor.dtype]} {array}[{most if short else _STRIP}];")
        writer.staged = {store: f"{array}[{name} - strip]" for store, array in arrays.items()}
        with simd.loop(writer, name, ("strip", "end"), scalars, clauses, masks):
            yield
        writer.staged = {}
        for store, array in arrays.items():
            target = writer.element(store.tensor, store.index)
            writer.line(f"stream(&{target}, {array}, (end - strip) * {store.tensor.dtype.itemsize});")
