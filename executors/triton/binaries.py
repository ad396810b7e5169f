"""Compiles Triton kernels, several at a time and each only once. Triton caches the results on disk."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from jitcore._process import collector_paused, new_lock
from jitcore._torch import cuda
from jitcore.executors.common import background, disk
from jitcore.logs import log

_CACHE_SWAP_LOCK = new_lock()


class Recipe(NamedTuple):
    """Everything that Triton's compiler needs to build one binary, apart from the target."""

    function: Any
    signature: tuple[tuple[str, str], ...]
    multiples: tuple[int, ...]  # the positions of the pointers and integers that 16 divides
    options: tuple[tuple[str, Any], ...]


# In older Pythons, `ast.parse` fails if a finalizer lets another thread parse in the middle of it.
@collector_paused()
def _compile(recipe: Recipe, target: Any) -> Any:
    from triton.compiler import ASTSource, compile

    attributes = {(position,): [["tt.divisibility", 16]] for position in recipe.multiples}
    return compile(ASTSource(recipe.function, dict(recipe.signature), {}, attributes), target, dict(recipe.options))


def _is_intact(kernel: Any) -> bool:
    """Return whether a compiled kernel is undamaged.

    Triton loads whatever its cache holds, so we note each binary's digest when we first see it, and compare it later.
    """
    key, found = f"{kernel.hash} {sorted(kernel.metadata_group.values())}", disk.digest(kernel.kernel)
    if (noted := disk.read_note("binaries", key)) is None:
        disk.write_note("binaries", key, found)
    return noted in (None, found) and kernel.kernel.startswith(b"\x7fELF")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary cache directory that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="jitcore-")


def _retry_without_cache(attempt: Callable[[], Any], usable: Callable[[Any], bool] = lambda result: True) -> Any:
    """Return `attempt()`. If that raises or is not `usable`, try again with a cache of this process's own.

    This recovers from a damaged or read-only cache. If the fault is in the kernel, the second attempt fails too.
    Triton's cache directory is a setting of the whole process, so it is changed under a lock and only for that attempt.
    """
    import triton

    try:
        if usable(result := attempt()):
            return result
    except Exception:
        log.debug("Triton failed, and tries again without its cache", exc_info=True)
    with _CACHE_SWAP_LOCK, triton.knobs.cache.scope():
        triton.knobs.cache.dir = _scratch().name
        return attempt()


def build(recipe: Recipe, target: Any) -> Any:
    """Compile a recipe and return Triton's CompiledKernel. This needs no GPU."""
    return _retry_without_cache(lambda: _compile(recipe, target), _is_intact)


@cache
def _target(device: torch.device) -> Any:
    """Return Triton's description of a device's architecture."""
    import triton

    with cuda.on_device(device.index):
        return _retry_without_cache(lambda: triton.runtime.driver.active.get_current_target())


@lru_cache(maxsize=4096)
def start(recipe: Recipe, device: torch.device) -> background.Build[Any]:
    """Start compiling a recipe in the background. Repeated layers have equal recipes, and so share a binary."""
    log.debug("building %s", recipe.function.__name__)
    return background.Build(build, recipe, _target(device))


def load(recipe: Recipe, device: torch.device) -> Any:
    """Wait for a recipe's binary, load it onto the current device and return it.

    Loading may compile Triton's launcher, which Triton keeps in the same cache as its kernels.
    """
    kernel = start(recipe, device).result()
    _retry_without_cache(lambda: kernel[1, 1, 1])
    return kernel
