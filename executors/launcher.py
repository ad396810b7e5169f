"""Runs a kernel with the first executor that translates it and agrees with torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from jitcore import _torch
from jitcore._process import cached_property, new_lock
from jitcore.errors import summary
from jitcore.executors.common import attention_check, first_launch, reproducer
from jitcore.executors.common.fallback import FallbackChain
from jitcore.executors.common.foreign import ForeignProgram
from jitcore.executors.common.lru_cache import LruCache
from jitcore.executors.protocol import Convention, Executor, Function, Program
from jitcore.executors.torch_eager import evaluate
from jitcore.ir import sizes
from jitcore.ir.trace import specialize_trace
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel.attention import AttentionKernel
from jitcore.kernel.description import Kernel
from jitcore.logs import log

_MAX_DIRECT_LAUNCHES = 1024  # for one kernel, over all its contexts and sizes
# The binaries that have agreed with torch in this process, each as its kernel's signature and its own identity.
_CHECKED: set[tuple[str, Hashable]] = set()


@dataclass(eq=False)
class _Translation:
    """An executor's Program for a kernel, or for that kernel specialized to some sizes."""

    executor: Executor
    program: Program
    kernel: Kernel
    argument_positions: tuple[int, ...] | None  # of the arguments that the Program takes; None if it takes all

    @cached_property
    def _destinations(self) -> list[tuple[int, Proxy]]:
        """The parts of the inputs that the region writes, each with the position of an input on that storage."""
        region = self.kernel.region
        positions = {proxy.storage: n for n, proxy in enumerate(region.inputs)}
        written = dict.fromkeys(proxy for node in region.nodes for proxy in node.writes)
        return [(positions[proxy.storage], proxy) for proxy in written if proxy.storage in positions]

    def at_risk(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Return views of the parts of the inputs that a launch could have overwritten by the time that it raises."""
        proxies, symbols = self.kernel.region.inputs, self.kernel.region.symbols
        concrete = partial(sizes.evaluate, values=dict(zip(symbols, inputs[len(proxies) :])))
        windows = []
        for n, part in self._destinations:
            geometry = (*part.layout, part.offset - proxies[n].offset)
            shape, strides, shift = map_leaves(concrete, geometry) if symbols else geometry
            windows.append(inputs[n].as_strided(shape, strides, inputs[n].storage_offset() + shift))
        return windows + [inputs[proxies.index(donor)] for donor in self.kernel.reuse.values() if self.program.reuses]


class _Candidate:
    """An executor that may run a kernel, with a translation for each set of values of the `fixed` symbols.

    A translation is None where the executor has declined the kernel.
    """

    def __init__(self, executor: Executor, kernel: Kernel) -> None:
        self.executor, self.kernel = executor, kernel
        self.translations: LruCache[_Translation | None] = LruCache()

    @cached_property
    def fixed(self) -> list[int]:
        """The positions of the symbols whose values the executor has to know when it translates."""
        region = self.kernel.region
        free = self.executor.run_time_symbols(region) if region.symbols else ()
        return [n for n, symbol in enumerate(region.symbols) if symbol not in free]

    def key(self, numbers: Sequence[Any]) -> str:
        """Return the key in `translations` for these values of the kernel's symbols."""
        return repr([numbers[n] for n in self.fixed])  # tells 0.0 from -0.0

    def specialized(self, numbers: Sequence[Any]) -> Kernel:
        """Return the kernel with each `fixed` symbol replaced by its value in `numbers`."""
        if not self.fixed:
            return self.kernel
        region = self.kernel.region
        return replace(
            self.kernel, region=specialize_trace(region, {region.symbols[n]: numbers[n] for n in self.fixed}), reuse={}
        )

    def translate(self, numbers: Sequence[Any]) -> _Translation | None:
        """Ask the executor for a Program for these values of the symbols. Return None if it declines."""
        kernel, whole = self.specialized(numbers), self.kernel.region
        if (found := self.executor.translate(kernel)) is None:
            return None
        program = found if isinstance(found, Program) else ForeignProgram(found, kernel.region)
        count = len(whole.inputs)
        positions = (*range(count), *(count + whole.symbols.index(symbol) for symbol in kernel.region.symbols))
        return _Translation(self.executor, program, kernel, positions if self.fixed else None)


@dataclass(frozen=True)
class Profiled:
    """A launch context that is wrapped to show that a profiler is running, so that launches get a named range."""

    context: Hashable


class _DirectLaunches(dict[Any, tuple[Function, tuple[Any, ...]]]):
    """A cache of the results of `Program.bind`, by context and sizes.

    A lookup raises KeyError while no verified binary serves the key, and linked code then calls the Launcher.
    """

    def __init__(self, bind: Callable[..., Any]) -> None:
        self._bind = bind

    def __missing__(self, key: Any) -> Any:
        if (bound := self._bind(*key) if type(key) is tuple else self._bind(key)) is None:
            raise KeyError(key)
        if len(self) >= _MAX_DIRECT_LAUNCHES:
            self.clear()
        return self.setdefault(key, bound)


def profiled(name: str, launch: Function, *arguments: Any) -> Any:
    """Call `launch` in a range that the profiler shows under `name`."""
    with torch.profiler.record_function(name):
        return launch(*arguments)


class Launcher:
    """Launches a kernel, given its input tensors and then the values of its symbols.

    It checks each binary before its first real launch, and passes the kernel to the next executor if one fails. Linked
    code looks for a launch in `direct` first, and calls the Launcher only if it finds none.

    For a kernel with matrix products, `with_library` returns a function that does the same with torch's library. That
    function runs in place of the kernel if the device finds it faster.
    """

    def __init__(
        self, kernel: Kernel, executors: Sequence[Executor], with_library: Callable[[], Function] | None = None
    ) -> None:
        self._with_library = with_library and cache(with_library)  # it is None once the two have been timed
        self.library: Function | None = None  # set if the library has won
        self.kernel, self._recorded = kernel, sizes.hints(kernel.region.symbols)
        self._chain = FallbackChain([_Candidate(e, kernel) for e in executors], lambda candidate: candidate.executor)
        self._last = executors[-1]  # torch, whose errors are the caller's
        self._static_choice: _Translation | None = None  # set once one translation is known to serve all sizes
        self._lock = new_lock()
        self._linked: Program | None = None  # the Program whose convention linked code follows
        self.direct = _DirectLaunches(self._bind)

    def link(self) -> Convention | None:
        """Start compiling, and return the Convention by which linked code can launch the kernel, if there is one."""
        chosen = self._static_choice or self._choose(self._recorded)
        chosen.program.prepare()
        if chosen.program.convention and chosen is self._static_choice:
            self._linked = chosen.program
        return self._linked.convention if self._linked else None

    def _bind(self, context: Hashable, *numbers: Any) -> tuple[Function, tuple[Any, ...]] | None:
        """Return the entry of `direct` for a context and sizes, or None if there can be none yet."""
        if (program := self._linked) is None or self.library or self._with_library:
            return None
        if not isinstance(context, Profiled):
            return program.bind(context, numbers)
        bound = program.bind(context.context, numbers)
        return bound and (partial(profiled, self.kernel.name, bound[0]), bound[1])

    @property
    def executors(self) -> tuple[Executor, ...]:
        """The executors that have neither failed nor declined the recorded sizes, in order."""
        candidates = self._chain.remaining()
        return tuple(c.executor for c in candidates if c.translations.items.get(c.key(self._recorded), True))

    @property
    def program(self) -> Program:
        """The Program that runs the kernel at the recorded sizes."""
        return (self._static_choice or self._choose(self._recorded)).program

    @property
    def source(self) -> str:
        return self.program.source

    def _choose(self, numbers: Sequence[Any]) -> _Translation:
        """Return the translation of the first executor that accepts the kernel for these values of its symbols."""
        with self._lock:
            by_size = False
            for candidate in self._chain.remaining():
                try:
                    found = candidate.translations.get(candidate.key(numbers), partial(candidate.translate, numbers))
                except Exception as error:
                    if (executor := candidate.executor) is self._last:
                        raise
                    kernel = candidate.specialized(numbers)
                    self._fall_back(executor, error, partial(reproducer.of_translation, executor, kernel))
                    continue
                by_size |= bool(candidate.fixed)
                if found:
                    self._static_choice = None if by_size else found
                    return found
        raise AssertionError("torch declines nothing")

    def _fall_back(self, failed: Executor, error: Exception, write_script: Callable[[Exception], str | None]) -> None:
        """Pass the kernel from a failed executor to the next. `write_script` returns the path of a reproducer."""

        def message() -> str:
            region, script = self.kernel.region, write_script(error)
            successor = next(executor for executor in executors[position:] if executor is not failed)
            return (
                f"the {failed.name} kernel {region.name} (from {region.nodes[-1].location}) failed, "
                f"so {successor.name} runs it: {summary(error)}"
            ) + (f"\nTo reproduce it: python {script}" if script else "")

        with self._lock:
            candidates = self._chain.remaining()
            executors = [candidate.executor for candidate in candidates]
            position = next((n for n, executor in enumerate(executors) if executor is failed), None)
            if position is None:  # another thread has dropped it
                return
            self._static_choice = self._linked = None
            self.direct.clear()
            self._chain.drop(candidates[position], message, stacklevel=4)

    def __call__(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        return profiled(self.kernel.name, self._launch, arguments) if _torch.profiling() else self._launch(arguments)

    def _verified_binary(self, chosen: _Translation, inputs: Sequence[Any]) -> Program | None:
        """Return the binary for these inputs, after checking it against torch if it is new.

        Nothing can be checked during the capture of a CUDA graph, so a new binary then gives None.
        """
        # Tuning may pick another binary, which is then checked in its turn.
        while not (binary := chosen.program.binary_for(inputs)).verified:
            if _torch.is_capturing():
                return None
            with self._lock:
                if binary.verified:
                    continue
                if (key := (chosen.kernel.signature, binary.identity)) not in _CHECKED:
                    check: Any = attention_check if isinstance(chosen.kernel, AttentionKernel) else first_launch
                    check.check(binary, chosen.kernel, inputs)
                if binary.identity is not None:
                    _CHECKED.add(key)
                chosen.program.tune(inputs)
                binary.verified = True
        return binary

    def _time_library(self, program: Program, inputs: Sequence[Any]) -> None:
        """Decide for good whether torch's library computes the kernel's products."""
        with self._lock:
            if (with_library := self._with_library) and not _torch.is_capturing():
                try:
                    self.library = with_library() if program.is_slower_than(with_library, inputs) else None
                except Exception:  # the kernel has been checked, so it can still run
                    log.debug("%s could not be timed against the library", self.kernel.name, exc_info=True)
                self._with_library = None

    def _launch(self, arguments: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        """Run the kernel. If that fails, restore what it overwrote and run it again with the next executor."""
        if self.library:
            return self.library(*arguments)
        chosen = self._static_choice or self._choose(arguments[len(self.kernel.region.inputs) :])
        program, positions = chosen.program, chosen.argument_positions
        inputs = arguments if positions is None else [arguments[n] for n in positions]
        if chosen.executor is self._last:
            return program(*inputs)
        kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            if (binary := self._verified_binary(chosen, inputs)) is None:
                return evaluate(chosen.kernel.region, inputs)
            if self._with_library:
                self._time_library(program, inputs)
            if not self.library:
                kept = [] if program.atomic else [(window, window.clone()) for window in chosen.at_risk(inputs)]
                return binary(*inputs)
        except Exception as error:
            for window, copy in kept:
                window.copy_(copy)
            if isinstance(error, torch.OutOfMemoryError):
                raise
            if self.kernel.validates:  # raises if the fault is a bad index and not the kernel
                evaluate(chosen.kernel.region, first_launch.scratch(chosen.kernel.region, inputs))
            self._fall_back(chosen.executor, error, partial(reproducer.of_launch, program, chosen.kernel, inputs))
        return self._launch(arguments)
