"""Holds what one call of a fragment has saved, and computes the fragment's gradients from it.

In this folder a *position* counts among all of a fragment's inputs or outputs, an *index* among its differentiable
ones, and a *slot* among its saved values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from functools import partial, reduce
from itertools import compress
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._process import cached_property
from jitcore.compiler.fragment import Backward, CompiledFragment
from jitcore.ir import wrapping
from jitcore.ir.values import Proxy, Storage, storages_of
from jitcore.lowering.tape import Wanted
from jitcore.runtime import rng
from jitcore.runtime.backward.links import LinkSpec, make_links
from jitcore.runtime.backward.rerun import GradientObservers, Grads, Rerun, Rerunner

FREED = (
    "Trying to backward through the graph a second time, but the saved tensors of a jitted call have been freed. "
    "Specify retain_graph=True if you need to backward through the graph a second time."
)
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation: {}"
_NOT_NEEDED_BY_EAGER = (
    ". Eager would not have needed it, but the fused backward recomputes from it. "
    "Later calls of this jitted function will not; repeat the step."
)

Batch = dict[int, Tensor | None]  # gradients, by the index of the input
_Versions = dict[int, tuple[Tensor, int]]


class _Streaming(NamedTuple):
    """A compiled backward that has been called, and that runs as its generator is advanced."""

    running: Generator[Batch, None, Grads]
    backward: Backward


class BackwardSpec:
    """The facts about one fragment's backward that are the same in every call."""

    def __init__(
        self, compiled: CompiledFragment, copied: Sequence[int], on_overwritten_input: Callable[[], None]
    ) -> None:
        """Analyse a fragment. `copied` are the positions of the inputs that each call copies before the fragment runs.

        `on_overwritten_input` is called if the backward finds an input overwritten that eager would not have needed.
        """
        assert compiled.tape
        self.compiled, self.tape, self.copied = compiled, compiled.tape, copied
        self.on_overwritten_input = on_overwritten_input
        self.default_cotangents = self.tape.default_cotangents
        fragment = compiled.fragment
        self.differentiable_inputs = [fragment.source.inputs.index(proxy) for proxy in self.tape.inputs]
        self.differentiable_outputs = [fragment.outputs.index(proxy) for proxy in self.tape.outputs]
        self._find_visible_memory()
        self._relate_outputs()
        self.links = make_links(self.tape, compiled.batches)
        self.all_steps = reduce(or_, self.tape.saving_steps)

    def _find_visible_memory(self) -> None:
        """Find the saved memory that the caller can reach through an input or an output, and so can overwrite."""
        compiled, saved = self.compiled, self.compiled.stages[-1].saved
        self.slots = {proxy: slot for slot, proxy in enumerate(compiled.saved)}
        self.visible = (*compiled.fragment.source.inputs, *compiled.renaming(compiled.fragment.outputs))
        self.visible_storages = [storages_of(compiled.renaming(proxy.plain)) for proxy in self.visible]
        saved_storages = storages_of(saved)
        # These are positions in `visible`.
        self.aliases_of_saved = [n for n, storages in enumerate(self.visible_storages) if storages & saved_storages]
        self.visible_slots = [slot for slot, proxy in enumerate(saved) if proxy in self.visible]

    def _relate_outputs(self) -> None:
        """Find how the differentiable outputs depend on one another."""
        upstream, saved_by_eager = self.tape.parent_outputs, storages_of(self.compiled.fragment.forward.saved)
        # The outputs that other outputs were computed from.
        self.upstream_outputs = sorted({index for indices in upstream for index in indices})
        # The outputs that a double backward can pass through, on its way back from the first backward's formulas.
        self.revisited_outputs = [
            index
            for index, proxy in enumerate(self.tape.outputs)
            if index in self.upstream_outputs or proxy.storages & saved_by_eager
        ]

    @cached_property
    def links_in_order(self) -> list[LinkSpec]:
        """A link for each input, so that hooks are called in the order in which eager calls them."""
        return make_links(self.tape, ([index] for index in self.tape.arrival))

    def steps_run(self, grads: Grads, wanted: Wanted) -> int:
        """Return a bit for each of eager's backward nodes that saves tensors, and that a backward pass would run."""
        steps = reduce(or_, (reach for reach, grad in zip(self.tape.saving_steps, grads) if grad is not None))
        return steps if wanted is None else steps & reduce(or_, (self.tape.leading_steps[i] for i in wanted), 0)

    def still_needed(self, freed: int, numbers: Sequence[Any]) -> Collection[Proxy] | None:
        """Return the saved values that a later backward pass may need once eager has freed these steps.

        Return None if that is not known, so that all have to be kept.
        """
        tape, needed = self.tape, set[Proxy]()
        for is_intact in (True, False):
            chosen = [bool(reach & ~freed) and (not reach & freed) is is_intact for reach in tape.saving_steps]
            reached = reduce(or_, compress(tape.saving_steps, chosen), 0)
            wanted = tuple(
                i for i, steps in enumerate(tape.leading_steps) if steps & reached and not steps & reached & freed
            )
            if wanted:
                cotangents = tuple(
                    strides if is_chosen else None for strides, is_chosen in zip(self.default_cotangents, chosen)
                )
                if not (backward := self.compiled.backward_for(cotangents, None if is_intact else wanted, numbers)):
                    return None
                needed.update(backward.held)
        return needed

    @property
    def why_not_rerunnable(self) -> str | None:
        """Return the reason why the forward cannot run again in eager, or None if it can."""
        if self.compiled.communicates:
            return "would repeat its collectives; call the function without jit"
        if self.compiled.draws_in_kernels:
            return "cannot draw the numbers that its kernels drew; use fast_random=False"
        return None

    @cached_property
    def rerunner(self) -> Rerunner:
        if reason := self.why_not_rerunnable:
            raise RuntimeError(f"this backward pass has to run a jitted call again in eager, which {reason}")
        return Rerunner(self.compiled, self.copied)


def _alias_without_history(tensor: Tensor) -> Tensor:
    """Return a tensor with the same memory and version, and no `grad_fn` that could form a cycle with its holder."""
    if tensor.is_leaf and (tensor.requires_grad or type(tensor) is not Tensor):  # a subclass may lack `detach`
        return tensor
    return tensor.detach()


def _alias_with_history(tensor: Tensor) -> Tensor:
    """Return an alias that passes gradients on to a tensor's history. A subclass is returned as it is."""
    return _torch.untied_alias(tensor) if type(tensor) is Tensor else tensor


def _suits_compiled_code(grad: Tensor) -> bool:
    """Return whether a cotangent is an ordinary strided tensor, or a wrapper around such tensors."""
    if wrapping.is_wrapper(grad):
        return all(map(_suits_compiled_code, wrapping.inner_tensors(grad)))
    is_plain = (
        type(grad) in (Tensor, torch.nn.Parameter) and grad.layout is torch.strided and not _torch.has_lazy_bits(grad)
    )
    return is_plain and not _torch.is_transformed(grad)


class BackwardState:
    """What one call of a fragment holds until its backward. All the call's autograd nodes share it."""

    def __init__(
        self,
        spec: BackwardSpec,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        saved: list[Any],
        rng_states: rng.States,
        numbers: Sequence[Any],
    ) -> None:
        self.spec, self.saved, self.rng_states = spec, saved, rng_states
        self.numbers = numbers  # the values of the fragment's symbols
        for slot in spec.visible_slots:
            saved[slot] = saved[slot].detach()  # an output's `grad_fn` will refer to this state
        visible = (*inputs, *outputs)
        # By position in `spec.visible`: an alias of the tensor, and its version after the forward.
        self.versions = {
            n: (_alias_without_history(visible[n]), _torch.version(visible[n]))
            for n in (*range(len(inputs)), *spec.aliases_of_saved)
        }
        # Only a rerun needs these.
        self.inputs = [self.versions[n][0] if t.is_leaf else _alias_with_history(t) for n, t in enumerate(inputs)]
        self.observers: dict[int, GradientObservers] = {}
        self._freed_steps = 0  # a bit for each of eager's backward nodes that would have freed its saved tensors
        self._graph_task, self._was_observed = -1, False  # the last answer of `_is_observed`, and for which pass
        self._rerun: Rerun | None = None

    def gradients(self, grads: Grads, wanted: Wanted, *, is_last: bool = True) -> Iterator[Batch]:
        """Start a backward, given the gradients of the differentiable outputs. Return its results, batch by batch.

        Unless this `is_last`, the running pass will start another, so nothing is freed yet.
        """
        versions = self.versions
        result = self.backward(grads, wanted, is_last)
        return self._streamed(*result, versions) if type(result) is _Streaming else iter([dict(enumerate(result))])

    def _streamed(
        self, running: Generator[Batch, None, Grads], backward: Backward, versions: _Versions
    ) -> Iterator[Batch]:
        """Yield the batches of a backward that streams. Between two of them, hooks may have written to its inputs."""
        delivered: set[int] = set()
        for reads in (set(), *backward.reads_after_yields):
            self._check_versions(reads, versions)
            try:
                with _torch.below_autograd():
                    batch = next(running)
            except StopIteration as end:
                batch = {index: gradient for index, gradient in enumerate(end.value) if index not in delivered}
            delivered.update(batch)
            yield batch

    def backward(self, grads: Grads, wanted: Wanted, is_last: bool = True) -> Any:
        """Return the gradients of the differentiable inputs, or a `_Streaming` if they come in several batches.

        They come from a compiled backward if one can serve, and otherwise from a rerun.
        """
        spec, compiled = self.spec, self.spec.compiled
        present = [grad for grad in grads if grad is not None]
        if not present or wanted == ():
            return [None] * len(spec.differentiable_inputs)
        wanted = None if wanted is None or len(wanted) == len(spec.differentiable_inputs) else wanted
        if (steps := spec.steps_run(grads, wanted)) & self._freed_steps:
            raise RuntimeError(FREED)

        is_observed = self._is_observed()
        backward, cotangents = None, present
        if not is_observed and self._suits_compiled_backward(present, steps):
            backward, cotangents = compiled.backward_for_tensors(grads, wanted, self.numbers)
        if backward is None or (_torch.any_autocast() and self._needs_rerun_for_autocast(backward)):
            return self._from_rerun(grads, wanted, is_observed, steps if is_last else 0)
        return self._run_compiled(backward, cotangents, steps if is_last else 0)

    def _suits_compiled_backward(self, cotangents: list[Tensor], steps: int) -> bool:
        creates_graph = torch.is_grad_enabled() and (steps or any(grad.requires_grad for grad in cotangents))
        seeks_nan = torch.is_anomaly_enabled() and self._needs_rerun_for_anomalies()
        return not (creates_graph or seeks_nan) and all(map(_suits_compiled_code, cotangents))

    def _run_compiled(self, backward: Backward, cotangents: Sequence[Tensor], steps: int) -> Any:
        """Call a compiled backward, and free `steps`."""
        slots = self.spec.slots
        boxed: list[Any] = [*(self.saved[slots[proxy]] if self.saved else None for proxy in backward.held), *cotangents]
        if self._freed_steps and any(tensor is None for tensor in boxed):
            raise RuntimeError(FREED)
        self._check_versions(backward.held_storages, self.versions)
        self.spec.compiled.last_backward = backward
        self._free_saved(steps)
        with _torch.below_autograd():
            for position in backward.overwritten if self.saved else ():  # a later pass may need them
                boxed[position] = boxed[position].clone()
            result = backward.run(boxed, *self.numbers)
        return _Streaming(result, backward) if backward.reads_after_yields else result

    def _from_rerun(self, grads: Grads, wanted: Wanted, is_observed: bool, steps: int) -> Grads:
        """Return the gradients from eager's own graph, and free `steps`."""
        spec = self.spec
        indices = range(len(spec.differentiable_inputs)) if wanted is None else wanted
        positions = [spec.differentiable_inputs[index] for index in indices]
        found = self._get_rerun().input_gradients(grads, positions, spec.upstream_outputs if is_observed else ())
        self._rerun = None
        self._free_saved(steps)
        return [*map(dict(zip(indices, found)).get, range(len(spec.differentiable_inputs)))]

    def _needs_rerun_for_anomalies(self) -> bool:
        """Return whether anomaly mode has to see the gradient of each op, to name the one that makes a NaN."""
        return _torch.checks_for_nan() and self._can_rerun()

    def upstream_gradients(self, index: int, grad: Tensor | None) -> Grads:
        """Return the gradients that one output passes to the outputs that it was computed from.

        They are None unless the program observes one of them, since the compiled backward covers those paths itself.
        """
        upstream = self.spec.tape.parent_outputs[index]
        if grad is None or not upstream or not self._is_observed():
            return [None] * len(upstream)
        return self._get_rerun().upstream_gradients(index, grad, upstream)

    def _is_observed(self) -> bool:
        """Return whether this backward pass shows the program the gradient of an output that others were computed from.

        A hook shows it, and so do `retain_grad` and the `inputs` of `backward` or `grad`.
        """
        if self.spec.upstream_outputs and self._graph_task != (task := _torch.graph_task()):
            self._graph_task, self._rerun = task, None
            observers = [self.observers[index] for index in self.spec.upstream_outputs]
            alive = [tensor for each in observers if (tensor := each.tensor()) is not None]
            self._was_observed = any(each.hooks for each in observers) or any(tensor.retains_grad for tensor in alive)
            if not self._was_observed and (requested := _torch.requested_gradients()) != []:
                # A GradientEdge, or an output that was since overwritten, can also stand for one of these outputs.
                self._was_observed = requested is None or any(
                    not isinstance(target, Tensor) or any(target is output for output in alive) for target in requested
                )
        return self._was_observed

    def _overwritten(self, positions: Sequence[int]) -> list[int]:
        """Return those of these positions in `spec.visible` whose tensors have been written since the forward."""
        return [n for n in positions if _torch.version(self.versions[n][0]) != self.versions[n][1]]

    def _get_rerun(self) -> Rerun:
        """Return eager's graph for this call. The fragment runs again only once in each backward pass."""
        if self._rerun is None:
            if len(self.inputs) != len(self.spec.compiled.fragment.source.inputs):
                raise RuntimeError(FREED)
            overwritten = self._overwritten(range(len(self.inputs)))
            self._rerun = self.spec.rerunner.run(self.inputs, self.numbers, overwritten, self.rng_states, self.saved)
            if torch.is_grad_enabled():
                self._rerun.connect(self.inputs, self.observers)
            _torch.after_backward_pass(partial(setattr, self, "_rerun", None))  # it may refer to our outputs
        return self._rerun

    def _needs_rerun_for_autocast(self, backward: Backward) -> bool:
        """Return whether autocast would change the result of eager's backward, and a rerun is possible.

        Eager's backward casts its matrix products if it is called under autocast, whatever the forward did.
        """
        return any(map(torch.is_autocast_enabled, backward.float32_products)) and self._can_rerun()

    def _can_rerun(self) -> bool:
        if self.spec.why_not_rerunnable or len(self.inputs) != len(self.spec.compiled.fragment.source.inputs):
            return False
        return not self.spec.rerunner.lost_inputs(self._overwritten(range(len(self.inputs))))

    def _check_versions(self, read: set[Storage], versions: _Versions) -> None:
        """Raise eager's error if one of the storages that a backward is about to `read` has been overwritten."""
        spec = self.spec
        for position in spec.aliases_of_saved if read and versions else ():
            alias, version = versions[position]
            if _torch.version(alias) != version and (storages := spec.visible_storages[position]) & read:
                message = _MODIFIED.format(spec.visible[position].describe())
                is_saved_by_eager = storages & storages_of(spec.compiled.fragment.forward.saved)
                if position < len(spec.compiled.fragment.source.inputs) and not is_saved_by_eager:
                    spec.on_overwritten_input()
                    message += _NOT_NEEDED_BY_EAGER
                raise RuntimeError(message)

    def _free_saved(self, steps: int) -> None:
        """Free what eager would free on running `steps`. Outputs that need none of them can still be differentiated."""
        if _torch.keeps_graph() or not steps:
            return
        self._freed_steps |= steps
        needed = (
            () if self._freed_steps == self.spec.all_steps else self.spec.still_needed(self._freed_steps, self.numbers)
        )
        if needed is not None and not needed:
            self.saved, self.inputs, self.versions = [], [], {}
        elif needed:
            self.saved = [tensor if proxy in needed else None for proxy, tensor in zip(self.spec.slots, self.saved)]
