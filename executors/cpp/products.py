"""Runs small matrix products with `products.cpp`, and decides which ones are faster there than in torch's library."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

from jitcore.executors.common import background
from jitcore.executors.cpp import calling, toolchain
from jitcore.kernel.product import Product
from jitcore.logs import log

# These two limits count vector instructions. Beyond the first, the library's blocking and threads are worth its call.
_MAX_WORK = 1 << 14
_CALL = 1 << 11  # about what a call of the library costs more than a launch
_RAGGED = 8  # the instructions that copy a row of the last panel, if that is not full
_MAX_RIGHT = 1 << 15  # elements; a larger right matrix leaves the cache, where reading it by columns is slow


@cache
def _build(tools: toolchain.Toolchain) -> background.Build[ctypes.CDLL]:
    calling.prepare(tools)
    return background.Build(tools.library, Path(__file__).with_suffix(".cpp").read_text(), ("-ffp-contract=fast",))


@cache
def _library(tools: toolchain.Toolchain) -> ctypes.CDLL | None:
    """Return the library, or None if it cannot be built or called."""
    try:
        library = _build(tools).result()
        calling.prepare(tools).result()
    except (toolchain.CompileError, OSError) as error:
        log.debug("small matrix products are left to torch: %s", error)
        return None
    return library


def _instructions(product: Product, lanes: int) -> int:
    """Estimate the vector instructions for one matrix of a batch, with those for padding, packing and storing."""
    panels, ragged = -(-product.columns // (2 * lanes)), _RAGGED if product.columns % (2 * lanes) else 0
    packing = product.depth * ragged
    if product.right.column != 1:
        # A square of a transposed matrix takes about five instructions a vector, and any other element takes two.
        vectors = product.depth // lanes * (product.columns // lanes * lanes) if product.right.row == 1 else 0
        packing += 5 * vectors + 2 * (product.depth * product.columns - lanes * vectors)
    return product.rows * (2 * panels * (product.depth + 4) + ragged) + packing


def _terms(product: Product) -> int:
    return product.batches * product.rows * product.columns * product.depth


def prepare(product: Product, tools: toolchain.Toolchain) -> bool:
    """Start building the library if a product is small enough for the widest vectors, of 16 lanes. Return if it is."""
    if is_small := _terms(product) <= 16 * _MAX_WORK and product.depth * product.columns <= _MAX_RIGHT:
        _build(tools)
    return is_small


def is_faster(product: Product, tools: toolchain.Toolchain) -> bool:
    """Return whether a launch is expected to take less time than a call of torch's library."""
    if not prepare(product, tools) or not (library := _library(tools)):
        return False
    work, spent = _terms(product) // library.lanes(), product.batches * _instructions(product, library.lanes())
    # The library too pads and packs, for which it is allowed half as much again as the work.
    return product.depth <= library.max_depth() and work <= _MAX_WORK and spent <= _CALL + work * 3 // 2


def function(product: Product, tools: toolchain.Toolchain) -> Callable[..., int]:
    """Return the function of `left, right, result` and any `bias`, for a product for which `is_faster` is true."""
    library, has_bias = _library(tools), product.bias_row is not None
    assert library is not None
    sizes = product.batches, product.rows, product.columns, product.depth
    constants = (*sizes, *product.left, *product.right, has_bias, product.bias_row or 0)
    return calling.function(tools, library.multiply, calling.TENSOR * (3 + has_bias), 1, constants)
