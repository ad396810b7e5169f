"""Runs a call in eager and compiled from the same state, with its backward, and compares all that the two leave."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._process import warnings_collected
from jitcore._torch import modules
from jitcore.errors import KernelWarning, TraceError, summary
from jitcore.inspection import owners
from jitcore.inspection.checking import stages
from jitcore.inspection.checking.differences import Values, differences
from jitcore.inspection.checking.snapshots import SeenTensor, Snapshot
from jitcore.ir import traits
from jitcore.runtime import routing

_MAX_CALLS = 10  # in which to reach one that records nothing
_MAX_LISTED = 5
_BACKWARD_ERROR = "the error of the backward"
_NO_NODE = (
    "No kernel or pass differs when it runs alone. That leaves what was recorded (a lookaside, a guard, a side "
    "effect), a derivative, and CUDA graphs."
)


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `check`. It is true if compiled code ran and matched eager, and it prints as a text."""

    matches: bool
    text: str

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        return self.text


class _Call:
    """A call that can be repeated from the state that it was made in."""

    def __init__(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._f, self._args, self._kwargs = f, args, kwargs
        self._roots = {f"args[{n}]": arg for n, arg in enumerate(args)} | kwargs
        self._roots[getattr(f, "__name__", type(f).__name__)] = f
        self.start = Snapshot(self._roots)
        self._tracked = {path: tensor for path, tensor in self.start.tensors.items() if tensor.requires_grad}
        self.with_history = {path: tensor for path, tensor in self._tracked.items() if tensor.grad_fn}

    def run(self) -> Values:
        """Make the call and its backward, and return the result, the gradients and the state that they leave."""
        with _torch.without_modes():
            self.start.restore()
        result = self._f(*self._args, **self._kwargs)
        with _torch.without_modes():
            results = Snapshot({"result": result})
        gradients = self._gradients([tensor for tensor in results.tensors.values() if tensor.grad_fn])
        with _torch.without_modes():
            return results.values | Snapshot(gradients | self._roots).values

    def run_in_eager(self) -> Values:
        with routing.in_eager():
            return self.run()

    def _gradients(self, outputs: list[Tensor]) -> dict[str, Any]:
        """Return the gradients for random cotangents that are the same in every run."""
        if not outputs or not self._tracked:
            return {}
        with _torch.without_modes():
            generator = torch.Generator().manual_seed(0)
            drawn = [torch.randn(out.shape, generator=generator, device="cpu") for out in outputs]
            cotangents = [torch.empty_like(out).copy_(values) for out, values in zip(outputs, drawn)]
        inputs, keeps_graph = list(self._tracked.values()), bool(self.with_history)
        try:
            found = torch.autograd.grad(outputs, inputs, cotangents, retain_graph=keeps_graph, allow_unused=True)
        except RuntimeError as error:  # as when the call has made its own backward, and so freed the graph
            return {_BACKWARD_ERROR: summary(error)}
        return {_BACKWARD_ERROR: None} | {f"the gradient of {path}": g for path, g in zip(self._tracked, found)}


class _KeepingHistories(_torch.TorchDispatchMode):
    """A dispatch mode that refuses a write to some tensors, since the history that it adds could not be removed."""

    supports_higher_order_operators = True

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._paths = {_torch.storage_id(tensor): path for path, tensor in tensors.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in traits.written_arguments(func, args, kwargs or {}):
            if not tensor.is_leaf and (path := self._paths.get(_torch.storage_id(tensor))):
                raise ValueError(f"check cannot undo a write to {path}, which has a history; detach it first")
        return func(*args, **kwargs or {})


def _counts(f: Any) -> tuple[int, int]:
    caches = owners.caches(f)
    return sum(c.hits for c in caches), sum(c.misses for c in caches)


def _run_compiled(f: Any, call: _Call) -> tuple[Values, list[str]]:
    """Make the call until it records nothing. Return its values, and what kept it from running as it was compiled."""
    with warnings_collected(KernelWarning) as caught:
        for attempt in range(_MAX_CALLS):
            before, values = _counts(f), call.run()
            hits, misses = (now - then for now, then in zip(_counts(f), before))
            for cache in owners.caches(f):
                cache.compiler.wait()
            # The first hit checks and tunes the kernels, and the second captures CUDA graphs.
            if attempt >= 3 and not misses:
                break
    problems = [f"KernelWarning: {each.message}" for each in caught if each.category is KernelWarning]
    if misses or not (hits or any(cache.last for cache in owners.caches(f))):
        problems.append("No compiled code served the call; see explain.")
    return values, problems


def _listed(found: dict[str, str]) -> list[str]:
    lines = [f"  {modules.dotted(path)}: {text}" for path, text in found.items()]
    return lines if len(lines) <= _MAX_LISTED else [*lines[:_MAX_LISTED], f"  and {len(lines) - _MAX_LISTED} more"]


def _locate(f: Any, call: _Call) -> str:
    if sys.getprofile():
        return "The first difference cannot be located while a profiler is running."
    caches = owners.caches(f)
    with stages.watching([entry for cache in caches for entry in (*cache.entries, *cache.last_segments)]) as calls:
        call.run()
    note = "\nWith fast_random, its random numbers are not eager's." * any(c.options.fast_random for c in caches)
    return (stages.locate(calls) or _NO_NODE) + note


def _judge(f: Any, call: _Call, name: str) -> Verdict:
    if call.with_history:
        with _KeepingHistories(call.with_history):
            call.run_in_eager()
    expected = call.run_in_eager()
    unsteady = differences(call.run_in_eager(), expected)  # such as times
    if results := [p for p in unsteady if p.startswith("result") and isinstance(expected[p], SeenTensor)]:
        reason = f"{results[0]} differs between two eager calls. It depends on state that cannot be put back"
        return Verdict(False, f"{name} cannot be checked: {reason}, such as an iterator or a file.")
    has_gradients = expected.get(_BACKWARD_ERROR, "") is None
    left_out = {*unsteady} if has_gradients else {*unsteady, _BACKWARD_ERROR}
    expected = {path: value for path, value in expected.items() if path not in left_out}
    try:
        got, problems = _run_compiled(f, call)
    except TraceError:
        raise
    except Exception as error:
        return Verdict(False, f"{name} differs from eager, which does not raise {summary(error)}")
    if found := differences(got, expected, call.run_in_eager):
        return Verdict(False, "\n".join([f"{name} differs from eager:", *_listed(found), _locate(f, call), *problems]))
    if problems:
        return Verdict(False, "\n".join([f"{name} gives eager's results, but not as it was compiled.", *problems]))
    return Verdict(True, f"{name} matches eager in its result{', its gradients' * has_gradients} and its effects.")


def check(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
    """Compare a call of the jitted `f` with eager, and put the state back as it was."""
    call = _Call(f, args, kwargs)
    try:
        return _judge(f, call, getattr(f, "__qualname__", type(f).__name__))
    finally:
        call.start.restore()
