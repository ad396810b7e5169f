"""The arguments for every lookaside of torch. `lookaside_trials` explains the format."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
import user_kernels
from lookaside_trials import Row, Table
from programs.subclasses import Pair
from torch._dynamo import compiled_autograd
from torch._functorch.predispatch import lazy_load_decompositions
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.cuda import nvtx
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn.attention import SDPBackend
from torch.nn.attention import flex_attention as flex
from torch.profiler import itt, record_function
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.hooks import BackwardHook, RemovableHandle

from jitcore import _torch
from jitcore._torch import callables
from jitcore.frontend.lookasides.registry import methods

POOLS = {
    "plain": ["torch.randn(2, 3)", "torch.randn(3, 2).t()", "torch.randn(n + 2, 3)", "torch.randn(4, 3)[n : n + 2]"],
    "tracked": ["torch.randn(2, 3, requires_grad=True)", "nn.Parameter(torch.randn(2, 3))"],
    "tensor": [
        "$plain",
        "$plain",
        "$tracked",
        "torch.arange(6).view(2, 3)",
        "with_attribute($plain)",
        "$plain.as_subclass(Subclass)",
    ],
    "number": ["2", "0.5", "True", "n", "n / 2", "t.item()", "Float(n)", "LoudFloat(1)", "Axis.FIRST"],
    "operand": ["$number", "$number", "$tensor", "t", "Overriding()", "None"],
    "dim": ["0", "-1", "n", "t.item()", "t", "Index(n)", "Axis.FIRST", "None"],
    "tensors": ["[$plain, $plain]", "($plain, $tensor)", "Backwards([$plain, $plain])", "[]"],
    "flag": ["True", "False", "n == 1", "bool(t)", "1"],
    "device": ["'cpu'", "'cuda'", "('cpu', 'cuda')[n % 2]", "'unknown'"],
    "half": ["torch.float16", "torch.bfloat16"],
    "label": ["'label'", "f'step {n}'", "str(t.item())", "None"],
    "callback": ["scaled", "logged", "torch.sin", "lambda x: x * n", "nn.Tanh()"],
    "Function": ["Scale", "WithSetup", "OwnApply"],
    "backend": ["SDPBackend.MATH", "SDPBackend.FLASH_ATTENTION"],
    "gpu": ["0", "1", "n % 2", "t.item()", "'cuda:1'", "torch.device('cuda', n % 2)", "None"],
    "stream": ["torch.cuda.current_stream()", "torch.cuda.default_stream(n % 2)", "side"],
    "host_stream": ["torch.Stream('cpu')"],
    "placement": ["Shard(0)", "Shard(n % 2)", "Replicate()"],
}
_SCALE = ["config.scale += 1"]
_GPUS = {"setup": "use_gpus(undo); side = new_stream(1)", "changes": ["torch.cuda.set_stream(new_stream(n % 2))"]}
_GROUP = {"setup": "mesh = use_group(undo); from torch.distributed.tensor import DTensor, Replicate, Shard"}
_SETTINGS = {
    "setup": "restore_settings(undo)",
    "changes": [
        "torch.set_grad_enabled(n == 0)",
        "torch.set_autocast_enabled('cpu', n == 1)",
        "torch.set_autocast_dtype('cpu', torch.float16)",
        "torch.set_autocast_cache_enabled(n == 2)",
        "torch.set_default_dtype(torch.float64)",
        "torch.backends.cuda.enable_flash_sdp(n == 0)",
        "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(n == 1)",
    ],
}
# A line that shows the state which the calls with `_SETTINGS` may change.
_STATE = "\n[y, torch.is_grad_enabled(), torch.get_autocast_dtype('cpu'), torch.backends.cuda.flash_sdp_enabled()]"


# These two are made only once: tensors of two trials have to be comparable, and an op can be defined only once.
class Subclass(torch.Tensor):
    pass


@torch.library.custom_op("lookaside_trials::shift", mutates_args=())
def shift(x: torch.Tensor, by: float = 1.0) -> torch.Tensor:
    return x + by


shift.register_fake(lambda x, by=1.0: x + by)


def _doubled(x: torch.Tensor, times: int = 2):
    return x * times


def _generation_tag():
    from torch._dynamo.mutation_guard import GenerationTracker

    return GenerationTracker.tag.__func__


_OPS = [
    Row(
        [torch.add, torch.Tensor.mul, torch.ops.aten.sub.Tensor], "fn($tensor, $operand)", "fn($number, other=$number)"
    ),
    Row([torch.sum, torch.Tensor.softmax], "fn($tensor, $dim)", "fn($tensor, dim=$dim)", "fn()"),
    Row([torch.Tensor.size, torch.Tensor.stride, torch.ops.aten.size], "fn($tensor, $dim)", "fn($tensor, dim=$dim)"),
    Row([torch.Tensor.storage_offset, torch.Tensor.type, torch.numel], "fn($tensor)", "fn(input=$tensor)"),
    Row([torch.result_type, torch.Tensor.add_], "fn($tensor, $operand)"),
    Row([torch.cat, torch.atleast_3d], "fn($tensors)", "fn(tensors=$tensors)"),
    Row([torch.detach_, torch.Tensor.requires_grad_], "fn($tensor)", "fn(input=$tensor)"),
    Row(torch.as_strided, "fn($plain, (2,), (1,), $dim)", "fn(size=(2,), stride=(1,), input=$operand)"),
    Row(
        [F.relu, F.leaky_relu, F.normalize],
        "fn($tensor)",
        "fn(inplace=$flag, input=$plain)",
        changes=[
            "patch(undo).setattr(torch, 'relu', logged)",
            "patch(undo).setattr(fn, '__defaults__', (0.5, *fn.__defaults__[1:]))",
            "patch(undo).setattr(torch.Tensor, 'clamp_min', lambda x, low: logged(x))",
        ],
    ),
    Row([torch.Tensor, torch.LongTensor], "fn([$number, $number])", "fn(data=[n])", "fn($number).shape"),
    Row(Pair, "fn($plain, $plain).b", "fn(b=$plain, a=$plain).sin().a"),
    Row(type(shift).__call__, "fn(shift, $plain, $number)", "fn(shift, by=$number, x=$plain)"),
    Row(torch.jit.script(_doubled), "fn($tensor)", "fn(times=$dim, x=$tensor)"),
    Row(
        methods((callables.OpNamespace, _torch.OpOverloadPacket), "__getattr__"),
        "ops = torch.ops.trials\nops.triple.default($plain), hasattr(ops, 'late'), hasattr(ops.triple, 'late')",
        setup="library = use_library(undo)",
        changes=[*_SCALE, "hasattr(torch.ops.trials, 'late') or library.define('late(Tensor x) -> Tensor')"],
    ),
]

_OBJECTS = [
    Row(torch.autograd.Variable, "fn($tensor)", "fn(data=$plain, requires_grad=$flag)"),
    Row(_torch.make_subclass, "fn(nn.Parameter, $tensor, $flag)", "fn(Subclass, $plain)"),
    Row(
        [torch.Tensor.__deepcopy__, torch.nn.Parameter.__deepcopy__],
        "fn($tracked, {})",
        "x = $tensor\ncopy.deepcopy([x, x, x.detach()[0], $tracked])",
        "x = $tracked\nfn(x, memo={id(x): $plain})",
    ),
    Row(torch.return_types.max, "fn($tensors)", "fn([$plain, $operand]).values"),
    Row(
        torch.nn.Module.__getattr__,
        "fn(norm, 'weight')",
        "fn(norm, 'running_mean')",
        "fn(norm, name='bias')",
        "fn(nn.Sequential(norm), '0').eps",
        "fn(norm, 'absent')",
        setup="norm = nn.BatchNorm1d(2)",
    ),
    Row(torch.nn.RNNBase.flatten_parameters, "fn(rnn)", "fn(self=rnn)", setup="rnn = nn.RNN(2, 2)"),
]

_APPLY = getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"])  # it is in C from torch 2.14
_AUTOGRAD = [
    Row(
        [getattr(Function.apply, "__func__", Function.apply), FunctionCtx.set_materialize_grads],
        "y = Scale.apply(x := $tracked, $number, $flag)\ny, gradient(y[0], x)",
        "y = $Function.apply(x := $tensor, $number)\ny, gradient(y[0], x)",
        "$Function.apply($tensor, factor=$number)",
        changes=[*_SCALE, "WithSetup.forward.__defaults__ = (n,)", "Scale.backward = WithSetup.vjp"],
    ),
    Row(_APPLY, "y = fn(Scale, x := $tracked, $number, $flag)\ny, gradient(y[0], x)"),
    Row(super(Function, Function).apply, "fn($tensor)"),
    Row(
        type(Function).__init__,
        """
        class Local(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * 5)
        gradient(Local.apply(x := $tracked), x)""",
    ),
    Row(
        checkpoint,
        "fn($callback, $tensor, use_reentrant=$flag)",
        "gradient(fn(function=scaled, x=(x := $tracked), use_reentrant=False, preserve_rng_state=$flag), x)",
        changes=_SCALE,
    ),
    Row(
        create_selective_checkpoint_contexts,
        """
        contexts = lambda: fn([torch.ops.aten.mul.Tensor], allow_cache_entry_mutation=$flag)
        y = torch.utils.checkpoint.checkpoint(scaled, x := $tracked, use_reentrant=False, context_fn=contexts)
        gradient(y, x)""",
        "len(fn($callback))",
        changes=_SCALE,
    ),
    Row(
        [torch.Tensor.backward, torch.autograd.backward],
        "x = $tensor\nfn(x.sin(), $plain, $flag, create_graph=$flag)\nx.grad",
        "x, y = $tracked, $tracked\nfn((x.sum() * y).sum(), inputs=[y])\nx.grad, y.grad",
        "x = $tracked\nx.grad = torch.ones_like(x)\nfn(z := x.exp().sum(), retain_graph=$flag)\nfn(z)\nx.grad",
    ),
    Row(
        [torch.Tensor.register_hook, RemovableHandle.remove],
        "y = (x := $tracked) * 2\nhandle = y.register_hook(hook=$callback)\nhandle.remove()\ny",
        "y = (x := $tracked) * 2\nwith y.register_hook($callback):\n    first = gradient(y, x)\nfirst",
        changes=_SCALE,
    ),
    Row(
        torch.autograd.grad,
        "x = $tensor\nfn(x.sin(), x, $plain, create_graph=$flag)",
        "x = $tracked\nfn(inputs=[x, $tracked], outputs=x.sum(), allow_unused=$flag)",
    ),
    Row(
        [BackwardHook.setup_input_hook, BackwardHook.setup_output_hook],
        "module($tensor)",
        "gradient(module(x := $tracked), x)",
        setup="module = hooked('hook')",
        changes=["module = hooked('pre_hook')"],
    ),
]

_TRANSFORMS = [
    Row(
        [torch._C._functorch._vmap_increment_nesting, torch._C._functorch._add_batch_dim, lazy_load_decompositions],
        "torch.func.vmap(torch.sin)($plain)",
        "torch.func.vmap($callback, in_dims=$dim, chunk_size=n + 1)($tensor)",
        changes=_SCALE,
    ),
    Row(
        [torch._C._functorch.get_inplace_requires_grad_allowed, compiled_autograd._disable],
        "torch.func.grad(lambda x: x.sin().sum())($plain)",
        "torch.func.jacrev($callback, has_aux=$flag)($tensor)",
        changes=_SCALE,
    ),
    Row(torch._C._functorch._func_increment_nesting, "torch.func.functionalize(torch.sin)($plain)"),
    Row(torch.func.linearize, "fn(torch.sin)"),
]

# Eager has Dynamo compile the functions of `cond` and `while_loop`, so those two are tried where it does not.
_CONTROL_FLOW = [
    Row(torch.cond, "fn($flag, torch.sin, $callback, ($tensor,))", "fn($plain, torch.sin, torch.cos)", changes=_SCALE),
    Row(torch.while_loop, "fn($number, torch.sin, ($plain,))"),
    Row(torch.ops.higher_order.cond, "fn(t > 0, lambda x: (x.sin(),), lambda x: (x * n,), ($plain,))"),
    Row(torch.ops.higher_order.while_loop, "fn(lambda i, x: i < 2, lambda i, x: (i + 1, x * 2), (t, $plain), ())"),
    Row([torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling], "fn()"),
]

# For the same reason, attention is tried through its operator, and `flex_attention` itself where it refuses the call.
_FLEX = "from torch.nn.attention import flex_attention as flex; q = torch.randn(1, 1, 4, 2)"
_MASK = "lambda b, h, i, j: i + n > j * config.scale"
_ATTENTION = [
    Row(flex.flex_attention, "fn(q, q, $plain)", setup=_FLEX),
    Row(flex._validate_device, "fn(q, $tensor, q)", setup=_FLEX),
    Row(flex._create_empty_block_mask, "fn($plain, q).q_indices", setup=_FLEX),
    Row(flex._transpose_ordered, f"flex.create_block_mask({_MASK}, 1, 1, 4, 6, 'cpu', 2).q_indices", setup=_FLEX),
    Row(flex.create_mask, f"fn({_MASK}, None, 2, n + 1, 3, 'cpu')", changes=_SCALE),
    Row(flex._convert_mask_to_block_mask, "fn($plain > 0, 2, 2, $flag)"),
    Row(torch.compile, "fn(torch.sin, mode='default', options={})"),
    Row(torch._dynamo.mark_static, "fn(None, 0)"),
    Row(has_free_unbacked_symbols, "fn(())"),
    Row(torch.fx.traceback.annotate, "with fn({}):\n    y = $plain * 2\ny"),
    Row(
        flex.flex_attention_hop,
        f"fn(q, q, q, lambda s, *_: s * config.scale, (*[1] * 12, {_MASK}), $number, {{}}, (), ())",
        setup=_FLEX,
        changes=_SCALE,
    ),
]

_KERNELS = [
    Row(
        type(user_kernels.scaled_sum).run,
        "launch_scaled_sum(torch.rand(n + 2, device=DEVICE), torch.rand(n + 2, device=DEVICE), $number)",
        "fn(scaled_sum, $number)",
        setup="from oracle import DEVICE; from user_kernels import launch_scaled_sum, scaled_sum",
    ),
    Row(torch.library.wrap_triton, "fn($operand)"),
    Row(
        triton_kernel_wrapper_mutation,
        "fn(kernel_idx=-1, constant_args_idx=-1, grid=[], tma_descriptor_metadata={}, kwargs={})",
    ),
]

_MODES = [
    Row(
        [torch.is_grad_enabled, torch.is_inference_mode_enabled, _torch.any_autocast, torch.get_default_dtype]
        + [torch.get_autocast_cpu_dtype, torch.get_autocast_gpu_dtype, torch.is_autocast_cpu_enabled]
        + [torch.is_autocast_cache_enabled, torch.clear_autocast_cache, torch.get_default_device]
        + [torch.is_anomaly_enabled, torch.get_num_threads, *_torch.ATTENTION_GETTERS],
        "fn()",
        "with torch.autocast('cpu', $half), torch.no_grad(), sdpa_kernel($backend):\n    y = fn()\ny",
        **_SETTINGS,
    ),
    Row([torch.is_autocast_enabled, torch.get_autocast_dtype], "fn($device)", "fn(device_type=$device)", **_SETTINGS),
    Row(
        [_torch.set_grad_enabled, torch.set_autocast_cache_enabled], "fn($flag)\ny = $tracked * 2" + _STATE, **_SETTINGS
    ),
    Row(_torch.ATTENTION_SETTERS[:-1], "y = fn($flag)" + _STATE, **_SETTINGS),
    Row(_torch.ATTENTION_SETTERS[-1], "with sdpa_kernel([$backend], True):\n    y = 1" + _STATE, **_SETTINGS),
    Row(torch.set_autocast_dtype, "y = fn('cpu', $half)" + _STATE, **_SETTINGS),
    Row(
        [torch.set_autocast_enabled, torch.autocast_increment_nesting, torch.autocast_decrement_nesting],
        "with torch.autocast('cpu', $half, enabled=bool($flag)):\n    y = $tracked @ $plain.t()" + _STATE,
        **_SETTINGS,
    ),
    Row(
        methods(torch.inference_mode, "__enter__ __exit__"),
        "with torch.inference_mode($flag):\n    y = $tensor * 2\ny, y.is_inference()",
        **_SETTINGS,
    ),
    Row(
        [_torch.InferenceGuard, _torch.InferenceGuard.__enter__, _torch.InferenceGuard.__exit__],
        "guard = torch._C._InferenceMode($flag)\ntype(guard).__enter__(guard)\ny = t * 2\n"
        "type(guard).__exit__(guard, None, None, None)\ny.is_inference()",
    ),
    Row(vars(SDPBackend)["__eq__"].__func__, "fn($backend, $backend)", "fn($backend, $operand)", "fn()"),
    Row(torch.overrides.has_torch_function, "fn($tensors)", "fn({$operand})", "fn(x for x in [$operand])"),
    Row([torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic], "fn($operand)"),
    Row(callables.group_tensors_by_device_and_dtype, "fn([[$tensor, $tensor]], $flag)"),
    Row(callables.log_api_usage, "fn($label)"),
    Row(
        _generation_tag(),
        "fn(GenerationTracker, nn.Tanh())",
        setup="from torch._dynamo.mutation_guard import GenerationTracker",
    ),
    Row(torch.compiler.disable(lambda x, call: call(x)), "fn($tensor, call=$callback)", changes=_SCALE),
]

_RANGES = [
    Row(
        methods(record_function, "__enter__ __exit__"),
        "with record_function($label, args=$label) as manager:\n    y = $tensor + $operand\ny, manager.name",
        "Labelled($label)($callback)($tensor)",
    ),
    Row([nvtx.range_push, nvtx.mark], "fn($label)", "fn(msg=$label)", setup="use_nvtx(undo)"),
    Row(nvtx.range_pop, "fn()", setup="use_nvtx(undo)"),
    Row([itt.range_push, itt.range_pop], "with torch.profiler.itt.range($label):\n    y = $plain * 2\ny"),
    Row(itt.mark, "fn(msg=$label)"),
]

# The classes of streams and events that are written in C are tried on the CPU, or with the errors of a missing GPU.
_STREAMS = (torch.Stream, _torch.CudaStreamBase)
_EVENTS = (torch.Event, _torch.CudaEventBase, torch.cuda.Event)
_MEMORY = (
    "empty_cache memory_allocated max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats"
)
_CUDA = [
    Row(
        [torch.cuda.current_device, torch.cuda.init, _torch.initialise_cuda, torch.cuda.is_bf16_supported]
        + [torch.cuda.is_available, torch.cuda.device_count, torch.cuda.is_current_stream_capturing]
        + [torch.accelerator.current_accelerator, torch.accelerator.is_available],
        "fn()",
        "with torch.cuda.device($gpu):\n    y = fn()\ny",
        **_GPUS,
    ),
    Row(torch.cuda.get_device_properties, "fn($gpu).major", "fn(device=$gpu).name", **_GPUS),
    Row(
        torch.cuda.get_device_capability,
        "fn($gpu)",
        setup="use_gpus(undo)",
        changes=["patch(undo).setattr(torch.cuda, 'get_device_properties', lambda _: mock.Mock(major=n, minor=0))"],
    ),
    Row(
        [torch.cuda.current_stream, torch.cuda.default_stream, torch.accelerator.current_stream],
        "fn($gpu).stream_id",
        "with torch.cuda.stream($stream):\n    y = fn(device=$gpu).stream_id\ny",
        **_GPUS,
    ),
    Row(
        [torch.cuda.set_stream, torch.accelerator.set_stream],
        "fn(stream=$stream), torch.cuda.current_stream().stream_id",
        **_GPUS,
    ),
    Row(torch.cuda._exchange_device, "with torch.cuda.device($gpu):\n    y = torch.cuda.current_device()\ny", **_GPUS),
    Row([torch.cuda.synchronize, torch.accelerator.synchronize], "fn($gpu)", "fn(device=$gpu)", **_GPUS),
    Row(methods(torch.cuda.Stream, "wait_stream wait_event __eq__"), "fn($stream, $stream)", **_GPUS),
    Row(methods(torch.cuda.Stream, "record_event query synchronize"), "fn($stream) is None", **_GPUS),
    Row(methods(_STREAMS, "wait_stream wait_event __eq__ __ne__"), "fn($host_stream, $host_stream)"),
    Row(methods(_STREAMS, "record_event query synchronize is_capturing __enter__"), "type(fn($host_stream))"),
    Row(methods(torch.Stream, "__exit__"), "fn($host_stream, None, None, None)"),
    Row(methods(_EVENTS, "record wait query elapsed_time synchronize"), "fn(torch.Event('cpu'))"),
    Row(
        [torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event], "fn('cpu').device", "fn(device=$label).device"
    ),
    Row(torch.Tensor.record_stream, "fn($tensor, $host_stream)"),
    Row([*methods((torch.cuda, torch.accelerator), _MEMORY), torch.cuda.mem_get_info], "fn()", "fn($gpu)"),
]

_DISTRIBUTED = [
    Row(dist.all_reduce, "fn($plain, group=mesh.get_group())", "fn(tensor=$plain, async_op=$flag) is None", **_GROUP),
    Row(
        collectives.all_reduce,
        "fn($plain, 'sum', mesh).wait()",
        "fn($plain, group=mesh, reduceOp=$label) + 1",
        **_GROUP,
    ),
    Row([dist.get_rank, dist.get_world_size], "fn()", "fn(group=mesh.get_group($dim))", **_GROUP),
    Row(DeviceMesh.size, "fn(mesh, $dim)", "fn(mesh, mesh_dim=$dim)", **_GROUP),
    Row(DTensor.from_local, "y = fn($plain, mesh, [$placement])\ny.shape, y.to_local()", **_GROUP),
    Row(DTensor.placements.fget, "repr(fn(DTensor.from_local($plain, mesh, [$placement])))", **_GROUP),
    Row([Shard, Replicate], "repr(fn($dim))", "repr(fn(dim=$dim))", "repr(fn())"),
    Row(Shard(0).__eq__.__func__, "fn($placement, $placement)", "fn($placement, $operand)", **_GROUP),
]

_ROWS = _OPS + _OBJECTS + _AUTOGRAD + _TRANSFORMS + _CONTROL_FLOW + _KERNELS + _MODES + _RANGES + _CUDA + _DISTRIBUTED
TABLE = Table("lookaside_objects_torch", POOLS, _ROWS + _ATTENTION)
