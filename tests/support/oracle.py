"""Eager PyTorch as the oracle.

A program is a generator that takes `jit` and yields observations: any nesting of tensors and Python values. It runs
twice from one seed, once with `jit` as the identity. Tensors must agree in values, dtype, shape, strides,
`requires_grad`, and in which tensors of one observation share memory.
"""

import ast
import math
import random
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import kernel_watch
import numpy as np
import torch

import jitcore

# Kernel tests run on the GPU if there is one, and else in Triton's interpreter.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
CASES = []


def case(program=None, *, may_fall_back=False):
    """Register a program. Unless `may_fall_back`, it must compile whole and hit the cache."""
    if program is None:
        return lambda program: case(program, may_fall_back=may_fall_back)
    program.may_fall_back = may_fall_back
    CASES.append(program)
    return program


def raised(call):
    """The builtin class of the exception that `call` raises, as an observation."""
    try:
        call()
    except (jitcore.TraceError, jitcore.KernelWarning):
        raise
    except Exception as error:
        return next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins")
    return "nothing raised"


def snapshot(observation, exact_strides=False):
    """{path: (facts, values)} for each leaf of an observation."""
    flat, owners = {}, {}

    def walk(path, value):
        if isinstance(value, torch.Tensor):
            facts = {"type": type(value).__name__, "dtype": value.dtype, "shape": tuple(value.shape)}
            facts["requires_grad"] = value.requires_grad
            if value.layout is torch.strided and value.numel():
                facts["strides"] = [s if n > 1 or exact_strides else "*" for n, s in zip(value.shape, value.stride())]
                if type(value) in (torch.Tensor, torch.nn.Parameter) and not value._is_zerotensor():
                    owner, offset = owners.setdefault(
                        value.untyped_storage().data_ptr(), (path, value.storage_offset())
                    )
                    facts["shares memory with"] = owner, value.storage_offset() - offset
            flat[path] = facts, (value if value.layout is torch.strided else value.to_dense()).detach().clone()
            return
        if isinstance(value, Mapping):
            children = list(value.items())
        elif isinstance(value, (list, tuple)):
            children = list(enumerate(value))
        elif is_dataclass(value) and not isinstance(value, type):
            children = [(field.name, getattr(value, field.name)) for field in fields(value)]
        else:
            flat[path] = type(value).__name__, repr(value) if isinstance(value, torch.nn.Module) else value
            return
        flat[path] = type(value).__name__, [key for key, _ in children]
        for key, child in children:
            walk(f"{path}[{key!r}]", child)

    walk("", observation)
    return flat


def assert_same(expected, got, where=""):
    for path, (facts, want) in expected.items():
        assert path in got, f"{where}{path} is missing"
        assert got[path][0] == facts, f"{where}{path}: eager {facts}, compiled {got[path][0]}"
        have = got[path][1]
        if isinstance(want, torch.Tensor):
            tolerance = TOLERANCE.get(want.real.dtype, 0.0)
            label = f"{where}{path}: {{}}".format
            torch.testing.assert_close(have, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=label)
        elif isinstance(want, float):
            close = repr(want) == repr(have) or math.isclose(want, have, rel_tol=1e-4, abs_tol=1e-6)
            assert close, f"{where}{path}: eager {want!r}, compiled {have!r}"
        else:
            assert have == want, f"{where}{path}: eager {want!r}, compiled {have!r}"


def observe(program, jit, exact_strides=False):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return [snapshot(observation, exact_strides) for observation in program(jit)]


def assert_binds_names_once(trace):
    for function in ast.parse(str(trace)).body:
        names = Counter(node.arg for node in ast.walk(function) if isinstance(node, ast.arg))
        names.update(n.id for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        assert not [name for name, count in names.items() if count > 1 and name != "_"], function.name


def check(program, executor="torch", *, may_fall_back=False, exact_strides=False):
    """Assert that a program observes the same under an executor as in eager. Returns what it jitted."""
    expected = observe(program, lambda fn: fn, exact_strides)
    assert expected, "the program observes nothing"
    jitted, launches = [], len(kernel_watch.LAUNCHES)

    def jit(fn):
        jitted.append(jitcore.jit(fn, executors=[executor], strict=not may_fall_back))
        return jitted[-1]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jitcore.FallbackWarning)
        got = observe(program, jit, exact_strides)
    assert len(got) == len(expected)
    for step, pair in enumerate(zip(expected, got)):
        assert_same(*pair, f"observation {step}")
    assert (fault := kernel_watch.new_fault(launches)) is None, fault
    if not may_fall_back:
        hits, misses, fallbacks = map(sum, zip(*map(jitcore.cache_info, jitted)))
        assert hits and 2 * hits >= misses and not fallbacks, "\n".join(map(jitcore.explain, jitted))
        for fn in jitted:
            for trace in (*jitcore.last_traces(fn), *jitcore.last_backward_traces(fn)):
                assert_binds_names_once(trace)
    return jitted


def calling(fn, make_args, calls=3, gradients_apart=False):
    """A program that calls `fn` on new arguments each time, and differentiates whatever can be.

    `make_args` may also be a list, with a function for each call. With `gradients_apart`, each gradient is an
    observation of its own, so that it does not matter whether two of them share memory.
    """

    def program(jit):
        f = jit(fn)
        for make in make_args if isinstance(make_args, list) else [make_args] * calls:
            args = make()
            out = f(*args)
            yield args, out
            results, inputs = ([t for t in tensors_in(tree) if t.requires_grad] for tree in (out, args))
            if results and inputs:
                cotangents = [torch.randn(t.shape, dtype=t.dtype, device=t.device) for t in results]
                grads = torch.autograd.grad(results, inputs, cotangents, allow_unused=True)
                yield from grads if gradients_apart else [grads]
                yield args, out  # the backward must not have written over them

    return program


def tensors_in(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def kernels(f):
    """Return two dicts from a kernel's name to its source, for the last call's forward and for its backward."""
    return tuple(
        traces[-1].kernels if traces else {} for traces in (jitcore.last_traces(f), jitcore.last_backward_traces(f))
    )
