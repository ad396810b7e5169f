"""Lookasides for `torch.distributed`.

Collectives and DTensor's conversions become nodes. Meshes and process groups are guarded by identity, and the answers
to queries about them are constants.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from jitcore._torch import distributed
from jitcore.frontend import kinds
from jitcore.frontend.builder import needs_value
from jitcore.frontend.guards import overrides
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext, TensorContext
from jitcore.frontend.lookasides.registry import family
from jitcore.frontend.lookasides.torch import tensors
from jitcore.ir import wrapping
from jitcore.ir.trace import Kind
from jitcore.ir.values import leaves


def _is_group_or_mesh(obj: Any) -> bool:
    return wrapping.is_mesh(obj) or distributed.is_c10d_object(obj)


def _guarded_arguments(rec: PythonContext, given: Any) -> Any:
    """Return the unpacked arguments, and guard the identity of each mesh or group among them.

    Return None if they include any other object that is neither a tensor nor a constant.
    """
    arguments = data.unpack(rec, given)
    objects = [leaf for leaf in leaves(arguments) if not needs_value(leaf) and not kinds.is_atom(leaf)]
    if not all(map(_is_group_or_mesh, objects)):
        return None
    for obj in objects:
        rec.sources.guard_identity(obj)
    return arguments


def _by_name(fn: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that a call gives, keyed by the names of their parameters."""
    return dict(zip(inspect.signature(fn).parameters, args)) | kwargs


@family(distributed.is_in_place_collective)
def _in_place_collective(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a blocking call such as `all_reduce` as an opaque node that may write to all of its tensors."""
    arguments = _guarded_arguments(rec, (args, kwargs))
    if arguments is None or _by_name(fn, args, kwargs).get("async_op"):
        return rec.fall_back(f"it calls {fn.__name__} asynchronously or with objects", fn, *args, **kwargs)
    named = _by_name(fn, args, kwargs)
    if fn.__name__ == "recv" and named.get("src") is None and named.get("group_src") is None:
        return rec.fall_back("it receives from whichever rank sends first", fn, *args, **kwargs)
    rec.sources.guard_identity(fn)
    written = [leaf for leaf in leaves(arguments) if kinds.is_tensor(leaf)]
    op = rec.builder.op(fn, Kind.OPAQUE)
    return rec.builder.record(op, arguments, lambda: rec.native(fn, *args, **kwargs), written, communicates=True)


@family(distributed.is_functional_collective)
@family(distributed.is_dtensor_conversion)
def _out_of_place_collective(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a functional collective or a conversion of a DTensor as a node that lowering can trace through."""
    if (arguments := _guarded_arguments(rec, (args, kwargs))) is None:
        return rec.fall_back(f"it passes objects to {fn.__name__}", fn, *args, **kwargs)
    named = _by_name(fn, args, kwargs)
    if fn.__name__ == "from_local" and named.get("device_mesh") is None:
        return rec.fall_back("it makes a DTensor on whichever mesh is current", fn, *args, **kwargs)
    rec.sources.guard_identity(fn)
    op = rec.builder.op(fn, Kind.OPAQUE if named.get("run_check") else Kind.SOURCE)
    return rec.builder.record(op, arguments, lambda: rec.native(fn, *args, **kwargs), communicates=True)


@family(distributed.is_group_query)
@family(distributed.is_group_or_mesh_method)
def _query_group(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return a constant fact about a process group or a mesh, such as a rank or a size."""
    arguments = (
        None if fn.__name__ in ("__init__", "__enter__", "__exit__") else _guarded_arguments(rec, (args, kwargs))
    )
    if arguments is None or any(map(needs_value, leaves(arguments))):
        return rec.fall_back(f"it calls {kinds.describe(fn)}, which a trace cannot replay", fn, *args, **kwargs)
    data.specialize(rec, [leaf for leaf in leaves(arguments) if kinds.is_atom(leaf)])
    result = fn(*args, **kwargs)
    # The default group can be replaced, so the prologue asks again. A mesh and its groups never change.
    if distributed.is_group_query(fn):
        return rec.sources.read_call(fn, *args, **kwargs)
    if _is_group_or_mesh(result):
        rec.sources.guard_identity(result)
    return result


@family(distributed.is_dtensor_property)
def _read_dtensor_property(rec: PythonContext, fn: Any, tensor: Any, /) -> Any:
    """Return a DTensor's mesh or placements. The guards on inputs and the checks on opaque nodes make them constant."""
    rec.builder.value_of(tensor)
    result = fn(tensor)
    if wrapping.is_mesh(result) and not rec.sources.get(result):
        rec.sources.guard_identity(result)
    return result


@family(distributed.is_placement_class)
@family(distributed.is_placement_method)
def _use_placement(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make, compare or inspect a placement such as `Shard(0)`, which is an immutable value."""
    if not data.specialize(rec, (args, kwargs)):
        return rec.fall_back(f"it passes objects to {kinds.describe(fn)}", fn, *args, **kwargs)
    return fn(*args, **kwargs)


@family(lambda fn: kinds.is_a(fn, type) and issubclass(fn, torch.Tensor) and hasattr(fn, "__tensor_flatten__"))
def _make_wrapper(rec: TensorContext, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record the construction of a wrapper subclass of Tensor, such as DTensor, as one op."""
    overrides.guard_settings(rec.sources, cls, ("__new__", "__init__"))
    return tensors.call(rec, cls, *args, **kwargs)
