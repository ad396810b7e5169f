"""The interfaces of an executor and of the Programs that it makes. Built-in and users' executors both follow them."""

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
from jitcore.ir.trace import Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Allocator, Proxy
from jitcore.kernel.description import Kernel
from jitcore.kernel.machines import Machine
from jitcore.kernel.product import Product

Function = Callable[..., Any]


@dataclass(frozen=True)
class Convention:
    """How linked code calls a Program's machine code directly, with no Python function in between.

    Linked code passes an address for each of `tensors`, then the numbers that `Program.bind` returned, then `numbers`.
    """

    # Returns the context of a launch, which is what it depends on besides its arguments (such as the stream), and an
    # Allocator for that context. Kernels that have the same function share one call of it.
    read_context: Callable[[], tuple[Hashable, Allocator]]
    tensors: tuple[Proxy, ...]  # among the region's inputs and outputs
    numbers: tuple[Expression, ...]
    by_value: Collection[Proxy] = ()  # tensors on the host that are passed as integers
    aligned: Mapping[Proxy, bool] = field(default_factory=dict)  # whether 16 has to divide an input's address
    bound_to: tuple[Symbol, ...] = ()  # the symbols whose values `Program.bind` needs
    pack: Function | None = None  # packs all the arguments into one; `tuple` stands for a tuple of them
    returns_status: bool = False  # the launch has failed if it returns anything but 0
    allocate: Allocator | None = None  # allocates the outputs, in place of the context's Allocator
    takes_tensors: bool = False  # each tensor, which is on the host, may be passed itself in place of its address


class Program(ABC):
    """An executor's compiled form of a kernel. Making one is cheap, because it is compiled when it first runs."""

    source = ""
    programs = 1  # the number of blocks in its grid
    bytes_reread = 0  # the bytes that it loads again because a row does not fit in registers
    verified = False  # its results have been compared with torch's
    identity: Hashable = None  # if set, it is equal for Programs that run the same machine code in the same way
    convention: Convention | None = None  # if set, linked code can launch it without a Launcher
    reuses = False  # it stores results over the inputs that `Kernel.reuse` offers
    atomic = False  # a launch that raises has written nothing, so no input has to be copied beforehand

    @abstractmethod
    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """Make the region's writes, and return its outputs with their proxies' strides.

        `inputs` are the region's input tensors, then the values of `region.symbols`.
        """

    def trial(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """Launch the kernel for a comparison with torch, without storing any result over an input."""
        return self(*inputs)

    def binary_for(self, inputs: Sequence[Any]) -> Program:
        """Return the Program that runs on these inputs. Each separately compiled binary is checked separately."""
        return self

    def bind(self, context: Hashable, numbers: Sequence[Any]) -> tuple[Function, tuple[Any, ...]] | None:
        """Return the function to call by `convention` and the extra numbers to pass, or None if it is not verified.

        `numbers` are the values of `convention.bound_to`. The function must write nothing if it fails.
        """
        return None

    def prepare(self) -> None:  # noqa: B027
        """Start compiling in the background, if that is possible. It is called before the first launch."""

    def tune(self, inputs: Sequence[Any]) -> None:  # noqa: B027
        """Choose the fastest variant without changing the inputs. It is called after each binary has been checked."""

    def is_slower_than(self, make_other: Callable[[], Function], inputs: Sequence[Any]) -> bool:
        """Return whether a timing shows that another function for the region is faster. The inputs are not changed."""
        return False

    def build(self, capability: int) -> Any:
        """Compile for a GPU architecture, such as 90, without running."""
        raise TypeError("this step is not a generated kernel")

    def standalone(self, inputs: Sequence[Any]) -> str | None:
        """Return source that needs no jitcore and defines `run(*tensors)`, or None if there is no such source.

        `run` does what this Program does for the values of the symbols in `inputs`.
        """
        return None


def in_layout(donor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """Return an input whose memory a result takes, with the layout of that result."""
    return donor if (donor.shape, donor.stride()) == (shape, strides) else donor.as_strided(shape, strides)


@dataclass(frozen=True)
class Claim:
    """An executor's offer to run one op, as given to `Executor.claim`."""

    op: Any  # an op of `torch.ops` is held by name, so that the claim can be pickled
    run: Function
    check: Function | None
    backward: Function | None
    lowered: bool  # the op is looked for in the lowered traces, and not among the calls that the user's code makes

    def matches(self, fn: Any) -> bool:
        """Return whether `fn` is the claimed op, or an overload of it."""
        if not (isinstance(self.op, str) and (name := _torch.operator_name(fn))):
            return fn is self.op
        return self.op in (str(fn), f"{fn}.default", name.replace("::", "."))


def _require_claimable(op: Any) -> None:
    """Raise unless the recorder can put `op` in a trace: it must be a torch operator or a function of `operator`."""
    called = getattr(op, "__name__", "")
    if _torch.is_operator(op):
        if called.startswith("__") and hasattr(operator, called):
            raise ValueError(f"{called} is recorded as operator.{getattr(operator, called).__name__}; claim that")
    elif not (called and getattr(operator, called, None) is op):
        raise TypeError(
            f"only a torch operator can be claimed, such as F.gelu or a custom op, not {op!r}; "
            "to replace a function of your own, use jitcore.lookaside"
        )


class Executor:
    """Runs parts of a trace in place of torch: single ops through `claim`, fused regions through `translate`.

    Its results are checked, and the next executor takes over whatever it fails to run. See docs/extending.md.
    """

    name = ""
    claims: tuple[Claim, ...] = ()
    machine: Machine | None = None  # the machine to fuse its regions for; by default the GPU that holds the tensors

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"an executor's name must be a non-empty string, not {name!r}")
        if name or not self.name:
            self.name = name or type(self).__name__

    def __repr__(self) -> str:
        return f"<executor {self.name}>"

    def claim(self, op: Any, run: Function, *, check: Function | None = None, backward: Function | None = None) -> None:
        """Run `run` in place of the calls of `op` for which `check` is true. Both get the arguments of the call.

        `backward` gets the gradient of the result, then those arguments, and returns a gradient or None for each.
        """
        op = _torch.overload_of(op)
        _require_claimable(op)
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
        """Return a function that does what the trace `kernel.region` does, or None to leave it to the next executor."""
        return None

    def run_time_symbols(self, region: Trace) -> Collection[Symbol]:
        """Return the symbols that Programs take as arguments. `translate` is called for each value of the others."""
        return ()

    @property
    def translates(self) -> bool:
        """Whether this executor overrides `translate`, and so takes fused regions."""
        return getattr(self.translate, "__func__", None) is not Executor.translate

    def _allocator(self, result: Proxy) -> Allocator | None:
        """Return an Allocator that is faster than torch's for this result of a library op, if there is one."""
        return None

    def _fuses_product(self, node: Node, has_computed_weights: bool) -> bool:
        """Return whether this executor takes the primitive `matmul` for an ATen product, provided it has few rows."""
        return False

    def _expect_product(self, product: Product) -> None:
        """Start any slow work that `_multiplies` would need for this product, which may be offered later."""

    def _multiplies(self, product: Product) -> bool:
        """Return whether this executor computes a matrix product sooner than torch's library does."""
        return False

    def _multiplier(self, product: Product) -> tuple[Function, Convention]:
        """Return the function of `left, right, result` and any `bias`, for a product that `_multiplies` accepts.

        The Convention that is returned with it gives the context and the Allocator for the result.
        """
        raise NotImplementedError

    def is_default(self, device: torch.device) -> bool:
        """Return whether this built-in executor is used on a device when the user names no executors."""
        return False

    def obstacle(self, device: torch.device, *, planning: bool) -> str | None:
        """Return why this executor cannot be used on a device, or None if it can. With `planning`, nothing runs."""
        return None
