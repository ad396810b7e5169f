"""torch.distributed: collectives and DTensor's conversions are nodes, and what a mesh or group says is guarded."""

from __future__ import annotations

import inspect
import types
from typing import TYPE_CHECKING, Any

from jitcore.frontend import kinds
from jitcore.frontend.builder import needs_value
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import family
from jitcore.frontend.lookasides.torch import tensors
from jitcore.ir import wrapping
from jitcore.ir.trace import Kind
from jitcore.ir.values import leaves

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

_C10D, _FUNCTIONAL = "torch.distributed.distributed_c10d", "torch.distributed._functional_collectives"
_IN_PLACE = (
    "all_reduce broadcast reduce all_gather all_gather_into_tensor all_gather_single gather scatter reduce_scatter "
    "reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single barrier send recv"
)
_QUESTIONS = "get_rank get_world_size is_initialized get_backend get_global_rank get_group_rank _get_default_group"
_OUT_OF_PLACE = (
    "all_reduce broadcast all_gather_tensor all_gather_single reduce_scatter_tensor reduce_scatter_single "
    "all_to_all_single permute_tensor wait_tensor all_gather_tensor_autograd reduce_scatter_tensor_autograd "
    "all_to_all_single_autograd"
)
_CONVERSIONS = "DTensor.from_local DTensor.to_local DTensor.redistribute DTensor.full_tensor"


def _among(names: str, *modules: str) -> Any:
    """By name, since these modules may never be imported."""
    wanted = frozenset(names.split())
    return lambda fn: type(fn) is types.FunctionType and fn.__qualname__ in wanted and fn.__module__ in modules


def _is_group(obj: Any) -> bool:
    return (
        wrapping.is_mesh(obj)
        or type(obj).__module__ == "torch._C._distributed_c10d"
        or (
            type(obj).__name__ in ("ProcessGroup", "ReduceOp", "RedOpType")
            and type(obj).__module__.startswith("torch.")
        )
    )


def _constants(rec: Recorder, arguments: Any) -> Any:
    """The arguments with all meshes and groups pinned, or None if there are other objects among them."""
    plain = data.unpacked(rec, arguments)
    objects = [leaf for leaf in leaves(plain) if not needs_value(leaf) and not kinds.is_atom(leaf)]
    if not all(map(_is_group, objects)):
        return None
    for obj in objects:
        rec.sources.guard_identity(obj)
    return plain


def _named(fn: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(fn).parameters, args)) | kwargs


@family(_among(_IN_PLACE, _C10D))
def _communicate(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain = _constants(rec, (args, kwargs))
    if plain is None or _named(fn, args, kwargs).get("async_op"):
        return rec.fall_back(f"it calls {fn.__name__} asynchronously or with objects", fn, *args, **kwargs)
    named = _named(fn, args, kwargs)
    if fn.__name__ == "recv" and named.get("src") is None and named.get("group_src") is None:
        return rec.fall_back("it receives from whichever rank sends first", fn, *args, **kwargs)
    rec.sources.guard_identity(fn)
    written = [leaf for leaf in leaves(plain) if kinds.is_tensor(leaf)]
    op = rec.builder.op(fn, Kind.OPAQUE)
    return rec.builder.record(op, plain, lambda: rec.native(fn, *args, **kwargs), written, communicates=True)


@family(_among(_OUT_OF_PLACE, _FUNCTIONAL))
@family(_among(_CONVERSIONS, "torch.distributed.tensor", "torch.distributed.tensor._api"))
def _convert(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (plain := _constants(rec, (args, kwargs))) is None:
        return rec.fall_back(f"it passes objects to {fn.__name__}", fn, *args, **kwargs)
    named = _named(fn, args, kwargs)
    if fn.__name__ == "from_local" and named.get("device_mesh") is None:
        return rec.fall_back("it makes a DTensor on whichever mesh is current", fn, *args, **kwargs)
    rec.sources.guard_identity(fn)
    op = rec.builder.op(fn, Kind.OPAQUE if named.get("run_check") else Kind.SOURCE)
    return rec.builder.record(op, plain, lambda: rec.native(fn, *args, **kwargs), communicates=True)


def _is_question(fn: Any) -> bool:
    if type(fn) is types.FunctionType:
        return _among(_QUESTIONS, _C10D)(fn) or (fn.__qualname__.startswith("DeviceMesh.") and _is_torchs(fn))
    return type(fn) is types.BuiltinFunctionType and fn.__name__ in ("size", "rank") and _is_torchs(fn)


def _is_torchs(fn: Any) -> bool:
    return (fn.__module__ or "").startswith(("torch.distributed", "torch._C._distributed"))


@family(_is_question)
def _ask(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if fn.__name__ in ("__init__", "__enter__", "__exit__") or _constants(rec, (args, kwargs)) is None:
        return rec.fall_back(f"it calls {kinds.describe(fn)}, which a trace cannot replay", fn, *args, **kwargs)
    data.specialized(rec, [leaf for leaf in leaves((args, kwargs)) if kinds.is_atom(leaf)])
    result = fn(*args, **kwargs)
    # A mesh and its groups never change, while the default group can be replaced.
    if fn.__module__ == _C10D:
        return rec.sources.read_call(fn, *args, **kwargs)
    return rec.sources.guard_identity(result).value if _is_group(result) else result


@family(_among("DTensor.device_mesh DTensor.placements", "torch.distributed.tensor", "torch.distributed.tensor._api"))
def _describe(rec: Recorder, fn: Any, tensor: Any, /) -> Any:
    """The guards on the inputs, and the checks on opaque nodes, settle these."""
    rec.builder.value_of(tensor)
    result = fn(tensor)
    return (
        rec.sources.guard_identity(result).value if wrapping.is_mesh(result) and not rec.sources.get(result) else result
    )


def _is_placement_class(fn: Any) -> bool:
    return kinds.is_a(fn, type) and any(c.__name__ == "Placement" and _is_torchs(c) for c in fn.__mro__)


def _is_placement_method(fn: Any) -> bool:
    names = ("__eq__", "__ne__", "__hash__", "__repr__", "is_shard", "is_replicate", "is_partial")
    return type(fn) is types.BuiltinFunctionType and fn.__name__ in names and _is_torchs(fn)


@family(_is_placement_class)
@family(_is_placement_method)
def _compute(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not data.specialized(rec, (args, kwargs)):
        return rec.fall_back(f"it passes objects to {kinds.describe(fn)}", fn, *args, **kwargs)
    return fn(*args, **kwargs)


@family(lambda fn: kinds.is_a(fn, type) and hasattr(fn, "__tensor_flatten__"))
def _make_wrapper(rec: Recorder, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tensors.call(rec, cls, *args, **kwargs)
