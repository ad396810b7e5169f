"""The dispatch mode that records each ATen op on fake tensors as a node."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import itemgetter
from typing import Any

import torch

from jitcore import _torch
from jitcore._process import without_warnings
from jitcore._torch import autograd, symbolic, transforms
from jitcore.fake_tracing import eager_paths, gradient_layouts, repeats, statistics
from jitcore.fake_tracing.symbols import Symbols
from jitcore.fake_tracing.zero_tangents import ZeroTangents
from jitcore.ir import codegen, layout, prims, traits, wrapping
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, hint, hints
from jitcore.ir.trace import Kind, Location, Node, Op, Renaming, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Names, Proxy, Storage, leaves, map_leaves
from jitcore.ir.wrapping import is_portable

aten, _DEVICE = torch.ops.aten, torch.ops.prim.device.default
WRONG_STRIDES = "its fake kernel gives wrong strides"

# The strides to force on results. A key is the index of a node in `Tracer.nodes`, and the position of its result.
StrideCorrections = dict[tuple[int, int], tuple[int, ...]]


class Unlowerable(Exception):
    """Raised when a source node cannot be lowered faithfully, and so has to stay opaque.

    `explain` shows the `reason`. Without a `node`, the error is about whichever node is being lowered, or else about
    the whole fragment. `layout_known` says that the layouts of the node's results still follow from its arguments, so
    that they need no check at run time.
    """

    def __init__(self, reason: str, node: Node | None = None, *, layout_known: bool = False) -> None:
        super().__init__(reason)
        self.node, self.layout_known = node, layout_known


@cache
def library_op(overload: Any, effectful: bool = False) -> Op:
    """Return the Op that calls a dispatcher op. An `effectful` or random op keeps its order among other such ops."""
    random = traits.has(overload, Trait.DRAWS)
    return Op(codegen.path_to(overload) or "", overload, Kind.LIBRARY, ordered=effectful or random, random=random)


def symbolic_strides(shape: Shape, observed: tuple[int, ...], guessed: Shape) -> Shape:
    """Return the concrete strides that eager was `observed` to give, as expressions in a symbolic `shape`.

    A stride that does not follow from the sizes is taken from `guessed`, the fake kernel's strides, if one is equal.
    """

    def gap(dim: int) -> Size:
        equal = [stride for stride in guessed if hint(stride) == observed[dim]]
        if not equal and hint(shape[dim]) > 1 and hints(shape) != shape:
            raise Unlowerable(WRONG_STRIDES)
        return equal[0] if equal else observed[dim]

    return layout.explain_strides(shape, hints(shape), observed, gap)


class Tracer(symbolic.TracingMode):
    """A dispatch mode that runs each op on fake tensors, and appends a node for it to `nodes`.

    Make the fake arguments with `placeholder`, run the code inside `active`, and look up its results with `proxy_of`.
    """

    def __init__(self, names: Names, symbols: Symbols) -> None:
        super().__init__()
        self.names, self.symbols = names, symbols
        self.fake_mode = _torch.FakeTensorMode(allow_fallback_kernels=False, shape_env=symbols.env if symbols else None)
        self._results = symbolic.FakeResults(self.fake_mode)
        self.nodes: list[Node] = []
        self.fakes: list[torch.Tensor] = []  # kept alive, since their ids are keys
        self.proxies: dict[int, Proxy] = {}  # by the id of a fake tensor
        self.storages: dict[int, Storage] = {}  # by the id of a fake tensor's storage
        self.in_backward = False
        self.in_transform = False  # in a `torch.func` transform, whose ops include derivatives
        self.has_derivatives = False  # the forward takes derivatives, which may make tensors that are marked as zero
        self.zero_tangents = ZeroTangents()
        self.has_dtensors = False
        self._step_on_subclass: Any = None  # the latest autograd node that ran on a subclass, as it does in eager too
        self.locate: Callable[[], Location | None] = lambda: None  # gives the location of each new node
        self.corrections: StrideCorrections = {}
        self._outcomes: dict[
            tuple[Any, ...], repeats.Outcome | None
        ] = {}  # None if the call has to be traced each time

    @contextmanager
    def active(self) -> Iterator[None]:
        """Record the ops that run in the block, with torch's warnings and logs silenced.

        The recording has already shown the program's warnings, and the caller handles a fake kernel that raises.
        """
        with (
            without_warnings(symbolic.FAKE_TENSOR_LOGGER),
            _torch.without_saved_tensor_hooks(),
            _torch.without_nan_checks(),
            _torch.without_modes(),
            self.fake_mode,
            self,
        ):
            yield

    # Fake tensors and their proxies

    def bind(self, fake: torch.Tensor, proxy: Proxy) -> None:
        """Make `proxy` stand for a fake tensor in the nodes recorded from now on."""
        self.fakes.append(fake)
        self.proxies[id(fake)] = proxy
        self.storages[_torch.storage_id(fake)] = proxy.storage

    def placeholder(self, proxy: Proxy) -> torch.Tensor:
        """Return a new fake tensor that is bound to `proxy`, or a wrapper subclass around such tensors."""
        shape, strides, offset = map_leaves(self.symbols.to_torch, (*proxy.layout, proxy.offset))
        if proxy.wrapping:
            inner = [self.placeholder(part) for part in proxy.inner]
            self.has_dtensors |= proxy.wrapping.distributed
            return inner[0] if proxy.wrapping.pending else proxy.wrapping(shape, strides, *inner)
        with self._keeping_symbols():
            self.bind(fake := symbolic.fake_like(self.fake_mode, proxy, shape, strides, offset), proxy)
        return fake

    def _keeping_symbols(self) -> AbstractContextManager[None]:
        """Return a context in which meta kernels keep sizes symbolic.

        Enter it only below autograd. Above, it could replace a composite op by one that draws or rounds differently.
        """
        return symbolic.python_dispatcher() if self.symbols else nullcontext()

    def geometry(self, fake: torch.Tensor) -> tuple[Shape, Shape, Size]:
        """Return the shape, strides and storage offset of a fake tensor, in jitcore's symbols."""
        shape = tuple(map(self.symbols.dimension, fake.shape))
        return shape, tuple(map(self.symbols.from_torch, fake.stride())), self.symbols.from_torch(fake.storage_offset())

    def proxy_of(self, leaf: Any) -> Any:
        """Return what stands in a trace for a fake tensor, a symbolic number or a constant."""
        if not isinstance(leaf, torch.Tensor):
            return self.symbols.from_torch(leaf)
        if wrapping.is_wrapper(leaf):
            return self._wrapper_proxy(leaf)
        if id(leaf) not in self.proxies:
            raise Unlowerable("it uses a tensor that is not among its arguments")
        return self.proxies[id(leaf)]

    def _wrapper_proxy(self, fake: Any) -> Proxy:
        """Return a new proxy for a wrapper subclass. Nodes define only the plain tensors inside it."""
        if not is_portable(recipe := wrapping.Wrapping(fake)):
            raise Unlowerable(f"it makes a {type(fake).__name__} whose context holds tensors or sizes")
        inner = tuple(map(self.proxy_of, wrapping.inner_tensors(fake)))
        return Proxy(self.names.fresh(), fake.dtype, fake.device, *self.geometry(fake), wrapping=recipe, inner=inner)

    def rename(self, first_node: int, first_fake: int, renaming: Renaming) -> None:
        """Apply a renaming to `nodes[first_node:]`, and to the proxies of `fakes[first_fake:]`."""
        self.nodes[first_node:] = [renaming.node(node) for node in self.nodes[first_node:]]
        for fake in self.fakes[first_fake:]:
            proxy = self.proxies[id(fake)] = renaming(self.proxies[id(fake)])
            self.storages[_torch.storage_id(fake)] = proxy.storage

    def _define(self, fake: Any) -> Proxy | None:
        """Return a new proxy for an op's result, or None if the result is no tensor or already has a proxy."""
        if not isinstance(fake, torch.Tensor) or id(fake) in self.proxies:
            return None
        if fake.layout is not torch.strided or autograd.is_zero_tensor(fake):
            raise Unlowerable("it makes a tensor without strides")
        storage = self.storages.get(_torch.storage_id(fake)) or Storage()
        proxy = Proxy(
            self.names.fresh(), fake.dtype, fake.device, *self.geometry(fake), storage, _torch.has_lazy_bits(fake)
        )
        self.bind(fake, proxy)
        return proxy

    # Recording ops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _DEVICE and id(args[0]) in self.proxies:  # C++ asks for this twice as often as it calls an op
            return self.proxies[id(args[0])].device
        if any(cls is not _torch.FakeTensor and hasattr(cls, "__tensor_flatten__") for cls in types):
            self.has_dtensors |= any(cls.__name__ == "DTensor" for cls in types)
            self._step_on_subclass = _torch.current_autograd_node()
            return NotImplemented  # the subclass goes first, and its ops on the tensors that it wraps come here
        if func.namespace == "prim" or (self.has_dtensors and _torch.is_dtensor_internal_op()):
            return func(*args, **kwargs)
        # Autograd normally decomposes a composite op, but a subclass calls it below autograd, so it arrives whole.
        if composite := _torch.composite_kernel(func):
            with self:
                return composite(*args, **kwargs)
        if self.in_backward and (result := self._on_eagers_path(func, args)) is not None:
            return result
        if self.has_derivatives and self.zero_tangents.concern(func, args, kwargs):
            with self:
                return self.zero_tangents.run(func, args, kwargs)
        if func is transforms.CAST and isinstance(args[0], (torch.SymInt, torch.SymFloat)):
            with self:  # a batching rule casts a number as if it were a tensor
                exact = torch.int64 if isinstance(args[0], torch.SymInt) else torch.float64
                return func(aten.scalar_tensor.default(args[0], dtype=exact, device=torch.device("cpu")), **kwargs)
        return self._trace_or_repeat(func, args, kwargs)

    def _on_eagers_path(self, func: Any, args: Any) -> Any:
        """Trace what eager's backward would run in place of an op, and return its result. Else return None."""
        if eager_paths.masks_a_gradient(func, args):
            with self:
                return aten.where.self(*args, args[1].new_zeros(()))
        if eager_paths.fills_a_gradient(func) and _torch.current_autograd_node() is not self._step_on_subclass:
            with self:
                return aten.masked_fill_.Scalar(aten.clone.default(args[0]), *args[1:])
        return None

    def _trace_or_repeat(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Do what `_trace` does, by copying the outcome of an earlier call like this one if there is one."""
        if self.symbols or self.corrections or self.has_dtensors or func.namespace != "aten":
            with self._keeping_symbols():
                return self._trace(func, args, kwargs)
        try:
            call = repeats.Call(func, args, kwargs, self.proxies)
        except repeats.Unusual:
            return self._trace(func, args, kwargs)
        key = *call.key, self.in_backward, self.in_transform, torch.is_grad_enabled(), torch.get_default_dtype()
        if func is aten.detach.default:
            self.bind(fake := self._results.like(call.tensors[0], args[0]), call.tensors[0])
            return fake
        if outcome := self._outcomes.get(key):
            return self._repeat(call, outcome)
        start = len(self.nodes)
        result = self._trace(func, args, kwargs)
        if key not in self._outcomes:
            is_plain = len(self.nodes) == start + 1 and self.nodes[-1].op.fn is func
            self._outcomes[key] = repeats.outcome_of(call, self.nodes[-1], result) if is_plain else None
        return result

    def _repeat(self, call: repeats.Call, outcome: repeats.Outcome) -> Any:
        """Append a node like an earlier one, with new results, and return fake tensors for those."""
        fakes: list[Any] = []
        proxies: list[Proxy | None] = []
        for like, viewed in outcome.results:
            fake = proxy = None
            if like:
                base, storage = (
                    (None, Storage()) if viewed is None else (call.fakes[viewed], call.tensors[viewed].storage)
                )
                proxy = Proxy(
                    self.names.fresh(), like.dtype, like.device, like.shape, like.strides, like.offset, storage
                )
                self.bind(fake := self._results.like(proxy, base), proxy)
            fakes.append(fake)
            proxies.append(proxy)
        pack = outcome.container or itemgetter(0)
        self.nodes.append(
            Node(outcome.op, *call.arguments, pack(proxies), (), self.locate(), unverified=outcome.unverified)
        )
        return pack(fakes)

    def _trace(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one dispatcher op on fake tensors, record it, and return its result."""
        if func is aten.lift_fresh.default:
            return args[0] if id(args[0]) in self.proxies else self._emit_constant(args[0])
        if traits.has(func, Trait.STATEFUL):
            raise Unlowerable(f"{func} depends on more than its arguments")
        proxied = map_leaves(self.proxy_of, (args, kwargs))
        self._check_traceable(func, args, proxied)
        written = list(traits.written_arguments(func, args, kwargs))
        result = statistics.with_real_dtypes(func, args, func(*args, **kwargs))
        proxy_args = proxied[0]
        if func is aten.detach.default:
            self.bind(result, proxy_args[0])
        elif torch.Tag.inplace_view in func.tags:
            self._emit_view(self.proxies.pop(id(args[0])), args[0])
        elif func is aten.as_strided.default and not proxy_args[0].lazy:
            self._emit_view(proxy_args[0], result)
        elif result is None or any(isinstance(leaf, torch.Tensor) for leaf in leaves(result)):
            return self._emit_call(func, proxied, result, written)
        return result

    def _check_traceable(self, func: Any, args: Any, proxied: Any) -> None:
        """Raise if a node for this call would not behave as eager does."""
        if not self.in_backward and (reason := eager_paths.reason_to_stay_opaque(func, args, proxied)):
            raise Unlowerable(reason, layout_known=True)
        if self.has_dtensors and library_op(func).random:
            raise Unlowerable("DTensor keeps the state of its generator in Python")
        # Torch 2.10 assumes that a symbolic index is in range. Comparing it here adds the guard.
        if func is aten.select.int and self.symbols:
            size, index = args[0].shape[args[1]], args[2]
            if not -size <= index < size:
                raise IndexError("an index is out of range")

    def _emit(self, op: Op, args: Any, kwargs: Any, result: Any, writes: tuple[Proxy, ...] = ()) -> Node:
        """Append and return a node that defines a proxy for each new fake tensor in `result`."""
        node = Node(op, args, kwargs, map_leaves(self._define, result), writes, self.locate())
        self.nodes.append(node)
        return node

    def _emit_call(self, func: Any, proxied: Any, result: Any, written: list[torch.Tensor]) -> Any:
        """Append the node for a dispatcher op that has run, and return its result with any strides corrected."""
        writes = tuple(self.proxies[id(fake)] for fake in written)
        now, before = [*map(self.geometry, written)], [(*proxy.layout, proxy.offset) for proxy in writes]
        if map_leaves(hint, now) != map_leaves(hint, before):
            raise Unlowerable(f"{func} resizes an argument")
        validates = not self.in_backward and traits.checks_values(func, *proxied)
        op = library_op(func, traits.has(func, Trait.CUSTOM) or validates or (result is None and not writes))
        corrections = self.corrections
        if (self.in_backward or self.in_transform) and not writes:
            corrections = self._gradient_corrections(func, proxied, result) | corrections
        if corrections:
            result = self._corrected(result, corrections)
        node = self._emit(op, proxied[0], proxied[1], result, writes)
        node.unverified = not _has_certain_layout(node)
        return result

    def _emit_constant(self, real: torch.Tensor) -> torch.Tensor:
        """Record a real tensor that a call such as `torch.tensor` made from Python numbers, and return a fake one."""
        fake = aten.empty_strided.default(real.shape, real.stride(), dtype=real.dtype, device=real.device)
        if real.ndim or real.is_meta:
            self._emit(library_op(aten.clone.default), (real,), {}, fake)
        else:
            with _torch.without_modes():
                value = real.item()
            self._emit(library_op(aten.full.default), ([], value), {"dtype": real.dtype, "device": real.device}, fake)
        return fake

    def _emit_view(self, base: Proxy, fake: torch.Tensor) -> None:
        """Record `fake` as a view of `base`. The offset is relative, since an input's own may change between calls."""
        shape, strides, offset = self.geometry(fake)
        self._emit(prims.OPS["strided"], (base, shape, strides, offset - base.offset), {}, fake)

    # Correcting the strides that fake kernels give

    def _corrected(self, result: Any, corrections: StrideCorrections) -> Any:
        """Return the fake results of the next node, with the strides that `corrections` holds for them."""
        positions = itertools.count()

        def correct(fake: Any) -> Any:
            if not isinstance(fake, torch.Tensor):
                return fake
            if (wanted := corrections.get((len(self.nodes), next(positions)))) is None:
                return fake
            shape, guessed, _ = self.geometry(fake)
            same_order = layout.equivalent(hints(shape), hints(guessed), wanted)
            strides = map_leaves(self.symbols.to_torch, symbolic_strides(shape, wanted, guessed))
            return fake.as_strided(fake.shape, strides) if same_order else fake.new_empty_strided(fake.shape, strides)

        return map_leaves(correct, result)

    def _gradient_corrections(self, func: Any, proxied: Any, result: Any) -> StrideCorrections:
        """Return the corrections for those results of a backward op to which its real kernel gives other strides."""
        pairs = zip(leaves(result), gradient_layouts.real_strides(func, proxied))
        present = [(fake, real) for fake, real in pairs if fake is not None]
        return {
            (len(self.nodes), position): real
            for position, (fake, real) in enumerate(present)
            if real and len(real) == fake.ndim and real != hints(self.geometry(fake)[1])
        }


def _has_certain_layout(node: Node) -> bool:
    """Return whether the real kernel of a node is sure to lay out its results as the fake kernel did."""
    if traits.has(node, Trait.MATMUL) and not node.writes:  # always contiguous
        return True
    return node.op.fn is aten.empty_strided.default or (traits.has(node, Trait.ATEN) and is_view(node))
