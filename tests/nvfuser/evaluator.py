"""Runs the script that nvFuser prints for a definition, with torch, so that it can be judged without a GPU.

The script is the library's own account of what it built, after its type promotion and its rewriting of composite ops.
This knows nothing of jitcore. It is strict where a kernel would be silently wrong: on mixed dtypes, on an index out
of range, and on an input that is not laid out as declared. Like nvFuser, it returns views and stride 0 where it may.
"""

from types import SimpleNamespace

import torch

DataType = SimpleNamespace(
    Half=torch.float16, BFloat16=torch.bfloat16, Float=torch.float32, Double=torch.float64,
    Int32=torch.int32, Int=torch.int64, Index=torch.int64, Bool=torch.bool,
)  # fmt: skip
SAME_IN_TORCH = """
    add sub mul neg abs sqrt rsqrt reciprocal floor ceil trunc round fmod maximum minimum pow atan2 signbit
    exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
    logical_and logical_or logical_not
"""


def tensor(x):
    return x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64 if type(x) is float else None)


def agreeing(*operands):
    """nvFuser prints its 64-bit scalars as bare numbers, which take the dtype of the tensor that they meet."""
    dtype = next((x.dtype for x in operands if isinstance(x, torch.Tensor)), None)
    operands = [x if isinstance(x, torch.Tensor) else tensor(x).to(dtype) for x in operands]
    assert len({x.dtype for x in operands}) == 1, [x.dtype for x in operands]
    assert len({x.ndim for x in operands} - {0}) < 2
    return operands


def wide(x):
    assert x.dtype not in (torch.float16, torch.bfloat16), "nvFuser has no arithmetic on half types"
    return x


def pointwise(fn):
    """On numbers alone it gives a number."""
    return lambda *args: fn(*args) if any(isinstance(x, torch.Tensor) for x in args) else fn(*args).item()


def arithmetic(fn):
    return pointwise(lambda *operands: fn(*map(wide, agreeing(*operands))))


def integers(values):
    return [int(value) for value in values]


def reduction(fn):
    def reduce(x, dims, keepdim=False, dtype=None):
        assert dtype in (None, x.dtype)
        return fn(wide(x), dims, keepdim).to(x.dtype)

    return reduce


def welford(x, dims):
    mean = x.mean(dims, keepdim=True)
    return mean.squeeze(dims), (x - mean).square().sum(dims), x.numel() // mean.numel()


def broadcast(x, is_broadcast_dim):
    assert is_broadcast_dim.count(False) == x.ndim
    return x[tuple(None if new else slice(None) for new in is_broadcast_dim)]


def squeeze(x, dims, squeeze_expanded=False):
    assert squeeze_expanded or all(x.shape[dim] == 1 for dim in dims)
    return x[tuple(0 if dim in dims else slice(None) for dim in range(x.ndim))]


def take_slice(x, start_indices, end_indices, strides, manual_normalization):
    bounds = list(zip(integers(start_indices), integers(end_indices)))
    assert set(strides) == {1} and all(0 <= start < end <= size for (start, end), size in zip(bounds, x.shape))
    return x[tuple(slice(*bound) for bound in bounds)]


def pad(x, pad_widths, value):
    result = torch.nn.functional.pad(x, integers(pad_widths), value=tensor(value).item())
    result.inside = torch.nn.functional.pad(torch.ones(x.shape, dtype=torch.bool), integers(pad_widths))
    return result


def cat(tensors, dim, manual_padding):
    assert manual_padding and (sum(piece.inside.int() for piece in tensors) == 1).all()
    result = tensors[0]
    for piece in tensors[1:]:
        result = torch.where(piece.inside, piece, result)
    return result


def in_order(x, stride_order):
    """`stride_order[i]` is the rank of dimension i, with 0 innermost. It is empty for the usual order."""
    outer_first = sorted(range(x.ndim), key=lambda dim: -stride_order[dim] if stride_order else dim)
    compact = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    back = [outer_first.index(dim) for dim in range(x.ndim)]
    return compact.permute(outer_first).contiguous().permute(back).expand(x.shape)


def gather(x, index, dim):
    assert index.dtype is torch.int64 and all(x.shape[d] == index.shape[d] for d in range(x.ndim) if d != dim)
    return x.gather(dim, index)


def index_select(x, index, dim):
    assert index.numel() == index.shape[dim if index.ndim > 1 else 0]
    return x.index_select(dim, index.flatten())


OPS = SimpleNamespace(
    **{name: arithmetic(getattr(torch, name)) for name in SAME_IN_TORCH.split()},
    div=arithmetic(lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")),
    where=pointwise(lambda test, a, b: torch.where(tensor(test), *agreeing(a, b))),
    cast=lambda x, dtype: pointwise(lambda x: tensor(x).to(dtype))(x),
    set=lambda x: x,
    sum=reduction(torch.sum),
    max=reduction(torch.amax),
    min=reduction(torch.amin),
    welford=welford,
    full=lambda shape, fill_value, dtype: tensor(fill_value).to(dtype).expand(integers(shape)).clone(),
    iota=lambda length, start, step, dtype=torch.int64: torch.arange(int(length), dtype=dtype) * step + start,
    broadcast=broadcast,
    expand=lambda x, shape: x.expand(integers(shape)),
    squeeze=squeeze,
    reshape=lambda x, new_shape: x.reshape(integers(new_shape)),
    permute=lambda x, dims: x.permute(dims),
    slice=take_slice,
    pad=pad,
    cat=cat,
    stride_order=in_order,
    take_along_axis=gather,
    index_select=index_select,
    size=lambda x, dim: x.shape[dim],
    shape=lambda x: list(x.shape),
)


class Run:
    """What the script calls `fd`."""

    ops = OPS

    def __init__(self, arguments):
        self.arguments, self.outputs, self.writes = list(arguments), [], []

    def define_tensor(self, shape, contiguity, dtype, is_cpu, stride_order=None):
        x = self.arguments.pop(0)
        assert (list(x.shape), x.dtype, is_cpu) == (shape, dtype, False)
        ranks = stride_order or range(x.ndim - 1, -1, -1)
        dense = 1
        for dim, contiguous in zip(sorted(range(x.ndim), key=ranks.__getitem__), contiguity[::-1], strict=True):
            if x.shape[dim] == 1 or x.stride(dim) == 0:
                assert contiguous is None
            else:
                assert contiguous == (x.stride(dim) == dense), (x.shape, x.stride(), contiguity, stride_order)
                dense = x.stride(dim) * x.shape[dim]
        return x

    def define_scalar(self, value, dtype):
        return torch.tensor(self.arguments.pop(0) if value is None else value, dtype=dtype)

    def add_output(self, value, alias=None):
        (self.outputs.append(value) if alias is None else self.writes.append((alias, value)))


def evaluate(script, arguments):
    scope = {"DataType": DataType, "FusionDefinition": Run}
    exec(script, scope)
    scope["nvfuser_fusion"](run := Run(arguments))
    assert not run.arguments
    for destination, value in [(destination, value.clone()) for destination, value in run.writes]:
        assert (destination.dtype, destination.shape) == (value.dtype, value.shape)
        destination.copy_(value)
    return run.outputs
