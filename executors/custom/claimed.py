"""Runs a claimed op with the first executor that gets it right, and with torch if none does."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.errors import KernelWarning, summary
from jitcore.executors.common.first_launch import Mismatch
from jitcore.executors.common.foreign import Results, fits, read_only
from jitcore.executors.common.recent import Recent
from jitcore.executors.protocol import Claim
from jitcore.ir import prims, sizes
from jitcore.ir.checks import conform
from jitcore.ir.trace import Location, symbols_in
from jitcore.ir.values import Proxy, map_leaves

# From the tensors among an op's arguments to its results.
Flat = Callable[..., Any]

# Relative to an element's size plus the typical size in its tensor. Only the op's result is known, and not how the
# executor goes about it, so these are wider than the few units in the last place that a fused region is allowed.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
_TRIALS, _SPREADS = 8, 4


class Offer(NamedTuple):
    executor: str
    claim: Claim
    run: Flat


@dataclass(frozen=True)
class Site:
    """One call of an op, or its backward, and who offers to run it."""

    label: str
    location: Location | None
    offers: tuple[Offer, ...]
    reference: Flat
    autocast: tuple[torch.dtype, ...] = ()

    def warn(self, executor: str, problem: str) -> None:
        warnings.warn(
            f"the {executor} executor is bypassed for {self.label} (from {self.location}): {problem}",
            KernelWarning,
            stacklevel=3,
        )


# The site for some tensors, and for the values of the op's numbers that change between calls.
SiteFor = Callable[[Sequence[Proxy], Sequence[Any]], Site]


def _nudged(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """The tensor as some honest rounding might have left it."""
    if tensor.dtype not in prims.FLOATS:
        return tensor
    signs = torch.randint(2, tensor.shape, generator=generator, dtype=torch.int8, device="cpu").to(tensor.device)
    step = torch.finfo(tensor.dtype).eps * (1 if tensor.dtype in prims.HALVES else 16)
    moved = tensor + tensor * step * (2 * signs - 1)
    return torch.where(moved.isfinite(), moved, tensor)


def _present(results: Sequence[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _differs(got: Tensor, want: Tensor, tolerance: float) -> Tensor:
    if not (want.is_floating_point() or want.is_complex()):
        return got != want
    magnitudes = _wide(want).abs()
    typical = float(magnitudes[magnitudes.isfinite()].median().nan_to_num())
    floor = tolerance * typical + torch.finfo(want.dtype).tiny
    return ~torch.isclose(_wide(got), _wide(want), rtol=tolerance, atol=floor, equal_nan=True)


class Claimed:
    """What the trace calls for a claimed op."""

    def __init__(self, site: Site, inputs: Sequence[Proxy], outputs: Sequence[Proxy]) -> None:
        self.site, self.inputs, self.outputs = site, inputs, outputs
        # Both go by the id of a claim.
        self.failed: set[int] = set()
        self.verified: dict[int, Results] = {}

    @property
    def executor(self) -> str:
        return next((offer.executor for offer in self.site.offers if id(offer.claim) not in self.failed), "torch")

    def __call__(self, *tensors: Any) -> tuple[Tensor, ...]:
        # The executor's check agreed to these layouts, for which there may be only a fake kernel's word.
        inputs = [conform(tensor, proxy.dtype, *proxy.layout) for tensor, proxy in zip(tensors, self.inputs)]
        results = None
        for name, claim, run in self.site.offers:
            if id(claim) in self.failed:
                continue
            try:
                if (fitted := self.verified.get(id(claim))) is None:
                    if (fitted := self._verify_if_possible(run, inputs)) is None:
                        break
                    self.verified[id(claim)] = fitted
                return fitted(run(*inputs), inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                results = self._by_torch(inputs)  # raises if the fault is in the arguments and not in the executor
                self.failed.add(id(claim))
                self.site.warn(name, summary(error))
        return results or self._by_torch(inputs)

    def _by_torch(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = self.site.reference(*inputs)
        # A fake kernel may promise a result that the real one leaves out or leaves empty, and that nothing relies on.
        fitting = [n for n, (result, proxy) in enumerate(zip(results, self.outputs)) if fits(result, proxy)]
        laid_out = Results([self.outputs[n] for n in fitting])([results[n] for n in fitting], inputs)
        return tuple((dict(enumerate(results)) | dict(zip(fitting, laid_out))).values())

    def _verify_if_possible(self, run: Flat, inputs: Sequence[Tensor]) -> Results | None:
        """Return None to leave this call to torch, if there is no memory to compare or a capture forbids waiting."""
        with suppress(torch.OutOfMemoryError):
            return None if _torch.is_capturing() else self._verify(run, inputs)
        return None

    def _verify(self, run: Flat, inputs: Sequence[Tensor]) -> Results:
        want = self._by_torch(inputs)
        results = Results([None if tensor is None else proxy for tensor, proxy in zip(want, self.outputs)])
        with read_only(inputs):
            got = results(run(*inputs), inputs)
        self._compare(_present(got), _present(want), inputs)
        return results

    def _compare(self, got: Sequence[Tensor], want: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Where an element is off, see whether rounding-sized changes to the inputs move torch's own result as far."""
        dtypes = [*(t.dtype for t in (*inputs, *got)), *self.site.autocast]
        real = [dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
        tolerance = max((_TOLERANCES.get(dtype) or 2 * torch.finfo(dtype).eps for dtype in real), default=0.0)
        generator = torch.Generator().manual_seed(0)
        wrong = [_differs(ours, exact, tolerance) for ours, exact in zip(got, want)]
        for _ in range(_TRIALS):
            if not any(mask.any() for mask in wrong):
                return
            try:
                nudged = _present(self._by_torch([_nudged(tensor, generator) for tensor in inputs]))
            except RuntimeError:  # the nudge left the op's domain
                continue
            for n, tensors in enumerate(zip(got, want, nudged)):
                ours, exact, moved = map(_wide, tensors)
                if exact.is_floating_point() or exact.is_complex():
                    reach = (moved - exact).abs()
                    wrong[n] = wrong[n] & ~(reach.isfinite() & ((ours - exact).abs() <= _SPREADS * reach))
                else:
                    wrong[n] = wrong[n] & (ours != moved)
        for mask, ours, exact in zip(wrong, got, want):
            if mask.any():
                raise Mismatch(
                    f"{int(mask.sum())} elements differ from torch's, such as {ours[mask][0]} for {exact[mask][0]}"
                )


class ClaimedBySize(Claimed):
    """For an op with symbols, whose values follow its tensors. The checks are asked anew for each set of values."""

    def __init__(
        self, site_for: SiteFor, inputs: Sequence[Proxy], outputs: Sequence[Proxy], numbers: Sequence[Any]
    ) -> None:
        self._site_for, self._symbolic = site_for, (tuple(inputs), tuple(outputs), tuple(numbers))
        self.symbols = symbols_in((), self._symbolic)
        self._by_values: Recent[Claimed] = Recent()
        self._by_layouts: Recent[dict[int, Results]] = Recent()  # a new number alone calls for no new comparison
        inputs, outputs, numbers = self._concrete(sizes.hints(self.symbols))
        super().__init__(site_for(inputs, numbers), inputs, outputs)

    def _concrete(self, values: Sequence[Any]) -> Any:
        number = partial(sizes.evaluate, values=dict(zip(self.symbols, values)))

        def concrete(leaf: Any) -> Any:
            if not isinstance(leaf, Proxy):
                return number(leaf)
            shape, strides, offset = map_leaves(number, (*leaf.layout, leaf.offset))
            return replace(leaf, shape=shape, strides=strides, offset=offset)

        return map_leaves(concrete, self._symbolic)

    def _specialise(self, values: Sequence[Any]) -> Claimed:
        inputs, outputs, numbers = self._concrete(values)
        claimed = Claimed(self._site_for(inputs, numbers), inputs, outputs)
        claimed.failed = self.failed
        claimed.verified = self._by_layouts.get(tuple(proxy.layout for proxy in (*inputs, *outputs)), dict)
        return claimed

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, values = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        return self._by_values.get(repr(values), partial(self._specialise, values))(*tensors)
