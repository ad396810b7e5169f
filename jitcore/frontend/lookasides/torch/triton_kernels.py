"""The lookasides for launching a user's own Triton kernel.

A launch is an opaque node that calls the kernel's `run` in each call. So Triton still picks the binary for the
arguments at hand, and an autotuner still tunes each new key. The node's writes come from the kernel's source, since a
kernel bumps no version. `triton.heuristics` around a kernel is plain Python, and is interpreted.

Nothing here imports Triton, which need not be installed.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import higher_order
from jitcore.frontend import kernel_writes, kinds
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch import stale_reads
from jitcore.frontend.lookasides.torch.tensors import is_argument
from jitcore.interpreter import MISSING
from jitcore.ir.trace import Kind, Op
from jitcore.ir.values import leaves

_LAUNCHERS = ("JITFunction.run", "InterpretedFunction.run", "Autotuner.run")
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]


def _is_launcher(fn: Any) -> bool:
    is_named = type(fn) is types.FunctionType and fn.__code__.co_qualname in _LAUNCHERS
    return is_named and str(fn.__module__).startswith("triton.runtime.")


def _layers(kernel: Any) -> list[Any]:
    """Return a kernel and what it wraps: any autotuners and heuristics, and last the result of `triton.jit`."""
    return [kernel] if kernel_writes.is_jitted(kernel) else [kernel, *_layers(kernel.fn)]


@family(_is_launcher)
def _run(rec: TensorContext, fn: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `kernel[grid](...)`, which calls the kernel's `run`."""
    if "grid" not in kwargs or kwargs.get("warmup") is not False or not rec.sources.get(kernel):
        return rec.fall_back("it defines a Triton kernel or compiles one with warmup", fn, kernel, *args, **kwargs)
    rec.sources.guard_identity(kernel)
    grid = kwargs.pop("grid")
    del kwargs["warmup"]
    if callable(grid) and kernel_writes.is_jitted(kernel):
        grid = _evaluate_grid(rec, kernel, grid, args, kwargs)
    elif type(grid) is types.FunctionType and not rec.sources.get(grid):
        grid = _with_own_cells(rec, grid)
    return _record_launch(rec, kernel, partial(fn, kernel, warmup=False), args, {**kwargs, "grid": grid})


def _evaluate_grid(rec: TensorContext, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record the call of a grid's function, which gets the kernel's arguments by name. Return the grid."""
    signature = inspect.signature(kernel.fn)
    try:
        bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in signature.parameters})
    except TypeError:
        return grid  # the launch raises Triton's own error before it calls the function
    bound.apply_defaults()
    return rec.call(grid, dict(bound.arguments))


def _with_own_cells(rec: TensorContext, grid: types.FunctionType) -> types.FunctionType:
    """Return a copy of a grid's function for an autotuner to call, which later writes to the closure leave alone."""
    contents = (rec.sources.slot(cell, _CELL_CONTENTS) for cell in grid.__closure__ or ())
    cells = tuple(types.CellType() if held is MISSING else types.CellType(held) for held in contents)
    copy = types.FunctionType(grid.__code__, grid.__globals__, grid.__name__, grid.__defaults__, cells)
    copy.__kwdefaults__ = grid.__kwdefaults__
    return copy


def _record_launch(rec: TensorContext, kernel: Any, launch: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make a launch by `launch(*args, **kwargs)`, and append its node."""
    builder, function = rec.builder, _layers(kernel)[-1].fn
    args, kwargs = data.unpack(rec, (args, kwargs))
    named = dict(zip(kernel.arg_names, args)) | {name: given for name, given in kwargs.items() if name != "grid"}
    tensors = {name: [*_tensors_in(rec, given)] for name, given in named.items()}
    names = _written_parameters(rec, kernel)
    written = [tensor for name in tensors if names is None or name in names for tensor in tensors[name]]
    if reason := _obstacle(rec, kernel, named, kwargs["grid"], [t for each in tensors.values() for t in each], written):
        return rec.fall_back(f"its Triton kernel {function.__name__} {reason}", launch, *args, **kwargs)
    for leaf in leaves((args, kwargs)):
        if not is_argument(rec, leaf):
            rec.publish(leaf)
    # A node has to take each tensor that it writes, including one that only a descriptor holds.
    op = Op(builder.names.fresh(f"launch_{function.__name__}"), partial(_launch, launch), Kind.OPAQUE)
    try:
        result = builder.record(op, ((written, *args), kwargs), lambda: rec.native(launch, *args, **kwargs), written)
    except Exception:
        if rec.may_catch():
            rec.stop(f"its Triton kernel {function.__name__} raises")
        raise
    if not rec.fallback:
        builder.nodes[-1].note = "it is your own Triton kernel"
    return result


def _launch(launch: Callable[..., Any], written: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    return launch(*args, **kwargs)


def _is_tritons(obj: Any) -> bool:
    return any(cls.__module__.startswith("triton.") for cls in type(obj).__mro__)


def _tensors_in(rec: TensorContext, argument: Any) -> Iterator[Any]:
    """Yield the tensors in an argument. A descriptor and the result of `triton.reinterpret` hold one as `base`."""
    for leaf in leaves(argument):
        if kinds.is_tensor(leaf):
            yield leaf
        elif _is_tritons(leaf) and "base" in getattr(leaf, "__dict__", ()):
            yield from _tensors_in(rec, rec.call(getattr, leaf, "base"))


def _hooks(kernel: Any) -> list[Any]:
    """Return the user's functions that Triton calls with the arguments around a launch, and that may write them."""
    found: list[Any] = []
    for layer in _layers(kernel):
        found += getattr(layer, "pre_run_hooks", ())
        found += (config.pre_hook for config in getattr(layer, "configs", ()) if config.pre_hook)
        found += (
            getattr(layer, name) for name in ("pre_hook", "post_hook") if getattr(layer, f"user_defined_{name}", 0)
        )
    return found


def _count_hooks(kernel: Any) -> int:
    return len(_layers(kernel)[-1].pre_run_hooks)


def _written_parameters(rec: TensorContext, kernel: Any) -> set[str] | None:
    """Return the names of the parameters that a launch may write through, or None if it may write through any."""
    if rec.sources.get(kernel):
        rec.sources.read_call(_count_hooks, kernel)  # only these hooks can be added after the kernel is defined
    if _hooks(kernel):
        return None
    layers = _layers(kernel)
    while_tuning = (getattr(layer, option, ()) for layer in layers for option in ("reset_to_zero", "restore_value"))
    return set(kernel_writes.accesses(layers[-1].fn).written).union(*while_tuning)


def _obstacle(
    rec: TensorContext, kernel: Any, named: dict[str, Any], grid: Any, tensors: list[Any], written: list[Any]
) -> str | None:
    """Return a clause that says why a launch cannot be recorded, or None if it can."""
    layers, given = _layers(kernel), [*leaves(named)]
    functions = [each.fn for each in (layers[-1], *filter(kernel_writes.is_jitted, given))]
    if rec.pure or rec.builder.transforms.is_open or not all(map(_is_in_memory, tensors)):
        return "is given a tensor without memory of its own"
    if rec.dry and any(rec.builder.is_input_storage(rec.builder.value_of(tensor).storage) for tensor in written):
        return "writes to an argument, which planning cannot undo"
    if strange := [leaf for leaf in given if not (is_argument(rec, leaf) or _is_tritons(leaf))]:
        return f"is given {kinds.describe(strange[0])}"
    if any(kernel_writes.accesses(function).makes_pointers for function in functions):
        return "uses pointer_type, and so may reach memory that it was not given"
    return _stale_state(rec, kernel, [*functions, *filter(callable, [grid])])


def _stale_state(rec: TensorContext, kernel: Any, functions: list[Any]) -> str | None:
    """Return a clause if a launch, which runs `functions`, may share Python state with the call. Else return None."""
    layers = _layers(kernel)
    if len(layers) > 1 and any("best_config" in frame.function.__code__.co_names for frame in rec.frames):
        return "is autotuned in a function that reads best_config, which the launch may change"
    heuristics = (each for layer in layers for each in getattr(layer, "values", {}).values())
    pruners = filter(None, (getattr(layer, "early_config_prune", None) for layer in layers))
    if any(stale_reads.may_read_writes(rec, each) for each in (*functions, *_hooks(kernel), *heuristics, *pruners)):
        return "has a grid, a hook or a global that may read Python state that the call has written"
    return None


def _is_in_memory(tensor: Any) -> bool:
    return type(tensor) in kinds.PLAIN_TENSORS and _torch.has_memory(tensor)


@lookaside(torch.library.wrap_triton)
def _wrap_triton(rec: TensorContext, fn: Any, kernel: Any, /) -> Any:
    """Return the kernel itself. Torch's wrapper only shows its launches to tracers."""
    rec.native(fn, kernel)  # this raises eager's error for anything else
    return kernel


@family(higher_order.launches_kernel)
def _launch_from_graph(rec: TensorContext, fn: Any, /, **options: Any) -> Any:
    """Record a launch in a graph of Dynamo's, which has computed one grid for each configuration of an autotuner."""
    if options["tma_descriptor_metadata"]:
        return rec.fall_back("it passes a tensor descriptor to a Triton kernel under Dynamo", fn, **options)
    kernel, constants = higher_order.registered_kernel(options["kernel_idx"], options["constant_args_idx"])
    launch = partial(_launch_with_grids, kernel, constants)
    _record_launch(rec, kernel, launch, (), {**options["kwargs"], "grid": options["grid"]})
    return None


def _launch_with_grids(kernel: Any, constants: dict[str, Any], /, *, grid: list[Any], **arguments: Any) -> None:
    def grid_for(chosen: dict[str, Any]) -> Any:
        pairs = zip(kernel.configs, grid)
        return next(each for config, each in pairs if all(chosen.get(k, v) == v for k, v in config.kwargs.items()))

    kernel.run(grid=grid[0] if len(grid) == 1 else grid_for, warmup=False, **constants, **arguments)
