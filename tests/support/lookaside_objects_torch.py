"""The objects that the calls in `lookaside_arguments_torch` use. Each trial runs this module again."""

import copy  # noqa: F401
import enum
import types
from unittest import mock  # noqa: F401

import cuda_stand_in
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: F401
from cuda_stand_in import machine, new_stream, where  # noqa: F401
from lookaside_arguments_torch import Subclass, shift  # noqa: F401
from programs.subclasses import Pair  # noqa: F401
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: F401
from torch.profiler import record_function

from jitcore._torch import settings as torch_settings

LOG = []
config = types.SimpleNamespace(scale=2.0)


class Index:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        LOG.append("index")
        return self.value % 2


class Axis(enum.IntEnum):
    FIRST = 0


class Float(float):
    pass


class LoudFloat(float):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        LOG.append(func.__name__)
        return len(LOG)


class Overriding:
    __torch_function__ = LoudFloat.__dict__["__torch_function__"]


class Backwards(list):
    def __iter__(self):
        LOG.append("iter")
        return reversed(self)


def with_attribute(tensor):
    tensor.tag = "tag"
    return tensor


def scaled(x):
    return x * config.scale


def logged(x):
    LOG.append("called")
    return x * config.scale


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=2, materialize=True):
        ctx.set_materialize_grads(value=materialize)
        ctx.factor = factor
        return x * factor, x + config.scale

    @staticmethod
    def backward(ctx, grad, unused):
        return grad * ctx.factor * config.scale + (1 if unused is None else unused), None, None


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=3):
        return x * factor, x.sin()

    @classmethod
    def setup_context(cls, ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def vjp(ctx, grad, unused):
        return grad * ctx.factor, None


class OwnApply(Scale):
    @classmethod
    def apply(cls, x, *args, **kwargs):
        LOG.append("apply")
        return super().apply(x + 1, *args, **kwargs)


class Labelled(record_function):
    def __enter__(self):
        LOG.append(self.name)
        return super().__enter__()


def hooked(kind):
    """Return a module with a backward hook of this kind."""
    module = nn.Tanh()
    getattr(module, f"register_full_backward_{kind}")(lambda module, grads, *rest: (grads[0] * 2,))
    return module


def gradient(y, x):
    return torch.autograd.grad(y.sum(), x) if y.requires_grad else None


def patch(undo):
    """Return an object whose patches last until the end of the trial."""
    return undo.enter_context(pytest.MonkeyPatch.context())


def use_gpus(undo):
    cuda_stand_in.install(patch(undo))


def use_nvtx(undo):
    calls = dict.fromkeys(("rangePushA", "markA"), LOG.append) | {"rangePop": lambda: LOG.append("pop")}
    patch(undo).setattr(torch.cuda.nvtx, "_nvtx", types.SimpleNamespace(**calls))


def use_group(undo):
    """Make this process the first of two ranks, whose collectives send nothing, and return a mesh of the two."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    undo.callback(dist.destroy_process_group)
    return dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("ranks",))


def use_library(undo):
    """Define `torch.ops.trials.triple` for one trial, and return its library."""
    library = undo.enter_context(torch.library._scoped_library("trials", "FRAGMENT"))
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: x * 3 * config.scale, "CompositeImplicitAutograd")
    return library


def restore_settings(undo):
    """Put torch's modes and switches back after the trial, whatever it leaves behind."""
    for read, write in zip(torch_settings.ATTENTION_GETTERS, torch_settings.ATTENTION_SETTERS):
        undo.callback(write, read())
    undo.callback(torch.set_grad_enabled, True)
    undo.callback(torch.set_default_dtype, torch.float32)
    undo.callback(torch.set_autocast_enabled, "cpu", False)
    undo.callback(torch.set_autocast_cache_enabled, True)
    for device in ("cpu", "cuda"):
        undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
