"""Writes scripts that reproduce a kernel's failure, for users to attach to a bug report."""

from __future__ import annotations

import base64
import hashlib
import io
import logging
import os
import pickle
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitcore.errors import summary
from jitcore.executors.common import disk, first_launch
from jitcore.executors.common.comparison import KernelBounds, Mismatch
from jitcore.executors.protocol import Executor, Program
from jitcore.executors.torch_eager import evaluate
from jitcore.ir import layout, prims
from jitcore.ir.trace import Op, Trace
from jitcore.kernel.description import Kernel

log = logging.getLogger(__name__)
_ALIGNMENT = 16  # bytes; compilers specialize on it

_COMPARISON = """\
for got, want in zip([*results, *(inputs[n] for n in {written})], expected, strict=True):
    eps = torch.finfo(want.dtype).eps if want.is_floating_point() else 0
    got, want = (t.float() if eps and t.itemsize == 1 else t for t in (got, want))
    torch.testing.assert_close(got, want, rtol={ulps} * eps, atol=0, equal_nan=True)
"""
_TRANSLATION = '''\
import base64
import io
import pickle

from jitcore.executors.registry import EXECUTORS
from jitcore.ir import prims

KERNEL = """
{kernel}"""


class Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return prims.OPS[name]


EXECUTORS[{name!r}].translate(Unpickler(io.BytesIO(base64.b64decode(KERNEL))).load())
'''


def _best_effort(write: Callable[..., str | None]) -> Callable[..., str | None]:
    """Make `write` return None if it raises, so that a full disk or a lost device does not fail the user's call."""

    @wraps(write)
    def attempt(*args: Any) -> str | None:
        try:
            return write(*args)
        except Exception:
            log.debug("writing a reproducer failed", exc_info=True)
            return None

    return attempt


def _directory() -> Path:
    """Return the directory for scripts, which is a temporary one if the cache cannot be written."""
    directory = disk.directory("failures")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="jitcore-"))
    return directory if os.access(directory, os.W_OK) else Path(tempfile.mkdtemp(prefix="jitcore-"))


def _save(kernel: Kernel, error: Exception, body: str) -> Path:
    """Write a script and return its path. The name is a digest, so a failure that recurs takes no more room."""
    heading = f"With torch {torch.__version__}, this region failed with {summary(error)}\n\n{kernel.region}"
    text = textwrap.indent(heading, "# ", lambda line: True) + "\n" + body
    file = _directory() / f"{kernel.name}_{hashlib.sha256(text.encode()).hexdigest()[:12]}.py"
    file.write_text(text, encoding="utf-8")
    return file


def _blocks(inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[str]]:
    """Return the blocks of memory under the inputs, and source that makes each input as a view of a block.

    The views keep the inputs' aliasing and alignment.
    """
    groups: dict[Any, list[Tensor]] = {}
    for tensor in inputs:
        groups.setdefault((tensor.untyped_storage(), tensor.dtype), []).append(tensor)
    blocks, views = [], {}
    for number, members in enumerate(groups.values()):
        step = _ALIGNMENT // members[0].itemsize
        start = min(int(t.storage_offset()) for t in members) // step * step
        end = max(int(t.storage_offset()) + layout.span(tuple(t.shape), t.stride()) for t in members)
        blocks.append(members[0].detach().as_strided((end - start,), (1,), start))
        for t in members:
            views[id(t)] = f"memory[{number}].as_strided({tuple(t.shape)}, {t.stride()}, {t.storage_offset() - start})"
    return blocks, [views[id(tensor)] for tensor in inputs]


def _synthetic_block(block: Tensor) -> str:
    """Return source for a block of memory like this one, without the user's values.

    Integers are zero, which is a valid index into anything. A lone integer on the host keeps its value, because it may
    be a seed, and a compiler specializes on the size of a seed.
    """
    options = f"dtype={block.dtype}, device={str(block.device)!r}"
    if block.is_floating_point():
        return f"torch.randn({len(block)}, {options})"
    return f"torch.full(({len(block)},), {block.item() if len(block) == 1 and block.is_cpu else 0}, {options})"


def _list_source(name: str, items: Sequence[str]) -> str:
    """Return the source of an assignment of a list to `name`."""
    return f"{name} = [\n" + "".join(f"    {item},\n" for item in items) + "]\n"


def _expected(region: Trace, inputs: Sequence[Any], written: list[int]) -> list[Tensor]:
    """Return torch's outputs for a region, followed by the inputs that it writes as it leaves them."""
    copies = first_launch.scratch(region, inputs)
    return [*evaluate(region, copies), *(copies[n] for n in written)]


@_best_effort
def of_launch(program: Program, kernel: Kernel, inputs: Sequence[Any], error: Exception) -> str | None:
    """Write a script that repeats a failed launch without jitcore, and return its path if there is one.

    The user's values are written to disk only if the failure is a Mismatch.
    """
    if (source := program.standalone(inputs)) is None:
        return None
    blocks, views = _blocks(inputs[: len(kernel.region.inputs)])
    launch = _list_source("inputs", views) + "results = run(*inputs)\n"
    if kernel.device.type == "cuda":
        launch += "torch.cuda.synchronize()\n"
    if not isinstance(error, Mismatch):
        memory = _list_source("memory", [*map(_synthetic_block, blocks)])
        return str(_save(kernel, error, f"{source}\n\ntorch.manual_seed(0)\n{memory}{launch}"))
    region = kernel.region
    written = first_launch.written_positions(region)
    load = 'memory, expected = torch.load(__file__.removesuffix(".py") + ".pt")\n'
    comparison = _COMPARISON.format(written=written, ulps=KernelBounds.ULPS)
    file = _save(kernel, error, f"{source}\n\n{load}{launch}{comparison}")
    torch.save(([block.clone() for block in blocks], _expected(region, inputs, written)), file.with_suffix(".pt"))
    return str(file)


class _Pickler(pickle.Pickler):
    """Pickles a kernel with each primitive replaced by its name."""

    def persistent_id(self, obj: Any) -> str | None:
        return prims.short_name(obj) if isinstance(obj, Op) else None


@_best_effort
def of_translation(executor: Executor, kernel: Kernel, error: Exception) -> str | None:
    """Write a script that repeats a built-in executor's failure to translate a kernel, and return its path.

    This script does import jitcore, because there is no kernel source yet and the fault is in jitcore itself.
    """
    if not type(executor).__module__.startswith("jitcore."):
        return None
    _Pickler(data := io.BytesIO()).dump(kernel)
    pickled = base64.encodebytes(data.getvalue()).decode()
    return str(_save(kernel, error, _TRANSLATION.format(kernel=pickled, name=executor.name)))
