"""What an executor provides. Triton, nvFuser, torch and those that users write are all subclasses or instances."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import traits
from jitcore.ir.sizes import Expression, Symbol
from jitcore.ir.trace import Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Allocator, Proxy
from jitcore.kernel.description import Kernel
from jitcore.kernel.machines import Machine

Function = Callable[..., Any]


@dataclass(frozen=True)
class Convention:
    """How linked code calls a program's machine code itself, with no Python function in between.

    It passes an address for each of `tensors`, then the numbers that `Program.bind` gave, then `numbers`.
    """

    # Returns what a launch depends on besides its arguments, such as the stream, and an Allocator for that context.
    # Kernels with equal functions share one call of it.
    read_context: Callable[[], tuple[Hashable, Allocator]]
    tensors: tuple[Proxy, ...]  # among the region's inputs and outputs
    numbers: tuple[Expression, ...]
    by_value: Collection[Proxy] = ()  # tensors on the host that are passed as integers
    aligned: Mapping[Proxy, bool] = field(default_factory=dict)  # whether 16 has to divide an input's address
    bound_to: tuple[Symbol, ...] = ()  # the symbols whose values `Program.bind` needs
    pack: Function | None = None  # makes one argument of them all; `tuple` stands for a tuple of them
    returns_status: bool = False  # the launch has failed if it returns anything but 0
    allocate: Allocator | None = None  # in place of the context's


class Program(ABC):
    """A kernel in an executor's own terms. Making one is cheap; it is compiled when it first runs."""

    source = ""
    programs = 1  # the size of its grid
    bytes_reread = 0
    verified = False  # its results have been compared with torch's
    identity: Hashable = None  # if set, it is equal for programs that run the same machine code in the same way
    convention: Convention | None = None
    reuses = False  # it stores results over the inputs that `Kernel.reuse` offers
    atomic = False  # a launch that raises has written nothing, so there is nothing to keep a copy of

    @abstractmethod
    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """Make the region's writes, and return its outputs with their proxies' strides.

        `inputs` are its tensors, then the values of `region.symbols`.
        """

    def trial(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """Launch it to be compared with torch. No result may take the memory of an input."""
        return self(*inputs)

    def binary_for(self, inputs: Sequence[Any]) -> Program:
        """Return the program that runs on these inputs. Each that an executor compiles apart is checked apart."""
        return self

    def bind(self, context: Hashable, numbers: Sequence[Any]) -> tuple[Function, tuple[Any, ...]] | None:
        """Return a function to call by `convention` and further numbers to pass it, or None if none is verified.

        `numbers` are the values of `convention.bound_to`. The function must write nothing if it fails.
        """
        return None

    def prepare(self) -> None:  # noqa: B027
        """Called ahead of its first launch, so that it can start compiling in the background."""

    def tune(self, inputs: Sequence[Any]) -> None:  # noqa: B027
        """Called after each binary has been checked. It may time itself, but must leave the inputs as they are."""

    def build(self, capability: int) -> Any:
        """Compile for a GPU architecture, such as 90, without running."""
        raise TypeError("this step is not a generated kernel")

    def standalone(self, inputs: Sequence[Any]) -> str | None:
        """Source that needs no jitcore and defines `run(*tensors)`, which does what this does with these numbers."""
        return None


@dataclass(frozen=True)
class Claim:
    op: Any  # one of `torch.ops` is held by name, so that the claim can be pickled
    run: Function
    check: Function | None
    backward: Function | None
    lowered: bool  # it is looked for in the lowered traces, and not among the program's own calls

    def matches(self, fn: Any) -> bool:
        if not (isinstance(self.op, str) and (name := _torch.operator_name(fn))):
            return fn is self.op
        return self.op in (str(fn), f"{fn}.default", name.replace("::", "."))


class Executor:
    """Runs parts of a trace in place of torch: single ops through `claim`, fused regions through `translate`.

    Whatever it returns is checked, and what it fails at goes to the next executor. See docs/extending.md.
    """

    name = ""
    claims: tuple[Claim, ...] = ()
    machine: Machine | None = None  # what its regions are fused for, if not for the GPU that holds the tensors

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"an executor's name must be a non-empty string, not {name!r}")
        if name or not self.name:
            self.name = name or type(self).__name__

    def __repr__(self) -> str:
        return f"<executor {self.name}>"

    def claim(self, op: Any, run: Function, *, check: Function | None = None, backward: Function | None = None) -> None:
        """Take the calls of `op` for which `check` is true. `run` and `check` get the arguments of the call.

        `backward` gets the gradient of the result, then those arguments, and returns a gradient or None for each.
        """
        op = _torch.overload_of(op)
        called = getattr(op, "__name__", "")
        if _torch.is_operator(op) and called.startswith("__") and hasattr(operator, called):
            raise ValueError(f"{called} is recorded as operator.{getattr(operator, called).__name__}; claim that")
        if not _torch.is_operator(op) and not (called and getattr(operator, called, None) is op):
            raise TypeError(
                f"only a torch operator can be claimed, such as F.gelu or a custom op, not {op!r}; "
                "to replace a function of your own, use jitcore.lookaside"
            )
        for role, fn in (("run", run), ("check", check), ("backward", backward)):
            if not callable(fn) and (fn is not None or role == "run"):
                raise TypeError(f"{role} must be a function, not {fn!r}")
        name = _torch.operator_name(op)
        lowered = bool(name) and backward is None and not _torch.is_lowered_away(op)
        if traits.has(op, Trait.ATEN) and not lowered:
            problem = "is differentiated before it is claimed" if backward else "appears in no lowered trace"
            raise ValueError(f"{op} {problem}; claim the torch function that the program calls")
        self.claims = (*self.claims, Claim(str(op) if name else op, run, check, backward, lowered))

    def translate(self, kernel: Kernel) -> Function | None:
        """A function that does what the trace `kernel.region` does, or None to leave it to the next executor."""
        return None

    def run_time_symbols(self, region: Trace) -> Collection[Symbol]:
        """The symbols that its programs take as arguments. `translate` is called for each value of the others."""
        return ()

    @property
    def translates(self) -> bool:
        return getattr(self.translate, "__func__", None) is not Executor.translate

    def _allocator(self, result: Proxy) -> Allocator | None:
        """A faster source than torch of memory for this result of a library op."""
        return None

    def is_default(self, device: torch.device) -> bool:
        """Whether a built-in executor is used on this device when the user names none."""
        return False

    def obstacle(self, device: torch.device, *, planning: bool) -> str | None:
        """Why it cannot be used on this device, if it cannot."""
        return None
