"""Calls of torch that differ from the common case which a lookaside might assume."""

import functools
import itertools
import types

import torch
import torch.nn.functional as F
from oracle import case, raised
from torch.utils.checkpoint import checkpoint

from programs.subclasses import Pair

LIBRARIES = itertools.count()


def custom_op(name, implementation, key="CompositeExplicitAutograd"):
    """Return a new operator from a tensor to a tensor, and the library that has to be kept alive for it."""
    library = torch.library.Library(f"shortcuts_{next(LIBRARIES)}", "DEF")
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, implementation, key)
    return getattr(getattr(torch.ops, library.ns), name), library


@case
def a_custom_op_has_the_name_of_a_tensor_method(jit):
    for name in ("size", "numel", "type", "backward", "detach_"):
        op, _library = custom_op(name, lambda x: x * 3)
        f = jit(lambda x, op=op: op(x) + 1)
        yield f(torch.randn(3)), f(torch.randn(3))


@case
def a_custom_op_that_is_composed_in_python_reads_a_setting(jit):
    config = types.SimpleNamespace(scale=2.0)
    for key in ("CompositeImplicitAutograd", "Autograd"):
        op, _library = custom_op("scaled", lambda x: x * config.scale, key)
        f = jit(lambda x, op=op: op(x) + 1)
        for config.scale in (2.0, 2.0, 3.0):
            yield f(torch.randn(3))


@case(may_fall_back=True)
def a_custom_ops_kernel_reads_what_the_call_wrote(jit):
    config = types.SimpleNamespace(scale=0)
    op, _library = custom_op("scaled", lambda x: x * config.scale)

    def program(x):
        config.scale += 1
        return op(x)

    f = jit(program)
    for _ in range(4):
        yield f(torch.randn(3))


@case
def an_overload_changes_the_place_of_a_tensor_in_the_graph(jit):
    f = jit(lambda x: torch.ops.aten.detach_.default(x) * 2)
    g = jit(lambda x: torch.detach_(input=x) * 2)
    for fn in (f, g) * 3:
        x = torch.randn(3, requires_grad=True).sin()
        yield fn(x), x


@case
def an_op_lacks_its_tensor(jit):
    def program(x):
        try:
            return torch.as_strided(1, (1,), (1,))
        except TypeError:
            return x + 1

    f = jit(program)
    yield f(torch.randn(3)), f(torch.randn(3))


@case
def statistics_are_given_by_keyword_before_the_input(jit):
    def program(x, mean, variance):
        y = F.batch_norm(running_mean=mean, running_var=variance, input=x, training=True)
        return y if y[0, 0] > 0 else -y

    f, mean, variance = jit(program), torch.zeros(3), torch.ones(3)
    for _ in range(8):
        yield f(torch.randn(4, 3), mean, variance), mean, variance


@case
def an_inference_tensor_is_written_in_unusual_ways(jit):
    writes = (
        lambda x: F.leaky_relu(x, 0.5, 1),
        lambda x: torch.clamp_(max=x * 0.5 - 1, input=x),
        lambda x: F.embedding(torch.arange(3), x, None, 1),
        lambda x: torch.ops.aten.mul_(self=x, other=2),
    )
    for write in writes:
        f = jit(lambda x, write=write: (write(x) + 1, 1 if x[0, 0] > 0 else 2))
        with torch.inference_mode():
            for sign in (1, 1, -1, -1, 1):
                x = torch.tensor([[sign * 9.0, -4.0], [-3.0, 5.0], [2.0, -6.0]])
                yield f(x), x


@case(may_fall_back=True)
def a_call_leaves_a_setting_of_autocast_changed(jit):
    f = jit(lambda: (torch.set_autocast_dtype("cpu", torch.float16), torch.set_autocast_cache_enabled(False)))
    for _ in range(3):
        f()
        seen = torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()
        torch.set_autocast_dtype("cpu", torch.bfloat16)
        torch.set_autocast_cache_enabled(True)
        yield seen


@case
def a_call_clears_the_casts_that_its_caller_has_cached(jit):
    f = jit(lambda x: (torch.clear_autocast_cache(), x + 1))
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        for _ in range(3):
            weight.data += 1
            f(torch.ones(1))
            yield weight @ weight


@case
def a_checkpoint_is_given_its_function_by_keyword(jit):
    f = jit(lambda x: checkpoint(function=lambda x: x.sin(), x=x, use_reentrant=False))
    for _ in range(2):
        x = torch.randn(3, requires_grad=True)
        yield torch.autograd.grad(f(x).sum(), x)


@case(may_fall_back=True)
def a_function_has_options_in_its_class(jit):
    class Boxed(torch.autograd.Function):
        boxed_grads_call = clear_saved_tensors_on_access = True

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grads):
            (x,) = ctx.saved_tensors
            return 2 * x * (grads.pop() if isinstance(grads, list) else -grads)

    f = jit(lambda x: Boxed.apply(x))
    for _ in range(3):
        x = torch.randn(3, requires_grad=True)
        y = f(x).sum()
        yield torch.autograd.grad(y, x, retain_graph=True), raised(lambda x=x, y=y: torch.autograd.grad(y, x))


@case
def a_metaclass_answers_for_every_attribute(jit):
    class Lenient(type):
        def __getattr__(cls, name):
            return 1

    class Box(metaclass=Lenient):
        def __init__(self, x):
            self.x = x

    f = jit(lambda x: Box(x).x + 1)
    yield f(torch.randn(3)), f(torch.randn(3))


@case
def the_constructor_of_a_subclass_reads_a_setting(jit):
    config = types.SimpleNamespace(scale=2.0)

    class Scaled(Pair):
        def __new__(cls, a, b=None):
            return Pair.__new__(cls, a, b)

        def __init__(self, a, b=None):
            super().__init__(a, a * config.scale if b is None else b)

        @staticmethod
        def __tensor_unflatten__(inner, context, size, stride):
            return Scaled(inner["a"], inner["b"])

    f = jit(lambda x: Scaled(x).b + 1)
    for config.scale in (2.0, 2.0, 3.0, 3.0):
        yield f(torch.randn(3))


@case
def the_dispatch_of_a_subclass_is_replaced(jit):
    class Replaced(Pair):
        __tensor_unflatten__ = staticmethod(lambda inner, *layout: Replaced(inner["a"], inner["b"]))

    f = jit(lambda x: x.sin())
    yield [f(Replaced(torch.randn(3), torch.randn(3))).a for _ in range(2)]
    Replaced.__torch_dispatch__ = classmethod(
        lambda cls, func, types, args, kwargs=None: cls(args[0].b * 1, args[0].a * 2)
    )
    yield [f(Replaced(torch.randn(3), torch.randn(3))).a for _ in range(2)]


@case
def a_wrapper_of_a_distributed_function_takes_its_name(jit):
    calls = []
    wrapped = functools.wraps(torch.distributed.is_initialized)(lambda: calls.append(1))
    f = jit(lambda x: x + 1 if wrapped() else x)
    for _ in range(3):
        yield f(torch.randn(3)), len(calls)


@case(may_fall_back=True)
def overrides_are_looked_for_in_a_set_that_changes(jit):
    class Overriding:
        __torch_function__ = classmethod(lambda *args, **kwargs: 0)

    f, given = jit(lambda x, given: x + torch.overrides.has_torch_function(given)), {1}
    for _ in range(2):
        yield f(torch.randn(3), given), f(torch.randn(3), given)
        given.add(Overriding())


@case(may_fall_back=True)
def a_container_overrides_how_torch_reads_it(jit):
    class Reversed(list):
        def __iter__(self):
            return reversed(self)

    class Routed(tuple):
        __torch_function__ = classmethod(lambda cls, func, types, args, kwargs=None: torch.ones(1))

    f = jit(lambda x, y: torch.meshgrid(Reversed([x, y]), indexing="ij"))
    g = jit(lambda x, y: torch.cat(Routed([x, y])))
    for fn in (f, g) * 2:
        yield fn(torch.randn(2), torch.randn(2))


@case(may_fall_back=True)
def a_number_overrides_torch_functions(jit):
    calls = []

    class Loud(float):
        @classmethod
        def __torch_function__(cls, func, types, args, kwargs=None):
            calls.append(1)
            return args[0] * len(calls)

    f, number = jit(lambda x, number: torch.add(x, number)), Loud(2)
    for _ in range(3):
        yield f(torch.randn(3), number)


@case(may_fall_back=True)
def a_tensor_is_deep_copied_with_a_memo_that_holds_it(jit):
    f = jit(lambda x, y: x.__deepcopy__({id(x): y}))
    for _ in range(3):
        yield f(torch.randn(3), torch.randn(3))
