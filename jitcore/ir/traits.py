"""The one table of facts about torch's operators: what each writes, draws, checks and waits for.

Code that needs a fact about a family of operators asks `has(node, Trait.X)`. Only code about one particular operator
compares `name(node)`. Most facts come from the operator's schema and tags. `_BY_NAME` lists the rest, for torch's own
operators only, so the name of a custom op never decides how it is treated. A torch function such as `F.conv2d` has the
traits of the ATen operator of the same name, except for `ATEN`.
"""

from __future__ import annotations

import enum
import math
import operator
import types
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch import settings
from jitcore.ir import prims
from jitcore.ir.checks import ALIGN
from jitcore.ir.sizes import Expression
from jitcore.ir.trace import Kind, Node, Op
from jitcore.ir.values import Proxy, leaves


class Trait(enum.Flag):
    """A fact about an operator. Where overloads differ, a torch function has the traits of all of them."""

    # Where it comes from.
    ATEN = enum.auto()  # an operator of `torch.ops.aten`
    CUSTOM = enum.auto()  # any other operator of `torch.ops`; it may run Python, and its fake kernel may be wrong
    COLLECTIVE = enum.auto()  # it communicates with other ranks
    BACKWARD = enum.auto()  # it is the derivative of another operator

    # Its effects.
    WRITES = enum.auto()  # it writes to an argument
    IN_PLACE = enum.auto()  # by torch's naming convention, it writes to its first argument
    UPDATES_STATISTICS = enum.auto()  # in training it writes running statistics, which its results do not depend on
    RENORMALISES = enum.auto()  # given `max_norm`, it rescales its table in place
    DRAWS = enum.auto()  # it may draw random numbers; `draws` tells whether a given call does
    EXTERNAL_EFFECT = enum.auto()  # it acts on a process group or the profiler
    STATEFUL = enum.auto()  # it depends on more than the values and layouts of its arguments
    RESIZES = enum.auto()  # it changes the sizes of its first argument
    SYNCHRONISES = enum.auto()  # its CUDA kernel may wait for the device; `synchronises` tells for a given call

    # The errors that it raises.
    CHECKS_VALUES = enum.auto()  # it raises on some values, so it has to run even if its result is unused
    DIVIDES = enum.auto()  # on integers, its CPU kernel raises if the divisor is zero
    REJECTS_FLOATS_ON_CPU = enum.auto()  # its CPU kernel raises on some floating-point values
    REJECTS_FLOATS = enum.auto()  # it raises on some floating-point values on every device
    REJECTS_NUMBERS = enum.auto()  # it raises if a number that it takes is out of range, as a negative probability is

    # What it reads and returns.
    VIEW = enum.auto()  # it returns an alias of an argument
    DATA_DEPENDENT_SIZES = enum.auto()  # the sizes of its results depend on values
    SPLITS = enum.auto()  # it cuts a tensor into parts, whose number may depend on a size
    ADDRESSES_STORAGE = enum.auto()  # it takes or gives a storage offset, and can reach outside its argument
    TAKES_INDICES = enum.auto()  # it has a tensor argument named `index` or `indices`
    POINTWISE = enum.auto()
    OWN_LAYOUT = enum.auto()  # it is pointwise, but does not lay out its result by the rule for elementwise ops
    ALLOCATES_ONLY = enum.auto()  # it launches no kernel
    IGNORES_VALUES = enum.auto()  # it overwrites its first argument unread, or looks only at its layout
    TAKES_WORKSPACE = enum.auto()  # it takes memory that its forward filled, whose size a fake kernel does not know

    # The families of library calls.
    MATMUL = enum.auto()  # a product of matrices; its result is contiguous, and it keeps no reference to an operand
    VECTOR_PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    EMBEDDING = enum.auto()
    FFT = enum.auto()
    RECURRENT = enum.auto()  # a whole recurrent layer, which cuDNN runs on a GPU
    FOREACH = enum.auto()  # it applies another operator to each tensor of a list
    LIBRARY_CALL = MATMUL | VECTOR_PRODUCT | CONVOLUTION | ATTENTION


# What schemas and tags do not tell. Each word is an operator's name, or a shell pattern for a family of them.
_BY_NAME = {
    Trait.BACKWARD: "*_backward*",
    Trait.IN_PLACE: "*[!_]_ setitem __setitem__ "
    + " ".join(
        f"i{op} __i{op}__"
        for op in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
    ),
    Trait.UPDATES_STATISTICS: "*batch_norm* instance_norm",
    Trait.RENORMALISES: "embedding embedding_bag embedding_renorm_",
    Trait.STATEFUL: "_cudnn_rnn* miopen_rnn* mkldnn_rnn_layer* set_ resize_ resize_as_",
    Trait.RESIZES: "resize*",
    Trait.SYNCHRONISES: (
        "*linalg_* cholesky* triangular_solve geqrf ormqr lu_unpack histc bincount mode isin randperm "
        "repeat_interleave *segment_reduce* embedding_renorm_ _embedding_bag*backward *ctc_loss* _cudnn_rnn* "
        "_cudnn_init_dropout_state _fused_moving_avg_obs_fq_helper* *fake_quantize*"
    ),
    Trait.CHECKS_VALUES: (
        "*linalg_* cholesky* lu_unpack nll_loss* multi*margin_loss* binary_cross_entropy* masked_scatter* hist* "
        "_histogramdd* searchsorted *segment_reduce* *fake_quantize*"
    ),
    Trait.DIVIDES: "div div_ floor_divide floor_divide_ remainder remainder_ fmod fmod_",
    Trait.REJECTS_FLOATS_ON_CPU: (
        "multinomial bernoulli* normal* log_normal* poisson binary_cross_entropy* *_assert_* hist* *quantile"
    ),
    Trait.REJECTS_FLOATS: "*linalg_* cholesky* inverse pinverse",
    Trait.REJECTS_NUMBERS: (
        "renorm* celu* softshrink huber_loss smooth_l1_loss isclose *quantile *dropout* rrelu* bernoulli* normal* "
        "uniform_ exponential_ geometric_ log_normal_ cauchy_ random_ cdist pdist hist*"
    ),
    Trait.DATA_DEPENDENT_SIZES: "unique",
    Trait.SPLITS: "unbind* *split* *chunk",
    Trait.ADDRESSES_STORAGE: "as_strided* set_ storage_offset",
    Trait.OWN_LAYOUT: "ldexp masked_fill",
    Trait.ALLOCATES_ONLY: "empty* new_empty*",
    Trait.IGNORES_VALUES: "copy_ fill_ zero_ bernoulli_ uniform_ normal_ new_* *_like",
    Trait.TAKES_WORKSPACE: "cudnn_*backward miopen_*backward batch_norm_backward*",
    Trait.MATMUL: "mm addmm bmm baddbmm",
    Trait.VECTOR_PRODUCT: "mv dot",
    Trait.CONVOLUTION: "*convolution* *conv[123]d* *conv_*",
    Trait.ATTENTION: "*attention* _transformer_encoder_layer_fwd",
    Trait.EMBEDDING: "embedding* _embedding_bag*",
    Trait.FFT: "_fft_*",
    Trait.RECURRENT: "lstm gru rnn_tanh rnn_relu",
    Trait.FOREACH: "_foreach_*",
}
# The operators that match a pattern above but do not have its trait.
_EXCEPT = {Trait.SYNCHRONISES: ("linalg_vector_norm", "linalg_cross")}
_BY_TAG = {
    torch.Tag.nondeterministic_seeded: Trait.DRAWS,
    torch.Tag.dynamic_output_shape: Trait.DATA_DEPENDENT_SIZES,
    torch.Tag.data_dependent_output: Trait.SYNCHRONISES,
    torch.Tag.cudagraph_unsafe: Trait.SYNCHRONISES,
    torch.Tag.pointwise: Trait.POINTWISE,
}
# These write `running_mean` and `running_var` without saying so in their schemas.
_UNDECLARED_WRITERS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats")
# The position of the argument that an operator reads on the host if it is a tensor.
_READ_ON_HOST = {"normal": 1, "masked_fill": 2, "masked_fill_": 2, "index_fill": 3, "index_fill_": 3}
_DISTRIBUTED = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
_NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd", "mesh_get_process_group", "check_for_nan")
_NONE = Trait(0)
_BUILTINS = (types.MethodDescriptorType, types.WrapperDescriptorType)


def _facts(op: Op) -> tuple[str, Trait]:
    """Return the `name` and the traits of an op's function. Passes ask often, so they are kept on the op."""
    if (found := vars(op).get("facts")) is None:
        fn = op.fn if op.stands_for is None else op.stands_for
        found = vars(op)["facts"] = name(fn), of(fn)
    return found


def _is_python_operator(fn: Any) -> bool:
    return type(fn) is types.BuiltinFunctionType and getattr(operator, fn.__name__, None) is fn


def name(subject: Any) -> str:
    """Return the name of the torch or Python operator that a node or a callable is, such as "add", or else ""."""
    if type(subject) is Node:
        return _facts(subject.op)[0]
    fn = subject
    if qualified := _torch.operator_name(fn):
        return qualified.removeprefix("aten::") if qualified.startswith("aten::") else ""
    return fn.__name__ if _torch.is_operator(fn) or _is_python_operator(fn) else ""


def of(subject: Any) -> Trait:
    """Return the traits of a node or a callable. Anything but an operator has none."""
    if type(subject) is Node:
        return _facts(subject.op)[1]
    return _of_builtin(subject) if type(subject) in _BUILTINS else _of_callable(subject)


def _of_callable(fn: Any) -> Trait:
    if type(fn) is not types.FunctionType and _torch.operator_name(fn):
        return _of_dispatcher_op(fn)
    return _of_function(found) if (found := name(fn)) else _NONE


_of_builtin = lru_cache(maxsize=4096)(_of_callable)  # the recorder asks several times about each call


def has(subject: Any, wanted: Trait) -> bool:
    """Return whether a node or a callable has any of these traits."""
    found = (subject.op.__dict__.get("facts") or _facts(subject.op))[1] if type(subject) is Node else of(subject)
    return found._value_ & wanted._value_ != 0  # a flag's own `&` takes ten times as long


def _matches(operator_name: str, pattern: str) -> bool:
    """Return whether a name fits a shell pattern. Compiling a pattern is slow, so a plain test comes first."""
    may_fit = "[" in pattern or all(part in operator_name for part in pattern.split("*"))
    return may_fit and fnmatchcase(operator_name, pattern)


@cache
def _listed(operator_name: str) -> Trait:
    found = _NONE
    for trait, patterns in _BY_NAME.items():
        matches = any(_matches(operator_name, pattern) for pattern in patterns.split())
        if matches and operator_name not in _EXCEPT.get(trait, ()):
            found |= trait
    return found


def _declared(overload: Any) -> Trait:
    """Return the traits that the schema and the tags of one overload declare."""
    schema = _torch.schema(overload)
    tensors = [argument for argument in schema.arguments if "Tensor" in str(argument.type)]
    holds = {
        Trait.WRITES: any(argument.alias_info and argument.alias_info.is_write for argument in tensors),
        Trait.VIEW: any(result.alias_info and not result.alias_info.is_write for result in schema.returns),
        Trait.TAKES_INDICES | Trait.CHECKS_VALUES: any(argument.name in ("index", "indices") for argument in tensors),
    }
    found = _NONE
    for trait in (*filter(holds.get, holds), *(_BY_TAG.get(tag, _NONE) for tag in overload.tags)):
        found |= trait
    return found


def _of_namespace(namespace: str, operator_name: str) -> Trait:
    if namespace == "aten":
        return Trait.ATEN | _listed(operator_name) | (Trait.WRITES if operator_name in _UNDECLARED_WRITERS else _NONE)
    found = Trait.CUSTOM
    if namespace in (*_DISTRIBUTED, "profiler") and not namespace.endswith("_autograd"):
        found |= Trait.EXTERNAL_EFFECT
    if namespace in _DISTRIBUTED and operator_name not in _NOT_COLLECTIVES:
        found |= Trait.COLLECTIVE
    if namespace == "c10d":  # these take a process group, and do not declare their writes
        found |= Trait.STATEFUL | Trait.WRITES
    return found


@cache
def _of_dispatcher_op(op: Any) -> Trait:
    namespace, _, operator_name = _torch.operator_name(op).partition("::")
    found = _of_namespace(namespace, operator_name)
    for overload in _torch.overloads(op):
        found |= _declared(overload)
    return found


@cache
def _of_function(function_name: str) -> Trait:
    is_aten = not function_name.startswith("__") and _torch.schemas(f"aten::{function_name}")
    return (
        _of_dispatcher_op(getattr(torch.ops.aten, function_name)) & ~Trait.ATEN if is_aten else _listed(function_name)
    )


# The facts that depend on a call's arguments


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return every argument of a call of a dispatcher op by name, defaults included, in the schema's order."""
    parameters = _torch.schema(op).arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call of a dispatcher op draws random numbers. Attention draws only if it has dropout."""
    return has(op, Trait.DRAWS) and named_arguments(op, args, kwargs).get("dropout_p") != 0


def may_draw_in_fragment(node: Node) -> bool:
    """Return whether a node of a lowered trace may draw random numbers. Any op that is not torch's own may."""
    if has(node, Trait.ATEN):
        return draws(node.op.fn, node.args, node.kwargs)
    return node.op.kind is Kind.LIBRARY and node.op is not ALIGN


def _reads_on_host(op: Any, args: Any) -> bool:
    """Return whether a call of a dispatcher op is given a tensor where it needs a number."""
    position = _READ_ON_HOST.get(name(op))
    return position is not None and any(type(arg) is Proxy for arg in args[position : position + 1])


def checks_values(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call of a dispatcher op on proxies raises for some values that its arguments may take."""
    if has(op, Trait.DIVIDES) and (name(op) not in ("div", "div_") or kwargs.get("rounding_mode")):
        tensors = [arg for arg in args if isinstance(arg, Proxy)]
        on_integers = all(t.device.type == "cpu" and not t.dtype.is_floating_point for t in tensors)
        return on_integers and not isinstance(args[1], (int, float))
    # A number that the op reads from a tensor, or that changes between calls, may overflow or be out of range.
    return has(op, Trait.CHECKS_VALUES) or _reads_on_host(op, args) or any(changing_scalars(op, args, kwargs))


def changing_scalars(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, list[Expression]]]:
    """Yield the name of each Scalar or float parameter that is given changing numbers, with those numbers."""
    if not any(isinstance(leaf, Expression) for leaf in leaves((args, kwargs))):
        return
    arguments = named_arguments(op, args, kwargs)
    for parameter in _torch.schema(op).arguments:
        numbers = [leaf for leaf in leaves(arguments[parameter.name]) if isinstance(leaf, Expression)]
        if numbers and any(word in str(parameter.type) for word in ("number", "float")):
            yield parameter.name, numbers


@cache
def _written_parameters(op: Any) -> tuple[tuple[int, str], ...]:
    undeclared = ("running_mean", "running_var") if name(op) in _UNDECLARED_WRITERS else ()
    parameters = enumerate(_torch.schema(op).arguments)
    return tuple((n, p.name) for n, p in parameters if p.name in undeclared or (p.alias_info and p.alias_info.is_write))


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments whose memory a call of a dispatcher op writes."""
    keeps_statistics = name(op) in _UNDECLARED_WRITERS and args[5:6] == (False,)  # argument 5 is `training`
    if keeps_statistics or not has(op, Trait.WRITES):
        return
    for position, parameter in _written_parameters(op):
        value = args[position] if position < len(args) else kwargs.get(parameter)
        yield from (item for item in (value if isinstance(value, (list, tuple)) else [value]) if item is not None)


def synchronises(node: Node) -> bool:
    """Return whether the CUDA kernel of a lowered node may wait for the device. It errs towards yes."""
    if has(node, Trait.SYNCHRONISES) or _reads_on_host(node, node.args):
        return True
    if not has(node, Trait.TAKES_INDICES):
        return False
    # A mask is turned into indices first, and the deterministic kernels check the range of theirs on the host.
    masks = (leaf.dtype in (torch.bool, torch.uint8) for leaf in leaves(node.args[1:2]) if isinstance(leaf, Proxy))
    return any(masks) or (settings.for_compiler().deterministic and not has(node, Trait.EMBEDDING))


def orders_writes(node: Node) -> bool:
    """Return whether a lowered node may raise or have an effect, so that no write to an input may move up past it."""
    if has(node, Trait.ATTENTION) or node.op is ALIGN:  # attention is ordered only for the sake of its dropout
        return False
    return node.op.ordered or not (node.op.kind in prims.KINDS or has(node, Trait.ATEN))


def communicates(node: Node) -> bool:
    """Return whether a node of a compiled trace may run a collective."""
    if node.op.kind is Kind.GRAPH:
        return any(map(communicates, node.op.bodies[0].nodes))
    return has(node, Trait.COLLECTIVE) or bool(node.observed and node.observed.communicates)


def only_computes_numbers(node: Node) -> bool:
    """Return whether a node is a tensor method, an operator or a `math` function that makes and writes no tensor."""
    fn = node.op.fn
    if node.writes or any(isinstance(out, Proxy) for out in node.outputs):
        return False
    return _is_python_operator(fn) or any(
        getattr(home, getattr(fn, "__name__", ""), None) is fn for home in (torch.Tensor, math)
    )
