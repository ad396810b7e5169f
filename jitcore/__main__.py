"""`python -m jitcore` prints what a bug report needs, or clears the cache on disk."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import torch

import jitcore
from jitcore.errors import summary
from jitcore.executors import registry
from jitcore.executors.common import disk

_PACKAGES = ("triton", "numpy", "transformers")
_VARIABLES = ("JITCORE_", "TRITON_", "CUDA_VISIBLE_DEVICES", "CXX", "OMP_NUM_THREADS")
# Others with these prefixes are left out, since the report is meant to be published.
_SECRETS = ("TOKEN", "SECRET", "KEY", "PASSWORD")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _sample(x: torch.Tensor) -> torch.Tensor:
    return (x * 2 + 1).tanh().sum(-1)


def _status(name: str, device: torch.device) -> str:
    """Compile and run a small function with an executor, and return whether that works or why not."""
    try:
        executor = registry.resolve(name)
        if obstacle := executor.obstacle(device, planning=False):
            return f"unavailable: {obstacle}"
        f = jitcore.jit(_sample, executors=[executor], strict=True)
        verdict = jitcore.check(f, torch.randn(8, 32, device=device, requires_grad=True))
    except Exception as error:
        return f"fails: {summary(error)}"
    return f"works{' (default)' if executor.is_default(device) else ''}" if verdict else f"fails: {verdict}"


def _report() -> Iterator[str]:
    yield f"jitcore {jitcore.__version__}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield f"torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}, HIP {torch.version.hip or 'none'}"
    yield from (f"{package} {_version(package)}" for package in _PACKAGES)
    yield f"CPU: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    yield from (
        f"GPU {n}: {g.name}, sm_{g.major}{g.minor}, {g.total_memory / 2**30:.0f} GiB" for n, g in enumerate(gpus)
    )
    if not gpus:
        yield "GPU: none"
    for name, value in sorted(os.environ.items()):
        if name.startswith(_VARIABLES) and not any(word in name for word in _SECRETS):
            yield f"{name}={value}"
    folder, size = disk.usage()
    yield f"cache: {folder}, {size / 2**20:.1f} MiB"
    for device in ("cuda", "cpu") if gpus else ("cpu",):
        yield f"executors on {device}:"
        yield from (f"  {name}: {_status(name, torch.device(device))}" for name in registry.names())


def main(arguments: list[str] | None = None) -> None:
    description = "Print what a bug report needs, and try each executor on this machine."
    parser = argparse.ArgumentParser("python -m jitcore", description=description)
    parser.add_argument("--clear-cache", action="store_true", help="only remove what jitcore has cached on disk")
    if not parser.parse_args(arguments).clear_cache:
        for line in _report():
            print(line, flush=True)  # an executor that crashes the process must not take the earlier lines with it
        return
    folder, size = disk.usage()
    try:
        disk.clear()
    except OSError as error:
        sys.exit(f"cannot clear {folder}: {error}")
    print(f"removed {size / 2**20:.1f} MiB from {folder}")


if __name__ == "__main__":
    main()
