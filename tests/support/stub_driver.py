"""Runs the path that a GPU takes, on CPU tensors: Triton compiles, loads and launches each kernel for real.

The CUDA driver is a stub that hands each launch back to Python. There the kernel's source is interpreted on the very
addresses and numbers that the driver received, so a wrong argument gives a wrong result. A launch is refused if it
breaks what its binary was compiled to assume. This patches Triton and jitcore, so it needs a process of its own.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
import traceback
import types
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel
from triton.runtime import interpreter as triton_interpreter

from jitcore._torch import cuda
from jitcore.executors.common import background
from jitcore.executors.triton import TritonExecutor, helpers, interpreter

_POINTER = ctypes.c_void_p
_OnLaunch = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_uint, ctypes.c_uint, _POINTER, ctypes.POINTER(_POINTER))
_NUMBERS = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}
_REFUSED = 1


class Launch(NamedTuple):
    kernel: CompiledKernel
    stream: int
    device: object
    arguments: list


class Driver:
    """What the stub has seen, and the state of its one thread."""

    def __init__(self):
        self.kernels, self.launches = {}, []
        self.stream, self.device = 0, None  # CPU tensors have no device index
        self.refuses = lambda launch: False

    @contextlib.contextmanager
    def on_device(self, index):
        before, self.device = self.device, index
        try:
            yield
        finally:
            self.device = before

    def launch(self, function, programs, threads, stream, parameters):
        try:
            kernel = self.kernels[function]
            kinds = [*kernel.src.signature.values()]
            data = [_read(parameters[n], _NUMBERS.get(kind, np.uint64)) for n, kind in enumerate(kinds)]
            launch = Launch(kernel, stream or 0, self.device, [value.item() for value in data])
            if self.refuses(launch):
                return _REFUSED
            assert threads == 32 * kernel.metadata.num_warps
            assert all(launch.arguments[n] % 16 == 0 for (n,) in kernel.src.attrs), "a misaligned argument"
            _interpret(kernel.src.fn.fn, programs, kinds, data)
            self.launches.append(launch)
            return 0
        except BaseException:  # ctypes would ignore it
            traceback.print_exc()
            os._exit(1)


def _read(address, dtype):
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype).copy()


@functools.cache
def _interpreted(fn):
    scope = fn.__globals__ | {"libdevice": interpreter.Libdevice()}
    scope |= {name: value.fn for name, value in scope.items() if name in helpers.SOURCES}
    return triton_interpreter.InterpretedFunction(types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__))


@contextlib.contextmanager
def _interpreting():
    """The interpreter leaves Triton's language patched, and Triton could not compile the next kernel with that."""
    patched = tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base, triton.JITFunction
    before = [dict(vars(home)) for home in patched]
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)
    try:
        with interpreter.like_a_gpu():
            yield
    finally:
        for home, names in zip(patched, before):
            for name in [name for name, value in vars(home).items() if names.get(name, home) is not value]:
                setattr(home, name, names[name]) if name in names else delattr(home, name)


def _interpret(fn, programs, kinds, data):
    types_ = [tl.str_to_ty(kind, None) for kind in kinds]
    arguments = [tl.tensor(triton_interpreter.TensorHandle(value, kind), kind) for value, kind in zip(data, types_)]
    with _interpreting():
        _interpreted(fn)[programs, 1, 1](*arguments)


def _poisoned(shape, strides, dtype):
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    tensor.untyped_storage().fill_(255)
    return tensor


def _at_once(build, *args):
    """Triton cannot compile on one thread while it interprets on another."""
    (future := Future()).set_result(build(*args))
    return future


@functools.cache
def install():
    """Return the Driver. Triton's cache is moved, since what Triton builds there is linked to the stub."""
    driver = Driver()
    driver.folder = folder = tempfile.TemporaryDirectory()
    library, headers = f"{folder.name}/libcuda.so.1", Path(triton.__file__).parent / "backends/nvidia/include"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", Path(__file__).with_suffix(".c")]
    subprocess.run([*command, "-o", library], check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=folder.name, TRITON_CACHE_DIR=folder.name)
    driver.callback = _OnLaunch(driver.launch)
    hook = _POINTER.in_dll(ctypes.CDLL(library, ctypes.RTLD_GLOBAL), "on_launch")
    hook.value = ctypes.cast(driver.callback, _POINTER).value

    sys.setdlopenflags(os.RTLD_LAZY)  # the stub lacks the functions that no launch calls
    real = CudaDriver()
    real.get_current_device, real.get_current_stream = lambda: 0, lambda device: driver.stream
    real.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(real)

    def load(kernel, init_handles=CompiledKernel._init_handles):
        init_handles(kernel)
        driver.kernels[kernel.function] = kernel

    CompiledKernel._init_handles = load
    cuda.current_device, cuda.current_stream = lambda: driver.device, lambda index: driver.stream
    cuda.on_device, cuda.empty_strided = driver.on_device, _poisoned
    background.Build = _at_once
    TritonExecutor.obstacle = lambda self, device, planning: None
    return driver
