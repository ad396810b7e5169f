"""Runs a claimed op with the first executor that agrees with torch, and with torch if none does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.errors import summary
from jitcore.executors.common.comparison import OpBounds, compare, nudge_input
from jitcore.executors.common.fallback import FallbackChain
from jitcore.executors.common.foreign import ResultChecker, fits, read_only
from jitcore.executors.common.lru_cache import LruCache
from jitcore.executors.protocol import Claim
from jitcore.ir import sizes
from jitcore.ir.checks import conform
from jitcore.ir.trace import Location, symbols_in
from jitcore.ir.values import Proxy, map_leaves

# Takes only the tensors among an op's arguments, and returns the op's results.
TensorFunction = Callable[..., Any]


class Offer(NamedTuple):
    """A claim that has accepted a call, with the name of its executor and the function that runs the call."""

    executor: str
    claim: Claim
    run: TensorFunction


@dataclass(frozen=True)
class Site:
    """One call of an op, or the backward of that call, with the offers to run it."""

    label: str
    location: Location | None
    offers: tuple[Offer, ...]
    reference: TensorFunction  # runs the call with torch
    autocast: tuple[torch.dtype, ...] = ()  # the dtypes in which autocast may make it compute

    def bypass_message(self, executor: str, problem: str) -> str:
        """Return the warning that says why an executor does not run this call."""
        return f"the {executor} executor is bypassed for {self.label} (from {self.location}): {problem}"


# Returns the Site for an op's tensors and the values of its dynamic numbers.
SiteFor = Callable[[Sequence[Proxy], Sequence[Any]], Site]


def _present(results: Sequence[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]


class Claimed:
    """The callable that a trace calls in place of a claimed op. It takes the op's tensors.

    Each claim's first call is compared with torch. A claim that is wrong or that raises is dropped for good.
    """

    def __init__(self, site: Site, inputs: Sequence[Proxy], outputs: Sequence[Proxy]) -> None:
        self.site, self.inputs, self.outputs = site, inputs, outputs
        self.chain = FallbackChain(site.offers, lambda offer: offer.claim)
        self.verified: dict[int, ResultChecker] = {}  # by the id of each claim that has agreed with torch

    @property
    def executor(self) -> str:
        """The name of the executor that the next call will try first."""
        return next((offer.executor for offer in self.chain.remaining()), "torch")

    def __call__(self, *tensors: Any) -> tuple[Tensor, ...]:
        # The claim's check accepted the proxies' layouts. A fake kernel may have predicted those wrongly.
        inputs = [conform(tensor, proxy.dtype, *proxy.layout) for tensor, proxy in zip(tensors, self.inputs)]
        results = None
        for offer in self.chain.remaining():
            try:
                if (checker := self.verified.get(id(offer.claim))) is None:
                    if (checker := self._verify_if_possible(offer.run, inputs)) is None:
                        break
                    self.verified[id(offer.claim)] = checker
                return checker(offer.run(*inputs), inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                results = self._by_torch(inputs)  # raises if the fault is in the arguments and not in the executor
                self.chain.drop(offer, partial(self.site.bypass_message, offer.executor, summary(error)), stacklevel=2)
        return results or self._by_torch(inputs)

    def reference(self, *tensors: Any) -> tuple[Tensor, ...]:
        """Make the same call with torch, and not with any executor."""
        return self._by_torch(tensors)

    def _by_torch(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run the op with torch, and return its results in the layouts of the output proxies."""
        results = self.site.reference(*inputs)
        # A fake kernel may promise a result that the real one leaves out or leaves empty, and that nothing relies on.
        fitting = [n for n, (result, proxy) in enumerate(zip(results, self.outputs)) if fits(result, proxy)]
        laid_out = ResultChecker([self.outputs[n] for n in fitting])([results[n] for n in fitting], inputs)
        return tuple((dict(enumerate(results)) | dict(zip(fitting, laid_out))).values())

    def _verify_if_possible(self, run: TensorFunction, inputs: Sequence[Tensor]) -> ResultChecker | None:
        """Verify a claim, or return None if memory is short or a CUDA graph's capture forbids waiting."""
        with suppress(torch.OutOfMemoryError):
            return None if _torch.is_capturing() else self._verify(run, inputs)
        return None

    def _verify(self, run: TensorFunction, inputs: Sequence[Tensor]) -> ResultChecker:
        """Compare one call of `run` with torch, and return the checker for its later results. Raise if it is wrong."""
        want = self._by_torch(inputs)
        checker = ResultChecker([None if tensor is None else proxy for tensor, proxy in zip(want, self.outputs)])
        with read_only(inputs):
            got = _present(checker(run(*inputs), inputs))
        bounds = OpBounds([*(tensor.dtype for tensor in (*inputs, *got)), *self.site.autocast])
        compare(got, _present(want), self._nudged_results(inputs), bounds)
        return checker

    def _nudged_results(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield torch's results for several rounding-sized changes to the inputs."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(OpBounds.TRIALS):
            try:
                results = self._by_torch([nudge_input(tensor, generator) for tensor in inputs])
            except RuntimeError:  # the nudge left the op's domain
                continue
            yield _present(results)


class ClaimedBySize(Claimed):
    """A Claimed for an op with symbols. It takes the op's tensors and then the values of the symbols.

    The claims' checks run again for each new set of values, but a claim that fails is dropped for all of them.
    """

    def __init__(
        self, site_for: SiteFor, inputs: Sequence[Proxy], outputs: Sequence[Proxy], numbers: Sequence[Any]
    ) -> None:
        self._site_for, self._symbolic = site_for, (tuple(inputs), tuple(outputs), tuple(numbers))
        self.symbols = symbols_in((), self._symbolic)
        self._by_values: LruCache[Claimed] = LruCache()
        # Verified claims are kept by layouts, so that a new number alone needs no new comparison with torch.
        self._by_layouts: LruCache[dict[int, ResultChecker]] = LruCache()
        inputs, outputs, numbers = self._concrete(sizes.hints(self.symbols))
        super().__init__(site_for(inputs, numbers), inputs, outputs)

    def _concrete(self, values: Sequence[Any]) -> Any:
        """Return the op's inputs, outputs and numbers with each symbol replaced by its value."""
        number = partial(sizes.evaluate, values=dict(zip(self.symbols, values)))

        def concrete(leaf: Any) -> Any:
            if not isinstance(leaf, Proxy):
                return number(leaf)
            shape, strides, offset = map_leaves(number, (*leaf.layout, leaf.offset))
            return replace(leaf, shape=shape, strides=strides, offset=offset)

        return map_leaves(concrete, self._symbolic)

    def _specialize(self, values: Sequence[Any]) -> Claimed:
        """Return the Claimed for these values of the symbols."""
        inputs, outputs, numbers = self._concrete(values)
        claimed = Claimed(self._site_for(inputs, numbers), inputs, outputs)
        claimed.chain.share_failures(self.chain)
        claimed.verified = self._by_layouts.get(tuple(proxy.layout for proxy in (*inputs, *outputs)), dict)
        return claimed

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, values = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        return self._by_values.get(repr(values), partial(self._specialize, values))(*tensors)

    def reference(self, *arguments: Any) -> tuple[Tensor, ...]:
        return self._specialize(arguments[len(self.inputs) :]).reference(*arguments[: len(self.inputs)])
