"""Every private PyTorch API that jitcore relies on, so that a new release is checked in one place."""

from __future__ import annotations

import operator
import os
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from jitcore._torch.settings import (
    ATTENTION_GETTERS,
    ATTENTION_SETTERS,
    attention_settings,
    dispatch_settings,
    kernel_settings,
    set_attention_settings,
)

__all__ = [
    "ATTENTION_GETTERS",
    "ATTENTION_SETTERS",
    "CustomOpDef",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "attention_settings",
    "dispatch_settings",
    "kernel_settings",
    "set_attention_settings",
]

C: Any = torch._C
_Key = C.DispatchKey

TensorBase: type = C.TensorBase
FunctionBase: type = C._FunctionBase
InferenceGuard: type = C._InferenceMode
OPERATOR_NAMESPACES = (C._VariableFunctions, C._nn, C._fft, C._linalg, C._special)

assert_on_device = torch._assert_async
make_subclass = torch.Tensor._make_subclass
set_grad_enabled = C._set_grad_enabled
keeps_graph = C._autograd._get_current_graph_task_keep_graph
current_autograd_node = C._current_autograd_node
next_sequence_number = C._autograd._get_sequence_nr
bump_versions = C._increment_version
set_versions = C._autograd._unsafe_set_version_counter
without_overrides = C.DisableTorchFunction
without_modes = _disable_current_modes
any_autocast = C._is_any_autocast_enabled
initialise_cuda = torch.cuda._lazy_init

CudaStreamBase: type = C._CudaStreamBase
CudaEventBase: type = C._CudaEventBase
_DEVICE_SETTERS = (
    "_cuda_setDevice",
    "_accelerator_setDeviceIndex",
    "_accelerator_exchangeDevice",
    "_accelerator_maybeExchangeDevice",
)

_ABOVE_KERNELS = C.DispatchKeySet(_Key.ADInplaceOrView)
for _name in ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS"):
    _ABOVE_KERNELS = _ABOVE_KERNELS | C.DispatchKeySet(getattr(_Key, _name))


def below_autograd() -> AbstractContextManager[None]:
    """Run ops as eager's kernels do: below autograd, view tracking and autocast."""
    return C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Undo `below_autograd`, so that a backward can take gradients of its own."""
    with ExitStack() as stack, without_saved_tensor_hooks():
        for key in (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView):
            stack.enter_context(C._SetExcludeDispatchKeyGuard(key, False))
        yield


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured on the current stream. It never initialises CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def sharing_state(generator: torch.Generator) -> torch.Generator:
    """Return a second handle on a CUDA generator's seed and offset, through which they can be set unnoticed.

    Setting them on the generator itself tells the next cuDNN RNN to draw a new seed for its dropout.
    """
    return generator.graphsafe_get_state()


def sets_device(fn: Any) -> bool:
    """Return whether this is one of the functions that take an index and make that device the current one."""
    if fn is torch.cuda._exchange_device or fn is torch.cuda._maybe_exchange_device:
        return True
    name = fn.__name__ if type(fn) in (FunctionType, BuiltinFunctionType) else ""
    return name in _DEVICE_SETTERS and fn is getattr(C, name, None)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    """The count of writes to a tensor; inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def has_memory(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or type(tensor) is FakeTensor or tensor._is_zerotensor())


def has_lazy_bits(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are not simply what its memory holds."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def fingerprint(t: torch.Tensor) -> tuple[Any, ...]:
    """What a trace assumes of an input. The dispatch keys stand for layout, lazy bits and inference."""
    return t.dtype, t.device, t.shape, t.stride(), t.requires_grad, C._dispatch_keys(t).raw_repr()


def unsized_fingerprint(t: torch.Tensor) -> tuple[Any, ...]:
    return t.dtype, t.device, t.ndim, t.requires_grad, C._dispatch_keys(t).raw_repr()


def matcher(t: torch.Tensor, *, sized: bool) -> Any:
    """A test in C++ that only a tensor with the same fingerprint passes, under the thread's present state."""
    sizes, strides = ([list(numbers) if sized else [None] * t.ndim] for numbers in (t.shape, t.stride()))
    return C._dynamo.guards.TensorGuards(t, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def marked_dynamic(tensor: torch.Tensor) -> tuple[bool, ...]:
    """For each dimension, whether it was given to `mark_dynamic` or `maybe_mark_dynamic`."""
    marks = [vars(tensor).get(name, ()) for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")]
    return tuple(any(dim in each for each in marks) for dim in range(tensor.ndim))


def untied_alias(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that passes gradients on to `tensor`'s history without keeping `tensor` itself alive."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    return C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    removed = []
    while hooks := saved_tensor_hooks():
        removed.append(hooks)
        C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            C._autograd._push_saved_tensors_default_hooks(*hooks)


def register_hook(tensor: torch.Tensor, hook: Any) -> Any:
    """Torch's own crashes on a view that is unused since its base was written, as it is once dead code is gone."""
    _ = tensor.grad_fn
    return torch.Tensor.register_hook(tensor, hook)


def hook_table(tensor: Any) -> dict[int, Any]:
    """The dict that `tensor.register_hook` will fill. It outlives the tensor, as the hooks do."""
    hooks: dict[int, Any] = OrderedDict()
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(tensor)
    return hooks


def requested_gradients() -> list[Any] | None:
    """The `inputs` of the backward passes under way, or None if none can be found.

    The engine does not say which gradients it captures. On CUDA the caller waits in another thread.
    """
    entry = torch.autograd.graph._engine_run_backward.__code__
    found: list[Any] | None = None
    frame: Any
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is entry:
                args = frame.f_locals["args"]
                found = [*(found or ()), *(args[3] if len(args) > 3 else frame.f_locals["kwargs"].get("inputs", ()))]
            frame = frame.f_back
    return found


def interposed() -> Any:
    """Whatever stands between a program and eager's kernels: None, the default device, or a description."""
    if C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    if C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode AD"
    if C._is_tracing():
        return "torch.jit.trace"
    if C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()
        return modes[-1].device if all(type(mode) is DeviceContext for mode in modes) else "a TorchFunctionMode"
    return None


_dispatch_modes, _function_modes = C._len_torch_dispatch_stack, C._len_torch_function_stack
_transforms, _tracing, _forward_ad = C._are_functorch_transforms_active, C._is_tracing, torch.autograd.forward_ad
_cudnn, _mkldnn, _deterministic = C._get_cudnn_enabled, C._get_mkldnn_enabled, C._get_deterministic_algorithms


def is_undisturbed(cudnn: bool, mkldnn: bool, deterministic: bool) -> bool:
    """Return whether nothing is `interposed`, and the `dispatch_settings` start with these three."""
    return (
        not (_dispatch_modes() or _function_modes() or _transforms() or _tracing())
        and _forward_ad._current_level < 0
        and _cudnn() is cudnn
        and _mkldnn() is mkldnn
        and _deterministic() is deterministic
    )


_OWN_KERNELS = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional)


def is_lowered_away(op: Any) -> bool:
    """Whether one of `torch.ops` is made of other ops, or is TorchScript's alone, so that no lowered trace shows it."""
    if isinstance(op, OpOverloadPacket):
        overloads = (getattr(op, name) for name in op.overloads())
        return all(is_lowered_away(each) for each in overloads if not each._schema.is_mutable)
    return not C._dispatch_has_kernel(op.name()) or _is_composite(op)


def _is_composite(op: OpOverload) -> bool:
    has = partial(C._dispatch_has_kernel_for_dispatch_key, op.name())
    return C._dispatch_has_kernel(op.name()) and has(_Key.CompositeImplicitAutograd) and not any(map(has, _OWN_KERNELS))


@cache
def composite_kernel(op: OpOverload) -> Any:
    """For an ATen op on tensors that is only ever other ops, the function that calls those."""
    on_tensors = op.namespace == "aten" and any("Tensor" in str(result.type) for result in op._schema.returns)
    return partial(op._op_dk, _Key.CompositeImplicitAutograd) if on_tensors and _is_composite(op) else None


def overload_of(op: Any) -> Any:
    """The one of `torch.ops` that `torch.library.custom_op` made. Any other callable stays."""
    return op._opoverload if isinstance(op, CustomOpDef) else op


def schema(op: Any) -> Any:
    return op._schema


def schemas(operator: str) -> list[Any]:
    """Those of all its overloads, or none for a name that is not an operator's."""
    return C._jit_get_schemas_for_operator(operator)


_PYTHON_HOMES = ("torch.nn.functional", "torch.functional", "torch._tensor", "torch._lowrank")
_C_OPERATORS = {
    id(fn): fn
    for namespace in OPERATOR_NAMESPACES
    for name in dir(namespace)
    if callable(fn := getattr(namespace, name)) and not name.endswith("__")
}
_INTERPRETED = ("__iter__", "__hash__", "__dir__", "__deepcopy__", "__reduce_ex__", "__torch_function__")
_C_METHODS = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)


def is_operator(fn: Any) -> bool:
    """Return whether a callable is one of torch's tensor functions or methods, or one of `torch.ops`."""
    if type(fn) is FunctionType:
        home = fn.__module__ if fn.__globals__.get("__name__", "").startswith("torch") else None
        is_helper = fn.__name__.startswith("_") and not fn.__name__.endswith("__") and fn.__closure__ is None
        return home in _PYTHON_HOMES and fn.__name__ not in _INTERPRETED and not is_helper
    if type(fn) in _C_METHODS:
        return fn.__objclass__ is TensorBase
    return id(fn) in _C_OPERATORS or issubclass(type(fn), (OpOverload, OpOverloadPacket))


def overloads(op: Any) -> list[OpOverload]:
    """Return the overloads that one of `torch.ops` stands for."""
    return [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]


def operator_name(fn: Any) -> str:
    """Such as "aten::add" for one of `torch.ops`, and empty for any other callable."""
    if isinstance(fn, OpOverload):
        return fn._schema.name
    return fn._qualified_op_name if isinstance(fn, OpOverloadPacket) else ""


def custom_op_body(name: str) -> Any:
    """The function that `torch.library.custom_op` made an operator of, or None."""
    return getattr(OPDEFS.get(name), "_init_fn", None)


def only_disables_dynamo(fn: Any) -> bool:
    """Whether a function is the wrapper that `torch.compiler.disable` or its internal twin puts around another."""
    files = (os.path.join("torch", "_compile.py"), os.path.join("torch", "_dynamo", "eval_frame.py"))
    return fn.__code__.co_filename.endswith(files) and "__wrapped__" in vars(fn)


def tags_modules_for_dynamo(fn: Any) -> bool:
    """Once torch.compile has run, `Module.__init__` is patched to call this."""
    return (
        type(fn) is FunctionType and fn.__qualname__ == "GenerationTracker.tag" and fn.__module__.startswith("torch.")
    )


def graph_task() -> int:
    """Which backward pass is running."""
    return C._current_graph_task_id()


def fake_like(mode: FakeTensorMode, proxy: Any, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """A fake tensor with a proxy's dtype and device, in a storage of its own."""
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides) if type(n) is not int or n)
    with _disable_current_modes(), below_autograd():
        meta = torch.empty(size, dtype=proxy.dtype, device="meta").as_strided(shape, strides, offset)
    return FakeTensor(mode, meta, proxy.device)


@contextmanager
def python_dispatcher() -> Iterator[None]:
    """Lets the meta kernels that are written in Python, and keep sizes symbolic, take the place of C++ ones."""
    from torch._dispatch.python import enable_python_dispatcher

    # In torch 2.10 this floor division asks for the remainder, so that each pooling would guard on parity.
    meta: Any = sys.modules["torch._meta_registrations"]
    divide, meta.div_rtn = meta.div_rtn, operator.floordiv
    try:
        with enable_python_dispatcher():
            yield
    finally:
        meta.div_rtn = divide


def shape_environment() -> Any:
    """It has no sizes that depend on values: an op that makes one has to raise."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)


def new_symbol(env: Any, name: str, hint: Any, *, is_size: bool) -> Any:
    """A float has no hint there, so that an op which needs its value raises."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    if type(hint) is float:
        with env.ignore_fresh_unbacked_symbols():
            return env.create_unbacked_symfloat()
    create = env.create_symbol if is_size else env.create_unspecified_symbol
    return env.create_symintnode(create(hint, ConstantSource(name), DimDynamic.DYNAMIC), hint=hint)


def unknown_value_error() -> type[Exception]:
    """What asking for the value of such a float raises."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def python_source(expression: Any) -> str:
    """Of a SymPy expression. It may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a batch of vmap's, or another wrapper of torch.func."""
    return C._functorch.is_legacy_batchedtensor(tensor) or C._functorch.is_functorch_wrapped_tensor(tensor)


def wait_for(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def finished_work() -> Any:
    """What a c10d op returns, with nothing left to wait for."""
    (future := torch.futures.Future[Any]()).set_result([])
    return C._distributed_c10d._create_work_from_future(future).boxed()


def is_dtensors_own_work() -> bool:
    """Whether an op is one that DTensor runs to work out shardings, or on the ranks of a mesh."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(("_sharding_prop.py", "device_mesh.py")):
        frame = frame.f_back
    return frame is not None


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def with_symbolic_matmul(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An older torch's C++ matmul reads sizes as integers. Its twin in the Python dispatcher does not."""
    with python_dispatcher() if torch.__version__ < "2.13" else nullcontext():
        return fn(*args, **kwargs)
