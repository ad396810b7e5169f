"""Compiles kernels, several at a time and each once. Triton keeps the results on disk, by source and version."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from jitcore._process import without_collecting
from jitcore._torch import cuda
from jitcore.executors.common import background, disk
from jitcore.logs import log

_ELSEWHERE = threading.Lock()


class Recipe(NamedTuple):
    function: Any
    signature: tuple[tuple[str, str], ...]
    multiples: tuple[int, ...]  # the positions of the pointers and integers that 16 divides
    options: tuple[tuple[str, Any], ...]


# In older Pythons, `ast.parse` fails if a finalizer lets another thread parse in the middle of it.
@without_collecting()
def _compile(recipe: Recipe, target: Any) -> Any:
    from triton.compiler import ASTSource, compile

    facts = {(position,): [["tt.divisibility", 16]] for position in recipe.multiples}
    return compile(ASTSource(recipe.function, dict(recipe.signature), {}, facts), target, dict(recipe.options))


def _is_intact(kernel: Any) -> bool:
    """Triton loads whatever its cache holds, so each binary's digest is noted when it is first seen."""
    key, found = f"{kernel.hash} {sorted(kernel.metadata_group.values())}", disk.digest(kernel.kernel)
    if (noted := disk.recall("binaries", key)) is None:
        disk.remember("binaries", key, found)
    return noted in (None, found) and kernel.kernel.startswith(b"\x7fELF")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jitcore-")


def _despite_the_cache(attempt: Callable[[], Any], usable: Callable[[Any], bool] = lambda result: True) -> Any:
    """A second attempt has an empty cache of this process's own. If the fault is the kernel's, that fails too."""
    import triton

    try:
        if usable(result := attempt()):
            return result
    except Exception:
        log.debug("Triton failed, and tries again without its cache", exc_info=True)
    with _ELSEWHERE, triton.knobs.cache.scope():
        triton.knobs.cache.dir = _scratch().name
        return attempt()


def build(recipe: Recipe, target: Any) -> Any:
    """Triton's CompiledKernel. It needs no GPU."""
    return _despite_the_cache(lambda: _compile(recipe, target), _is_intact)


@cache
def _target(device: torch.device) -> Any:
    import triton

    with cuda.on_device(device.index):
        return _despite_the_cache(lambda: triton.runtime.driver.active.get_current_target())


@lru_cache(maxsize=4096)
def start(recipe: Recipe, device: torch.device) -> Future[Any]:
    """Repeated layers have equal recipes, and so share a binary."""
    log.debug("building %s", recipe.function.__name__)
    return background.submit(build, recipe, _target(device))


def load(recipe: Recipe, device: torch.device) -> Any:
    """Onto the current device. That may compile Triton's launcher, which it keeps in the same cache."""
    kernel = start(recipe, device).result()
    _despite_the_cache(lambda: kernel[1, 1, 1])
    return kernel
