"""The innermost loop, cut into strips where tensors outgrow the cache.

Each strip asks for its loads ahead of time. Its stores go around the cache, so that a line is not read only to be
overwritten.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitcore.executors.cpp.operations import STORED
from jitcore.executors.cpp.writer import Writer
from jitcore.executors.kernel import Store
from jitcore.executors.scalars import Scalar
from jitcore.ir import layout
from jitcore.ir.sizes import Size, hint
from jitcore.ir.values import Proxy

PAST_CACHE = 32 << 20  # bytes
_STRIP, _AHEAD = 256, 4096  # elements, and bytes
_FEWEST_STAGED = 64  # elements; shorter runs fill too few whole lines
HELPERS = {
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
    return tensor is not None and hint(layout.span(*tensor.layout)) * tensor.dtype.itemsize >= PAST_CACHE


def _prefetch(writer: Writer, load: Scalar, later: Later | None) -> None:
    assert load.tensor
    address, size = f"&{writer.element(load.tensor, load.index)}", f"count * {load.dtype.itemsize}"
    if later is None:
        writer.line(f"prefetch({address}, {_AHEAD}, {size});")
    else:
        soon = writer.assign("const i64", f"{later.name} + {later.steps}", "soon")
        writer.line(f"{{ const i64 {later.name} = {soon}; prefetch({address}, 0, {size}); }}")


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

    def streams(access: Scalar | Store) -> bool:
        return _is_past_cache(access.tensor) and writer.is_dense(access.index, name)

    pragma = f"simd{clauses}" + " reduction(|:bad)" * writer.section.validates
    loads = [s for s in scalars if s.op == "load" and s not in writer.fetched and streams(s)]
    stores = stores if hint(most) >= _FEWEST_STAGED else ()
    arrays = {s: writer.fresh("staged") for s in stores if s.tensor in writer.unread and streams(s)}
    if not loads and not arrays:
        with writer.loop(name, f"{name}0", f"{name}1", pragma=pragma):
            yield
        return
    writer.fetched.update(loads)
    # GCC may not vectorise inside a loop that it knows to run once.
    whole = type(most) is int and most <= 2 * _STRIP
    with writer.block() if whole else writer.loop("strip", f"{name}0", f"{name}1", _STRIP):
        end = f"end = strip + {_STRIP} < {name}1 ? strip + {_STRIP} : {name}1"
        writer.line(f"const i64 strip = {name}0, end = {name}1;" if whole else f"const i64 {end};")
        writer.line(f"const i64 {name} = strip, count = end - strip;")  # for the addresses outside the SIMD loop
        for load in loads:
            _prefetch(writer, load, later)
        for store, array in arrays.items():
            writer.line(f"alignas(64) {STORED[store.tensor.dtype]} {array}[{most if whole else _STRIP}];")
        writer.staged = {store: f"{array}[{name} - strip]" for store, array in arrays.items()}
        with writer.loop(name, "strip", "end", pragma=pragma):
            yield
        writer.staged = {}
        for store, array in arrays.items():
            target = writer.element(store.tensor, store.index)
            writer.line(f"stream(&{target}, {array}, count * {store.tensor.dtype.itemsize});")
