"""Count the launches and memory traffic of Inductor's CUDA plan, without a GPU.

Usage: python -m benchmarks.inductor_plan [workload ...] [--json FILE] [--dump FOLDER] [--set OPTION=VALUE]
See ``METHOD`` for what is measured.
"""

from __future__ import annotations

from benchmarks import fake_h100  # isort: skip  (must precede torch)

import argparse
import ast
import json
import math
import platform
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import sympy
import torch
import triton
from torch import Tensor
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.triton_combo_kernel import ComboKernel
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks import instructions
from benchmarks.workloads import WORKLOADS

METHOD = {
    "plan": "torch.compile(fullgraph=True, dynamic=False) on fake 'cuda' tensors with H100 device properties. "
    "Dynamo, AOTAutograd, the partitioner and Inductor's CUDA scheduling and Triton codegen all run; the generated "
    "wrapper then runs on fake tensors with each kernel replaced by a recorder. No kernel is timed.",
    "bytes": "Per launch, the distinct bytes it reads from each buffer plus the distinct bytes it writes. Library "
    "calls (matmul, attention) are counted as calls and add no bytes. A masked load counts as unmasked, clipped to "
    "its buffer; a gather counts one element per index. 8-byte RNG seed loads are left out. Caches are not modelled.",
    "bytes_with_rereads": "As bytes, but a buffer counts again for each loop of the kernel that reads it.",
    "modelled_us": "The sum of instructions.microseconds over the launches, each for the best of the configurations "
    "that Inductor's autotuner would try.",
    "readback_bytes": "The part of bytes that a kernel reads after writing it itself, so it may come from cache.",
    "launches": "Generated Triton kernels plus the non-library ATen ops that the wrapper calls (RNG seeds, the final "
    "sum and cast of a mix-order reduction).",
    "eager": "One launch per ATen op that touches memory, with the same byte rule. A lower bound: some CUDA ops "
    "launch several kernels or make internal copies.",
    "saved_bytes": "Distinct storages kept for backward; saved_extra_bytes leaves out inputs and outputs.",
    "floor_bytes": "Every input and output gradient read once; every output, mutated input and distinct input "
    "gradient written once.",
    "modes": "fwd runs under no_grad. fwd+bwd uses autograd.grad, with output gradients laid out like the outputs.",
    "attention": "SDPA is pinned to FlashAttention; a real device may choose cuDNN.",
}

LIBRARY_OP = re.compile(r"(add|b|badd)?b?mm|_scaled_dot_product_\w+|convolution\w*")
NO_TRAFFIC_OP = re.compile(r"(new_)?empty\w*|_unsafe_view")
SHAPE_ONLY_FIRST_ARGUMENT = re.compile(r"copy_|fill_|zero_|\w+_like|new_\w+")


@dataclass(frozen=True)
class Launch:
    """One Triton kernel, ATen op or library call."""

    kind: str
    name: str
    read: int = 0
    written: int = 0
    reread: int = 0
    readback: int = 0
    issue_us: float = 0.0


def tensors(tree: Any) -> list[Tensor]:
    """The tensors in a nested container."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage_id(tensor: Tensor) -> int:
    """An identity shared by all views of one storage."""
    return tensor.untyped_storage()._cdata


def distinct_bytes(views: Iterable[Tensor]) -> int:
    """Bytes covered by device tensors; different views of a storage are taken as disjoint, up to its size."""
    covered: dict[Any, dict[Any, int]] = defaultdict(dict)
    for view in views:
        if view.is_cuda:
            dims = tuple(sorted((step, size) for step, size in zip(view.stride(), view.shape) if step))
            storage = (storage_id(view), view.untyped_storage().nbytes())
            covered[storage][view.storage_offset(), dims] = math.prod(n for _, n in dims) * view.element_size()
    return sum(min(size, sum(parts.values())) for (_, size), parts in covered.items())


class Recorder(TorchDispatchMode):
    """Logs the launches made while it is active."""

    launches: list[Launch] = []
    outputs: list[Tensor] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile run under this mode, which then sees only the compiled code's ops."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        outputs = tensors(args[0] if result is None and func._schema.is_mutable else result)
        if LIBRARY_OP.fullmatch(name):
            self.launches.append(Launch("library", name))
        elif not (func.is_view or NO_TRAFFIC_OP.fullmatch(name)) and (written := distinct_bytes(outputs)):
            self.outputs.extend(outputs)
            skip = bool(SHAPE_ONLY_FIRST_ARGUMENT.fullmatch(name))
            inputs = tensors((args[skip:], {k: v for k, v in kwargs.items() if k != "out"}))
            if name == "nll_loss_forward":
                inputs[0] = inputs[0][:, 0]  # one element per row
            elif name == "nll_loss_backward":
                del inputs[1]  # only its shape is used
            self.launches.append(Launch("aten", name, distinct_bytes(inputs), written))
        return result


@dataclass(frozen=True)
class Access:
    """A load or store in a Triton kernel: its index and the range of each loop variable."""

    buffer: str
    index: sympy.Expr
    ranges: dict[sympy.Symbol, int]
    is_store: bool
    loop: int

    def is_gather(self) -> bool:
        """Whether the index depends on loaded data."""
        return bool(self.index.free_symbols - self.ranges.keys())

    def is_dense(self, numel: int) -> bool:
        """Whether this is an affine index that visits exactly ``numel`` distinct elements."""
        terms = self.index.as_coefficients_dict()
        if not terms.keys() <= self.ranges.keys() or math.prod(self.ranges.values()) != numel:
            return False
        span = 1
        for variable, step in sorted(terms.items(), key=lambda term: term[1]):
            if step < span:
                return False
            span = step * self.ranges[variable]
        return True

    def offsets(self) -> np.ndarray:
        """Every offset that the index takes."""
        grids = np.meshgrid(*(np.arange(n) for n in self.ranges.values()), indexing="ij", sparse=True)
        values = dict(zip(self.ranges, grids))
        rules = {
            "Add": lambda *terms: sum(terms),
            "Mul": lambda *factors: math.prod(factors),
            "Identity": lambda x: x,
            "FloorDiv": lambda x, d: x // d,
            "ModularIndexing": lambda x, d, m: x // d % m,
        }

        def evaluate(expr: sympy.Expr) -> Any:
            if expr.is_Atom:
                return values[expr] if expr.is_Symbol else int(expr)
            return rules[type(expr).__name__](*map(evaluate, expr.args))

        return np.ravel(evaluate(self.index))


def footprint(accesses: Iterable[Access]) -> int:
    """Distinct bytes that the accesses touch, summed over buffers."""
    by_buffer = defaultdict(list)
    for access in accesses:
        by_buffer[access.buffer].append(access)
    total = 0
    for name, group in by_buffer.items():
        layout = V.graph.get_buffer(name).get_layout()
        count = numel = int(math.prod(layout.size))
        if not any(access.is_dense(numel) for access in group):
            touched = np.zeros(int(layout.storage_size()), dtype=bool)
            gathered = sum(math.prod(a.ranges.values()) for a in group if a.is_gather())
            for offsets in (a.offsets() for a in group if not a.is_gather()):
                touched[offsets[(offsets >= 0) & (offsets < touched.size)]] = True
            count = min(numel, int(touched.sum()) + gathered)
        total += count * layout.dtype.itemsize
    return total


@cache
def least_issue_us(name: str, source: str, arguments: tuple[int | None, ...]) -> float:
    """Return the time to issue a kernel's instructions, for the best configuration that the autotuner would try."""
    with _disable_current_modes():
        tuner = getattr(PyCodeCache.load(source.replace("triton_helpers.set_driver_to_gpu()", "")), name)
    times = []
    for choice in tuner.configs:
        meta = tuner._create_compile_meta(choice)
        program = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
        kernel = triton.compile(program, GPUTarget("cuda", 90, 32), tuner._create_compile_options(choice, meta))
        grid = tuner._interpret_args_grid(arguments, choice)[1]
        times.append(instructions.issue_us(instructions.issued(kernel, grid, arguments)))
    return min(times)


def hook_inductor(sources: list[str]) -> None:
    """Make Inductor return wrappers that log kernel launches; their source goes to ``sources``."""
    kernels: dict[str, Launch] = {}

    def before(method: str, hook: Callable[..., None], owner: type = TritonKernel) -> None:
        original = getattr(owner, method)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            hook(*args)
            return original(*args, **kwargs)

        setattr(owner, method, wrapped)

    def note(kernel: TritonKernel, name: str, index: sympy.Expr, is_store: bool) -> None:
        nodes = kernel.range_tree_nodes
        ranges = {s: int(nodes[s].length) for s in index.free_symbols if s in nodes}
        if len(ranges) < len(index.free_symbols):
            ranges = {tree.index_sym(): int(tree.numel) for tree in kernel.active_range_trees()}
        loop = len(re.findall(r"^for r0_offset", kernel.body.getvalue(), re.M))
        vars(kernel).setdefault("accesses", []).append(Access(name, index, ranges, is_store, loop))

    def summarise(kernel: TritonKernel | ComboKernel, name: str, *_: Any) -> None:
        loads, stores, readbacks = [], [], []
        for part in getattr(kernel, "sub_kernels", [kernel]):
            dead = part.removed_buffers | part.inplaced_to_remove | V.graph.removed_buffers | V.graph.inplaced_to_remove
            for access in vars(part).get("accesses", []):
                if not access.is_store:
                    loads.append(access)
                    if any(store.buffer == access.buffer for store in stores):
                        readbacks.append(access)
                elif access.buffer not in dead:
                    stores.append(access)
        read = footprint(loads)
        per_loop = sum(footprint(a for a in loads if a.loop == loop) for loop in {a.loop for a in loads})
        workspace = sum(int(w.count) * w.dtype.itemsize for w in kernel.args.workspace_args)
        written = footprint(stores) + workspace
        kernels[name] = Launch("triton", name, read, written, per_loop - read, footprint(readbacks))

    def stub(launch: Launch, wrapper: str) -> SimpleNamespace:
        def note_launch(*args: Any, **_: Any) -> None:
            source = re.search(rf"async_compile.triton\('{launch.name}', '''(.*?)'''", wrapper, re.S)[1]
            numbers = tuple(arg if type(arg) is int else None for arg in args)
            Recorder.launches.append(replace(launch, issue_us=least_issue_us(launch.name, source, numbers)))

        return SimpleNamespace(run=note_launch)

    def compile_to_module(graph: GraphLowering, code: Any) -> ModuleType:
        sources.append(code.value)
        module = ModuleType("wrapper")
        body = [s for s in ast.parse(code.value).body if not re.search("async_compile|RawStream", ast.unparse(s))]
        graph.cache_key, graph.cache_path = PyCodeCache.write(code.value)
        module.__file__ = graph.cache_path
        graph.cache_linemap = []
        exec(compile(ast.Module(body, []), "wrapper", "exec"), vars(module))
        vars(module).update(
            {name: stub(launch, code.value) for name, launch in kernels.items()},
            get_raw_stream=lambda index: 0,
            copy_if_misaligned=lambda tensor: tensor,
            assert_alignment=lambda *args: None,
            empty_strided_cuda=lambda size, stride, dtype: torch.empty_strided(
                size, stride, dtype=dtype, device="cuda"
            ),
            reinterpret_tensor=lambda t, size, stride, shift=0: t.as_strided(size, stride, t.storage_offset() + shift),
        )
        kernels.clear()
        return module

    before("load", lambda kernel, name, index: note(kernel, name, index, False))
    before("store", lambda kernel, name, index, *_: note(kernel, name, index, True))
    before("store_reduction", lambda kernel, name, index, *_: note(kernel, name, index, True))
    before("call_kernel", summarise)
    before("call_kernel", summarise, ComboKernel)
    GraphLowering._compile_to_module_lines = compile_to_module


def run(fn: Callable[..., Any], args: tuple[Any, ...], backward: bool) -> tuple[dict[str, Any], int]:
    """Run ``fn`` once and return its counts and its floor in bytes."""
    inputs = tensors(args)
    saved: list[Tensor] = []
    seeds: list[Tensor] = []
    grads: tuple[Tensor, ...] = ()

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    Recorder.launches = launches = []
    Recorder.outputs = []
    with torch.set_grad_enabled(backward), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t), Recorder():
        outputs = tensors(fn(*args))
    if backward:
        seeds = [torch.empty_like(t) for t in outputs]
        with Recorder():
            grads = torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], seeds)

    written = {storage_id(t) for t in Recorder.outputs}
    mutated = [t for t in inputs if storage_id(t) in written]
    floor = distinct_bytes(inputs + seeds) + distinct_bytes([*outputs, *mutated, *grads])
    kept = {storage_id(t): t.untyped_storage().nbytes() for t in saved if t.is_cuda}
    visible = {storage_id(t) for t in inputs + outputs}
    counts = {
        "launches": sum(x.kind != "library" for x in launches),
        "triton_launches": sum(x.kind == "triton" for x in launches),
        "library_calls": sum(x.kind == "library" for x in launches),
        "bytes": sum(x.read + x.written for x in launches),
        "readback_bytes": sum(x.readback for x in launches),
        "bytes_with_rereads": sum(x.read + x.written + x.reread for x in launches),
        "modelled_us": round(
            sum(instructions.microseconds(x.read + x.written, x.issue_us) for x in launches if x.kind != "library"), 1
        ),
        "saved_bytes": sum(kept.values()),
        "saved_extra_bytes": sum(size for key, size in kept.items() if key not in visible),
    }
    return counts, floor


def measure(name: str, backward: bool) -> dict[str, Any]:
    """Measure one workload at full scale, compiled and eager."""
    workload = WORKLOADS[name]
    torch.compiler.reset()
    with FakeTensorMode():
        args = workload.make_inputs("cuda", "full")
        eager, floor = run(workload.fn, args, backward)
        compiled = torch.compile(workload.fn, fullgraph=True, dynamic=False)
        run(compiled, args, backward)  # compile first, so that tracing is not counted
        inductor, _ = run(compiled, args, backward)
    row = {"workload": name, "mode": "fwd+bwd" if backward else "fwd"}
    return row | {"floor_bytes": None if eager["library_calls"] else floor, "inductor": inductor, "eager": eager}


def format_row(row: dict[str, Any]) -> str:
    """One line of the table, in MiB."""
    ours, eager = row["inductor"], row["eager"]
    sizes = (ours["bytes"], ours["bytes_with_rereads"], ours["saved_bytes"], ours["saved_extra_bytes"])
    sizes += (eager["bytes"], row["floor_bytes"])
    cells = [ours["triton_launches"], ours["launches"], ours["library_calls"], eager["launches"]]
    cells += ["-" if size is None else f"{size / 2**20:.2f}" for size in sizes]
    return f"{row['workload']:<24}{row['mode']:<8}" + "".join(f"{cell:>10}" for cell in cells)


def main() -> None:
    """Print the table and optionally save the results and the generated code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all, saved to inductor_plan.json")
    parser.add_argument("--json", type=Path, help="where to save the results")
    parser.add_argument("--dump", type=Path, help="folder for the generated code")
    parser.add_argument("--set", action="append", default=[], metavar="OPTION=VALUE", help="an Inductor option")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    if not (options.json or options.workloads or options.set):
        options.json = Path(__file__).with_suffix(".json")
    overrides = {key: ast.literal_eval(value) for key, value in (item.split("=", 1) for item in options.set)}

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "dynamo_pgo force disabled|Accessing the data pointer of FakeTensor")
    sources: list[str] = []
    hook_inductor(sources)
    columns = "triton launches library eager_ops MiB +rereads saved extra eager_MiB floor"
    print(f"{'workload':<24}{'mode':<8}" + "".join(f"{column:>10}" for column in columns.split()))
    rows = []
    with config.patch({"compile_threads": 1, "force_disable_caches": True, **overrides}):
        for name in options.workloads or WORKLOADS:
            for backward in (False, True)[: 1 + WORKLOADS[name].train]:
                sources.clear()
                rows.append(measure(name, backward))
                print(format_row(rows[-1]), flush=True)
                if options.dump:
                    options.dump.mkdir(parents=True, exist_ok=True)
                    for part, source in zip(("train_fwd", "train_bwd") if backward else ("fwd",), sources):
                        (options.dump / f"{name}.{part}.py").write_text(source)
    if options.json:
        versions = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
        report = {"versions": versions, "device": vars(fake_h100.H100), "inductor_options": overrides}
        options.json.write_text(json.dumps(report | {"method": METHOD, "results": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
