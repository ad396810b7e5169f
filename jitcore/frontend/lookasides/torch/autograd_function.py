"""`autograd.Function`: one node, with its forward and its backward as traces of their own.

`ctx` is never emulated. Recording, lowering and replay all call the real `apply` on a shim.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import BuiltinFunctionType
from typing import Any

from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from jitcore.frontend import kinds
from jitcore.frontend.builder import Watch, opaque
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.registry import family, lookaside
from jitcore.frontend.recorder import Recorder
from jitcore.ir import codegen, modes
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values
from jitcore.ir.values import Proxy, Value, leaves, map_leaves, values_in

# What a forward leaves on `ctx` for `apply` to take.
_MARKS = ("to_save", "dirty_tensors", "non_differentiable")
_MATERIALIZE = "materialize_grads"
_APPLY = getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"])


def _shim(cls: Any, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    return type(cls.__name__, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def _backward_of(cls: Any) -> Any:
    return cls.backward if cls.vjp is Function.vjp else cls.vjp


@dataclass(eq=False)
class FunctionCall:
    """Applies a recorded Function. Its arguments are the inputs of `forward`."""

    cls: Any
    forward: Trace  # gives every value that `arguments`, `returned`, `state` and `extras` mention
    arguments: tuple[Any, ...]  # what `apply` was given, with None for all but tensors
    returned: Any
    state: dict[str, Any]  # what the forward left on `ctx`
    extras: tuple[Value, ...]  # what else it made that is still alive afterwards

    @cached_property
    def _compiled(self) -> Any:
        return codegen.to_function(self.forward)

    @cached_property
    def _replayed(self) -> Any:
        return _shim(self.cls, _forward, lambda ctx, *grads: _padded(_backward_of(self.cls)(ctx, *grads)))

    def __call__(self, *values: Any) -> Any:
        return self.apply(self._replayed, self._compiled, values)

    def apply(self, shim: Any, run: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        known = dict(zip(self.forward.inputs, values))

        def resolve(tree: Any) -> Any:
            return map_leaves(lambda leaf: known[leaf] if isinstance(leaf, Value) else leaf, tree)

        def body(ctx: Any) -> Any:
            known.update(zip(self.forward.outputs, run(*values)))
            for name, value in resolve(self.state).items():
                setattr(ctx, name, value)
            return resolve(self.returned)

        return shim.apply(*resolve(self.arguments), body), resolve(self.extras)

    def lowered(self, run: Callable[..., Any], values: tuple[Any, ...], note: Callable[..., None]) -> Any:
        """Apply to fake tensors. The backward is interpreted, and `note` gets its trace and its guard."""

        def backward(ctx: Any, *grads: Any) -> Any:
            recorder = Recorder(pure=True)
            recorder.builder.names = self.forward.names
            recorder.sources.fresh_classes[id(type(ctx))] = type(ctx)
            before = dict(vars(ctx))
            try:
                method = "backward" if recorder.call(getattr, self.cls, "vjp") is Function.vjp else "vjp"
                result = recorder.call(recorder.call(getattr, self.cls, method), ctx, *grads)
                if any(before.get(name) is not value for name, value in vars(ctx).items()):
                    recorder.stop("it keeps state on ctx")
                note(self, *_finish_backward(recorder, self.cls, result))
            finally:
                recorder.release()
                vars(ctx).update(before)
            return _padded(result)

        return self.apply(_shim(self.cls, _forward, backward), run, values)


def _forward(ctx: Any, *args: Any) -> Any:
    # The body travels as a last argument, which the user's backward must not notice.
    ctx.needs_input_grad = ctx.needs_input_grad[:-1]
    return args[-1](ctx)


def _padded(grads: Any) -> tuple[Any, ...]:
    return (*grads, None) if isinstance(grads, tuple) else (grads, None)


def _finish_backward(recorder: Recorder, cls: Any, result: Any) -> tuple[Trace, Callable[[], Any]]:
    builder, sources = recorder.builder, recorder.sources
    outputs = builder.symbolic(result if isinstance(result, tuple) else (result,))
    if any(
        node.op.kind is Kind.OPAQUE and not all(isinstance(v, Proxy) for v in node.outputs) for node in builder.nodes
    ):
        recorder.stop("it depends on values")
    if any(node.op.kind is Kind.OPAQUE and node.observed and node.observed.communicates for node in builder.nodes):
        recorder.stop("it communicates in place")
    name = builder.names.fresh(f"{cls.__name__}_backward")
    trace = Trace(name, tuple(builder.inputs), builder.nodes, outputs, builder.names)
    return trace, sources.script.finish([], "None")[0]


@lookaside(FunctionCtx.set_materialize_grads)
def _set_materialize(rec: Recorder, fn: Any, ctx: Any, value: bool) -> None:
    fn(ctx, value)
    vars(ctx)[_MATERIALIZE] = value  # the real field cannot be read back


def _symbolic(rec: Recorder, value: Any, given: tuple[Any, ...]) -> Any:
    """New tuples, lists and dicts are copied, unless the caller has them too. All else is handed to the trace whole."""
    cls, builder = type(value), rec.builder
    if cls is tuple:
        return tuple(_symbolic(rec, item, given) for item in rec.call(list, value))
    if cls in (list, dict) and not rec.effects.outlives(value) and not any(value is arg for arg in given):
        rec.effects.copied[id(value)] = value
        if cls is list:
            return [_symbolic(rec, item, given) for item in value]
        return {key: _symbolic(rec, item, given) for key, item in value.items()}
    if not kinds.is_tensor(value) and not (kinds.is_singleton(value) and rec.sources.get(value)):
        rec.publish(value)
    return builder.known(value) or builder.symbolic(value)


@lookaside(type(Function).__init__)
def _define_function(rec: Recorder, fn: Any, cls: Any, /, *args: Any) -> None:
    fn(cls, *args)  # makes the class of its graph nodes


def _is_self_contained(cls: Any) -> bool:
    """Whether the backward of a class that the call defined is the same as that of the next call's class."""
    members = [getattr(value, "__func__", value) for name, value in vars(cls).items() if name != "_backward_cls"]
    parts = [(m.__closure__, m.__defaults__, m.__kwdefaults__) if inspect.isfunction(m) else m for m in members]
    return cls.__bases__ == (Function,) and all(kinds.is_atom(part) or type(part) in kinds.C_SLOTS for part in parts)


@family(
    lambda fn: type(fn) is BuiltinFunctionType and fn.__name__ == "apply" and kinds.is_a(fn.__self__, type(Function))
)
def _apply_builtin(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where `apply` is written in C, it arrives already bound to its class."""
    return _apply(rec, _APPLY, fn.__self__, *args, **kwargs)


@lookaside(_APPLY)
def _apply(rec: Recorder, fn: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    builder = rec.builder
    forward, setup = (rec.call(getattr, cls, name) for name in ("forward", "setup_context"))
    separate = setup is not Function.setup_context
    if not (rec.sources.get(cls) or _is_self_contained(cls)) or (kwargs and not separate):
        return rec.fall_back(
            f"it applies {cls.__name__}, with keywords or defined around its variables", fn, cls, *args, **kwargs
        )
    if separate:
        bound = rec.call(inspect.signature, forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    arguments = tuple(builder.value_of(arg) if kinds.is_tensor(arg) else None for arg in args)
    if rec.fallback:
        return fn(cls, *args, **kwargs)
    builder.backwards.add(_backward_of(cls))
    watch = Watch(builder, [arg for arg in args if kinds.is_tensor(arg)])
    seen: dict[str, Any] = {}
    pending = [rec]

    def recorded(ctx: Any, *inputs: Any) -> Any:
        rec = pending.pop()  # the shim lives on in the graph, and must not keep the recorder
        rec.sources.fresh_classes[id(type(ctx))] = type(ctx)
        seen["mode"] = modes.current(rec.builder.cast_lifetime)
        result = rec.call(forward, *(() if separate else (ctx,)), *inputs, **kwargs)
        if separate:
            rec.call(setup, ctx, inputs, result)
        if not rec.fallback:
            state = {**vars(ctx), **{name: value for name in _MARKS if (value := getattr(ctx, name)) is not None}}
            seen["state"] = {name: _symbolic(rec, value, inputs) for name, value in state.items()}
            parts = data.unpacked(rec, result)
            if not all(
                kinds.is_tensor(part) or kinds.is_atom(part) for part in (parts if type(result) is tuple else [result])
            ):
                rec.stop(f"{cls.__name__}.forward returns objects other than tensors")
            seen["returned"] = rec.builder.symbolic(parts)
        vars(ctx).pop(_MATERIALIZE, None)
        return result

    outer, builder.nodes = builder.nodes, []
    try:
        result = _shim(cls, recorded, lambda ctx, *grads: _backward_of(cls)(ctx, *grads)).apply(*args)
    except Exception:
        rec.stop(f"{cls.__name__}.apply raised") if rec.may_catch() else None
        raise
    finally:
        inner, builder.nodes = builder.nodes, outer
    if rec.fallback:
        return result
    return _close(rec, cls, inner, arguments, seen, watch, result)


def _close(
    rec: Recorder, cls: Any, inner: list[Node], arguments: Any, seen: dict[str, Any], watch: Watch, result: Any
) -> Any:
    """Append the node for a Function that has run. What its body defined gets new names outside."""
    builder = rec.builder
    defined = {value for node in inner for value in node.outputs}
    returned = {id(part) for part in leaves(result)}
    alive = {value: obj for ref, value in builder.table.values() if value in defined and (obj := ref()) is not None}
    builder.escaped = {id(obj): obj for obj in alive.values() if type(obj) in kinds.SCALARS}
    for obj in alive.values():
        del builder.table[id(obj)]
    # A saved tensor is alive too, and costs nothing if nobody outside uses it.
    extras = {value: obj for value, obj in alive.items() if id(obj) not in returned}
    outputs = values_in((seen["returned"], seen["state"], tuple(extras)))
    inputs = values_in((arguments, free_values(inner, outputs)))
    name = builder.names.fresh(f"{cls.__name__}_forward")
    forward = Trace(name, inputs, inner, outputs, builder.names, ambient=seen["mode"])
    call = FunctionCall(cls, forward, arguments, seen["returned"], seen["state"], tuple(extras))
    op = Op(builder.names.fresh(f"{cls.__name__}_apply"), call, Kind.SOURCE, bodies=(forward,))
    if any(node.op.kind is Kind.OPAQUE for node in inner):
        op = opaque(op)
    watch.communicates |= any(node.observed and node.observed.communicates for node in inner)
    written = {proxy.storage for node in inner for proxy in node.writes}
    writes = tuple(value for value in inputs if isinstance(value, Proxy) and value.storage in written)
    result, _ = builder.finish(Node(op, inputs, writes=writes), watch, (result, tuple(extras.values())))
    if any(node.op.name == "prims.rebind" and node.args[0] in inputs for node in inner):
        rec.stop(f"{cls.__name__}.forward changes the sizes or strides of an argument")
    return result
