"""Runs a kernel with the first executor that gets it right."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from jitcore import _torch
from jitcore.errors import KernelWarning, summary
from jitcore.executors.common import first_launch, reproducer
from jitcore.executors.common.foreign import ForeignProgram
from jitcore.executors.common.recent import Recent
from jitcore.executors.protocol import Convention, Executor, Function, Program
from jitcore.executors.torch_eager import evaluate
from jitcore.ir import sizes
from jitcore.ir.trace import specialize_trace
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel.description import Kernel

_MOST_BOUND = 1024  # contexts and sizes for which one kernel's launch is kept ready
# What has agreed with torch in this process, as a kernel's signature and a binary's identity.
_CHECKED: set[tuple[str, Hashable]] = set()


@dataclass(eq=False)
class _Translation:
    """An executor's program for a kernel, or for that kernel at some sizes."""

    executor: Executor
    program: Program
    kernel: Kernel
    taken: tuple[int, ...] | None  # the positions of the arguments that it takes, unless it takes them all

    @cached_property
    def _destinations(self) -> list[tuple[int, Proxy]]:
        """The parts of the inputs that the region writes, each with the position of an input on that storage."""
        region = self.kernel.region
        positions = {proxy.storage: n for n, proxy in enumerate(region.inputs)}
        written = dict.fromkeys(proxy for node in region.nodes for proxy in node.writes)
        return [(positions[proxy.storage], proxy) for proxy in written if proxy.storage in positions]

    def at_risk(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """What a launch could have overwritten by the time that it raises."""
        proxies, symbols = self.kernel.region.inputs, self.kernel.region.symbols
        concrete = partial(sizes.evaluate, values=dict(zip(symbols, inputs[len(proxies) :])))
        windows = []
        for n, part in self._destinations:
            geometry = (*part.layout, part.offset - proxies[n].offset)
            shape, strides, shift = map_leaves(concrete, geometry) if symbols else geometry
            windows.append(inputs[n].as_strided(shape, strides, inputs[n].storage_offset() + shift))
        return windows + [inputs[proxies.index(donor)] for donor in self.kernel.reuse.values() if self.program.reuses]


class _Candidate:
    """An executor, with a translation for each set of values of the symbols that it needs to know."""

    def __init__(self, executor: Executor, kernel: Kernel) -> None:
        self.executor, self.kernel = executor, kernel
        self.translations: Recent[_Translation | None] = Recent()

    @cached_property
    def fixed(self) -> list[int]:
        region = self.kernel.region
        free = self.executor.run_time_symbols(region) if region.symbols else ()
        return [n for n, symbol in enumerate(region.symbols) if symbol not in free]

    def key(self, numbers: Sequence[Any]) -> str:
        return repr([numbers[n] for n in self.fixed])  # tells 0.0 from -0.0

    def specialised(self, numbers: Sequence[Any]) -> Kernel:
        if not self.fixed:
            return self.kernel
        region = self.kernel.region
        return replace(
            self.kernel, region=specialize_trace(region, {region.symbols[n]: numbers[n] for n in self.fixed}), reuse={}
        )

    def translate(self, numbers: Sequence[Any]) -> _Translation | None:
        kernel, whole = self.specialised(numbers), self.kernel.region
        if (found := self.executor.translate(kernel)) is None:
            return None
        program = found if isinstance(found, Program) else ForeignProgram(found, kernel.region)
        count = len(whole.inputs)
        taken = (*range(count), *(count + whole.symbols.index(symbol) for symbol in kernel.region.symbols))
        return _Translation(self.executor, program, kernel, taken if self.fixed else None)


@dataclass(frozen=True)
class Profiled:
    """Marks the context of launches that a profiler is watching."""

    context: Hashable


class _DirectLaunches(dict[Any, tuple[Function, tuple[Any, ...]]]):
    """The results of `Program.bind`, by context and sizes. A lookup raises KeyError while there is none."""

    def __init__(self, bind: Callable[..., Any]) -> None:
        self._bind = bind

    def __missing__(self, key: Any) -> Any:
        if (bound := self._bind(*key) if type(key) is tuple else self._bind(key)) is None:
            raise KeyError(key)
        if len(self) >= _MOST_BOUND:
            self.clear()
        return self.setdefault(key, bound)


def _profiled(name: str, launch: Function, *arguments: Any) -> Any:
    with torch.profiler.record_function(name):
        return launch(*arguments)


class Launcher:
    """Launches a kernel, given its tensors and then the values of its symbols.

    It checks each binary before that first runs, and passes the kernel to the next executor if one fails. Linked code
    goes round it where `direct` has a launch, and comes here for everything else.
    """

    def __init__(self, kernel: Kernel, executors: Sequence[Executor]) -> None:
        self.kernel, self._recorded = kernel, sizes.hints(kernel.region.symbols)
        self._candidates = [_Candidate(e, kernel) for e in executors]  # those that have not failed; the last is torch
        self._last = executors[-1]
        self._settled: _Translation | None = None  # once no size can make a difference
        self._lock = threading.RLock()
        self._linked: Program | None = None  # the program whose convention linked code follows
        self.direct = _DirectLaunches(self._bind)

    def link(self) -> Convention | None:
        """Start compiling, and return how linked code can launch the result itself, if it can."""
        chosen = self._settled or self._choose(self._recorded)
        chosen.program.prepare()
        if chosen.program.convention and chosen is self._settled:
            self._linked = chosen.program
        return self._linked.convention if self._linked else None

    def _bind(self, context: Hashable, *numbers: Any) -> tuple[Function, tuple[Any, ...]] | None:
        if (program := self._linked) is None:
            return None
        if not isinstance(context, Profiled):
            return program.bind(context, numbers)
        bound = program.bind(context.context, numbers)
        return bound and (partial(_profiled, self.kernel.name, bound[0]), bound[1])

    @property
    def executors(self) -> tuple[Executor, ...]:
        """Those that have neither failed nor declined the recorded sizes."""
        return tuple(c.executor for c in self._candidates if c.translations.items.get(c.key(self._recorded), True))

    @property
    def program(self) -> Program:
        """For the recorded sizes."""
        return (self._settled or self._choose(self._recorded)).program

    @property
    def source(self) -> str:
        return self.program.source

    def _choose(self, numbers: Sequence[Any]) -> _Translation:
        with self._lock:
            by_size = False
            for candidate in self._candidates:
                try:
                    found = candidate.translations.get(candidate.key(numbers), partial(candidate.translate, numbers))
                except Exception as error:
                    if (executor := candidate.executor) is self._last:
                        raise
                    script = reproducer.of_translation(executor, candidate.specialised(numbers), error)
                    self._move_on(executor, error, script)
                    continue
                by_size |= bool(candidate.fixed)
                if found:
                    self._settled = None if by_size else found
                    return found
        raise AssertionError("torch declines nothing")

    def _move_on(self, failed: Executor, error: Exception, script: str | None) -> None:
        position = [candidate.executor for candidate in self._candidates].index(failed)
        self._candidates, self._settled = [c for c in self._candidates if c.executor is not failed], None
        self._linked = None
        self.direct.clear()
        region = self.kernel.region
        message = (
            f"the {failed.name} kernel {region.name} (from {region.nodes[-1].location}) failed, "
            f"so {self._candidates[position].executor.name} runs it: {summary(error)}"
        )
        warnings.warn(message + (f"\nTo reproduce it: python {script}" if script else ""), KernelWarning, stacklevel=4)

    def __call__(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        return _profiled(self.kernel.name, self._launch, arguments) if _torch.profiling() else self._launch(arguments)

    def _verified_binary(self, chosen: _Translation, inputs: Sequence[Any]) -> Program | None:
        """Return the binary for these inputs, checked. During a capture nothing can be checked, and it may be None."""
        # Tuning may pick another binary, which then has its own turn.
        while not (binary := chosen.program.binary_for(inputs)).verified:
            if _torch.is_capturing():
                return None
            with self._lock:
                if binary.verified:
                    continue
                if (key := (chosen.kernel.signature, binary.identity)) not in _CHECKED:
                    first_launch.check(binary, chosen.kernel, inputs)
                if binary.identity is not None:
                    _CHECKED.add(key)
                chosen.program.tune(inputs)
                binary.verified = True
        return binary

    def _launch(self, arguments: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        chosen = self._settled or self._choose(arguments[len(self.kernel.region.inputs) :])
        program, inputs = chosen.program, arguments if chosen.taken is None else [arguments[n] for n in chosen.taken]
        if chosen.executor is self._last:
            return program(*inputs)
        kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            if (binary := self._verified_binary(chosen, inputs)) is None:
                return evaluate(chosen.kernel.region, inputs)
            if not program.atomic:
                kept = [(window, window.clone()) for window in chosen.at_risk(inputs)]
            return binary(*inputs)
        except Exception as error:
            for window, copy in kept:
                window.copy_(copy)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            if self.kernel.validates:  # raises if the fault is a bad index and not the kernel
                evaluate(chosen.kernel.region, first_launch.scratch(chosen.kernel.region, inputs))
            with self._lock:
                if any(c.executor is chosen.executor for c in self._candidates):  # no other thread has reported it
                    self._move_on(chosen.executor, error, reproducer.of_launch(program, chosen.kernel, inputs, error))
        return self._launch(arguments)
