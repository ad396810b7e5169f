"""Records an `autograd.Function` as one node, whose forward and backward are traces of their own.

The Function's `ctx` is never emulated. Recording, lowering and running a trace all call torch's real `apply` on a
*shim*: a Function with the name of the user's, and with a forward and a backward supplied here.

The forward is recorded with the call. The backward is interpreted later, on fake tensors, when lowering differentiates
the node. If the node stays opaque, the user's own backward runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import BuiltinFunctionType
from typing import Any, NamedTuple, Protocol

from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from jitcore._torch import autograd, transforms
from jitcore.frontend import kinds
from jitcore.frontend.builder import ArgumentSnapshot, Builder, opaque
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.lookasides.torch import ranges, stale_reads
from jitcore.frontend.lookasides.torch.tensors import call_opaque, is_argument
from jitcore.ir import checks, codegen, modes
from jitcore.ir.trace import Kind, Mode, Node, Op, Trace, free_values
from jitcore.ir.values import Proxy, Value, leaves, map_leaves, values_in

_MATERIALIZE = "materialize_grads"
# The attributes of a Function that change how torch calls its backward, and that a shim does not have.
_OPTIONS = ("boxed_grads_call", "clear_saved_tensors_on_access")
_METHODS = ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")
_APPLY = getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"])


class FunctionContext(TensorContext, Protocol):
    """The recorder as this module sees it. Besides using one, this module makes another to record each backward."""

    def __init__(self, *, pure: bool) -> None:
        """With `pure`, the recorded code may have no side effects, and any tensor that it uses becomes an input."""

    def release(self) -> None:
        """Drop the recorder's references to the program's objects."""


def _shim(cls: Any, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """Return a new Function with the name of `cls`, so that its graph nodes are named as in eager."""
    return type(cls.__name__, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def _backward_of(cls: Any) -> Any:
    """Return a Function's backward method, which may be defined under the name `vjp`."""
    return cls.backward if cls.vjp is Function.vjp else cls.vjp


# Applying a recorded Function


@dataclass(frozen=True, eq=False)
class FunctionCall:
    """The callable of a Function's node. It takes the inputs of `forward`, and returns the result and the `extras`.

    To give a node another body, make a new call with `dataclasses.replace`.
    """

    cls: Any
    forward: Trace  # its inputs and outputs include every value that the next four fields mention
    arguments: tuple[Any, ...]  # what `apply` was given, with None for all but tensors
    returned: Any  # what the forward returned
    state: dict[str, Any]  # what the forward left on `ctx`
    extras: tuple[Value, ...]  # whatever else the forward made that was still alive afterwards
    recorder_class: type[FunctionContext]  # for the backward; importing the recorder here would make a cycle

    @cached_property
    def _compiled_forward(self) -> Any:
        return codegen.to_function(self.forward)

    @cached_property
    def _eager_shim(self) -> Any:
        return _shim(self.cls, _run_body, lambda ctx, *grads: _with_body_gradient(_backward_of(self.cls)(ctx, *grads)))

    def __call__(self, *values: Any) -> Any:
        return self._apply(self._eager_shim, self._compiled_forward, values)

    def _apply(self, shim: Any, run: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        """Apply a shim whose forward is `_run_body`. `run` computes the outputs of `forward` from `values`."""
        known = dict(zip(self.forward.inputs, values))

        def resolve(tree: Any) -> Any:
            return map_leaves(lambda leaf: known[leaf] if isinstance(leaf, Value) else leaf, tree)

        def body(ctx: Any) -> Any:
            known.update(zip(self.forward.outputs, run(*values)))
            for name, value in resolve(self.state).items():
                setattr(ctx, name, value)
            return resolve(self.returned)

        return shim.apply(*resolve(self.arguments), body), resolve(self.extras)

    def apply_to_fakes(self, run: Callable[..., Any], values: tuple[Any, ...], on_backward: Callable[..., None]) -> Any:
        """Apply the Function to fake tensors, with `run` in place of the compiled forward.

        Whenever autograd reaches the result, the user's backward is recorded, and `on_backward` gets this call, the
        backward's source trace and a guard. The guard returns None while the backward would still do the same.
        """

        def backward(ctx: Any, *grads: Any) -> Any:
            rec = self.recorder_class(pure=True)
            rec.builder.names = self.forward.names
            rec.sources.fresh_classes[id(type(ctx))] = type(ctx)
            for settings in filter(kinds.is_settings, leaves(self.state)):
                rec.sources.guard_identity(settings)  # so that what the backward reads of them is guarded
            before = dict(vars(ctx))
            try:
                method = "backward" if rec.call(getattr, self.cls, "vjp") is Function.vjp else "vjp"
                result = rec.call(rec.call(getattr, self.cls, method), ctx, *grads)
                if any(before.get(name) is not value for name, value in vars(ctx).items()):
                    rec.stop("it keeps state on ctx")
                on_backward(self, *_finish_backward(rec, self.cls, result))
            finally:
                rec.release()
                vars(ctx).update(before)
            return _with_body_gradient(result)

        return self._apply(_shim(self.cls, _run_body, backward), run, values)


def _run_body(ctx: Any, *args: Any) -> Any:
    """Run the body that a shim gets as an extra last argument, and hide that argument from the user's backward."""
    ctx.needs_input_grad = ctx.needs_input_grad[:-1]
    return args[-1](ctx)


def _with_body_gradient(grads: Any) -> tuple[Any, ...]:
    """Return the gradients from the user's backward, followed by None for the shim's extra argument."""
    return (*grads, None) if isinstance(grads, tuple) else (grads, None)


def _finish_backward(rec: TensorContext, cls: Any, result: Any) -> tuple[Trace, Callable[[], Any]]:
    """Return the source trace and the guard of a backward that has been recorded. Stop if it cannot be lowered."""
    builder = rec.builder
    outputs = builder.symbolic(result if isinstance(result, tuple) else (result,))
    opaque_nodes = [node for node in builder.nodes if node.op.kind is Kind.OPAQUE]
    if any(not isinstance(out, Proxy) for node in opaque_nodes for out in node.outputs):
        rec.stop("it depends on values")
    if any(node.observed and node.observed.communicates for node in opaque_nodes):
        rec.stop("it communicates in place")
    name = builder.names.fresh(f"{cls.__name__}_backward")
    trace = Trace(name, tuple(builder.inputs), builder.nodes, outputs, builder.names)
    return trace, rec.sources.script.finish([], "None")[0]


# Recording a Function


class _Forward(NamedTuple):
    """What the recording saw of a Function's forward, besides its nodes. Values stand for tensors and other objects."""

    mode: Mode
    state: dict[str, Any]  # what it left on `ctx`
    returned: Any


@lookaside(FunctionCtx.set_materialize_grads)
def _set_materialize_grads(rec: TensorContext, fn: Any, ctx: Any, value: bool) -> None:
    fn(ctx, value)
    vars(ctx)[_MATERIALIZE] = value  # the real field cannot be read back


@lookaside(type(Function).__init__)
def _define_function(rec: TensorContext, fn: Any, cls: Any, /, *args: Any) -> None:
    """Let the program define a Function. The metaclass only makes the class of the Function's graph nodes."""
    fn(cls, *args)


@family(
    lambda fn: type(fn) is BuiltinFunctionType and fn.__name__ == "apply" and kinds.is_a(fn.__self__, type(Function))
)
def _apply_builtin(rec: FunctionContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `Function.apply` where torch implements it in C, so that it arrives already bound to its class."""
    return _apply(rec, _APPLY, fn.__self__, *args, **kwargs)


@lookaside(_APPLY)
def _apply(rec: FunctionContext, fn: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `Function.apply`: interpret the forward inside a shim, and append one node that holds the forward's."""
    builder = rec.builder
    if builder.transforms.is_open or transforms.depth():
        return _apply_in_transform(rec, fn, cls, args, kwargs)
    forward, setup = (rec.call(getattr, cls, name) for name in ("forward", "setup_context"))
    has_setup = setup is not Function.setup_context
    if not (rec.sources.get(cls) or _is_self_contained(cls)) or (kwargs and not has_setup):
        return rec.fall_back(
            f"it applies {cls.__name__}, with keywords or defined around its variables", fn, cls, *args, **kwargs
        )
    if option := next((name for name in _OPTIONS if rec.truth(rec.call(getattr, cls, name, False))), None):
        return rec.fall_back(f"it applies {cls.__name__}, which sets {option}", fn, cls, *args, **kwargs)
    if has_setup:  # torch's `apply` fills in the defaults, so that `setup_context` sees every input
        bound = rec.call(inspect.signature, forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    arguments = tuple(builder.value_of(arg) if kinds.is_tensor(arg) else None for arg in args)
    if rec.fallback:
        return fn(cls, *args, **kwargs)
    builder.backwards.add(_backward_of(cls))
    snapshot = ArgumentSnapshot(builder, [arg for arg in args if kinds.is_tensor(arg)])
    recorded: list[_Forward] = []
    handed_over = [rec]

    def record_forward(ctx: Any, *inputs: Any) -> Any:
        rec = handed_over.pop()  # the shim lives on in the autograd graph, and must not keep the recorder alive
        rec.sources.fresh_classes[id(type(ctx))] = type(ctx)
        mode = modes.current(rec.builder.cast_lifetime)
        if has_setup:
            result = rec.call(forward, *inputs, **kwargs)
            rec.call(setup, ctx, inputs, result)
        else:
            result = rec.call(forward, ctx, *inputs)
        if not rec.fallback:
            recorded.append(_Forward(mode, _context_state(rec, ctx, inputs), _returned_values(rec, cls, result)))
        vars(ctx).pop(_MATERIALIZE, None)
        return result

    outer, was_in_function = builder.nodes, builder.is_in_function
    builder.nodes, builder.is_in_function = [], True
    try:
        result = _shim(cls, record_forward, lambda ctx, *grads: _backward_of(cls)(ctx, *grads)).apply(*args)
    except Exception:
        if rec.may_catch():
            rec.stop(f"{cls.__name__}.apply raised")
        raise
    finally:
        body, builder.nodes, builder.is_in_function = builder.nodes, outer, was_in_function
    if rec.fallback:
        return result
    return _append_node(rec, cls, body, arguments, recorded[0], snapshot, result)


def _apply_in_transform(rec: FunctionContext, fn: Any, cls: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record a Function in a `torch.func` transform as an opaque node, since torch decides which methods it calls."""
    methods = [getattr(cls, name) for name in _METHODS]
    if rec.pure or not rec.sources.get(cls) or not is_argument(rec, (args, kwargs)):
        reason = f"it applies {cls.__name__} in a torch.func transform, and defines it or passes objects to it"
        return rec.fall_back(reason, fn, cls, *args, **kwargs)
    if any(stale_reads.may_read_writes(rec, method) for method in methods):
        reason = f"{cls.__name__} may read Python state that the call has written, in a torch.func transform"
        return rec.fall_back(reason, fn, cls, *args, **kwargs)
    rec.builder.backwards.add(_backward_of(cls))
    return call_opaque(rec, fn, cls, *args, **kwargs)


def _is_self_contained(cls: Any) -> bool:
    """Return whether a Function that the call itself defined has the same backward as the next call's will have.

    That holds if its methods have no closures or defaults, and its other attributes are constants.
    """
    attributes = (value for name, value in vars(cls).items() if name != autograd.NODE_CLASS_ATTRIBUTE)
    members = [getattr(value, "__func__", value) for value in attributes]
    parts = [(m.__closure__, m.__defaults__, m.__kwdefaults__) if inspect.isfunction(m) else m for m in members]
    return cls.__bases__ == (Function,) and all(kinds.is_atom(part) or type(part) in kinds.C_SLOTS for part in parts)


def _context_state(rec: TensorContext, ctx: Any, inputs: tuple[Any, ...]) -> dict[str, Any]:
    """Return the attributes that a forward has left on `ctx`, in the form in which a trace can set them again."""
    slots = {name: value for name in autograd.CONTEXT_SLOTS if (value := getattr(ctx, name)) is not None}
    return {name: _symbolic_state(rec, value, inputs) for name, value in {**vars(ctx), **slots}.items()}


def _symbolic_state(rec: TensorContext, value: Any, inputs: tuple[Any, ...]) -> Any:
    """Return an attribute of `ctx` with values of the trace in place of its tensors and other objects.

    A tuple is rebuilt item by item. So is a list or dict, unless it is older than the call or is one of the Function's
    `inputs`, since its identity then matters. Lasting settings are constants. Any other object is handed to the trace
    whole, which keeps the Function from being lowered.
    """
    cls, builder = type(value), rec.builder
    if cls is tuple:
        return tuple(_symbolic_state(rec, item, inputs) for item in rec.call(list, value))
    if cls in (list, dict) and not rec.effects.outlives(value) and not any(value is arg for arg in inputs):
        rec.effects.copied[id(value)] = value
        if cls is list:
            return [_symbolic_state(rec, item, inputs) for item in value]
        return {key: _symbolic_state(rec, item, inputs) for key, item in value.items()}
    if _is_lasting_settings(rec, value):
        rec.sources.guard_identity(value)
    elif not kinds.is_tensor(value) and not (kinds.is_singleton(value) and rec.sources.get(value)):
        rec.publish(value)
    return builder.known(value) or builder.symbolic(value)


def _is_lasting_settings(rec: TensorContext, value: Any) -> bool:
    """Return whether `value` is a named constant or a frozen dataclass that each call so far has found in its place."""
    source = rec.sources.get(value) if kinds.is_settings(value) and not rec.builder.known(value) else None
    if source is None or source.identity_guarded:
        return source is not None
    return not rec.sources.is_other_than_before(f"the identity of {source.path}", id(value))


def _returned_values(rec: TensorContext, cls: Any, result: Any) -> Any:
    """Return the result of a forward with values in place of its tensors. Stop if it holds other objects."""
    unpack = data.unpack(rec, result)
    parts = unpack if type(result) is tuple else [result]
    if not all(kinds.is_tensor(part) or kinds.is_atom(part) for part in parts):
        rec.stop(f"{cls.__name__}.forward returns objects other than tensors")
    return rec.builder.symbolic(unpack)


def _append_node(
    rec: FunctionContext,
    cls: Any,
    body: list[Node],
    arguments: Any,
    seen: _Forward,
    snapshot: ArgumentSnapshot,
    result: Any,
) -> Any:
    """Append the node for a Function that has run, and return the result that the program gets."""
    builder, names = rec.builder, rec.builder.names
    extras = _leave_scope(builder, body, result)
    outputs = values_in((seen.returned, seen.state, tuple(extras)))
    inputs = values_in((arguments, free_values(body, outputs)))
    forward = Trace(names.fresh(f"{cls.__name__}_forward"), inputs, body, outputs, names, ambient=seen.mode)
    call = FunctionCall(cls, forward, arguments, seen.returned, seen.state, tuple(extras), rec.plain_class())
    op = Op(names.fresh(f"{cls.__name__}_apply"), call, Kind.SOURCE, bodies=(forward,))
    if any(node.op.kind is Kind.OPAQUE for node in body) or ranges.may_show(rec, _backward_of(cls)):
        op = opaque(op)
    snapshot.communicates |= any(node.observed and node.observed.communicates for node in body)
    written = forward.written()
    writes = tuple(value for value in inputs if isinstance(value, Proxy) and value.storage in written)
    result, _ = builder.finish(Node(op, inputs, writes=writes), snapshot, (result, tuple(extras.values())))
    if any(node.op is checks.REBIND and node.args[0] in inputs for node in body):
        rec.stop(f"{cls.__name__}.forward changes the sizes or strides of an argument")
    return result


def _leave_scope(builder: Builder, body: list[Node], result: Any) -> dict[Value, Any]:
    """Make the builder forget the values that a Function's body defined, so that its node can define them anew.

    Return the objects from the body that are still alive and are not part of `result`, by their values in the body.
    Saved tensors are among them, which costs nothing if no node outside uses them.
    """
    defined = {value for node in body for value in node.outputs}
    returned = {id(part) for part in leaves(result)}
    alive = {value: obj for ref, value in builder.table.values() if value in defined and (obj := ref()) is not None}
    builder.escaped = {id(obj): obj for obj in alive.values() if kinds.can_be_run_time(obj) or kinds.is_a(obj, list)}
    for obj in alive.values():
        del builder.table[id(obj)]
    return {value: obj for value, obj in alive.items() if id(obj) not in returned}
