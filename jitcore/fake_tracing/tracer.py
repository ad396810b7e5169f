"""The dispatch mode that turns ops on fake tensors into nodes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from jitcore import _torch
from jitcore._process import alone_and_quiet
from jitcore.fake_tracing import gradient_layouts, statistics
from jitcore.fake_tracing.symbols import Symbols
from jitcore.ir import codegen, layout, prims, traits, wrapping
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, hint, hints
from jitcore.ir.trace import Kind, Location, Node, Op, Renaming, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Names, Proxy, Storage, leaves, map_leaves
from jitcore.ir.wrapping import is_portable

aten = torch.ops.aten


class Unlowerable(Exception):
    """A source node has to stay opaque. Without `node`, it is whichever one is being lowered."""

    def __init__(self, reason: str, node: Node | None = None, *, layout_known: bool = False) -> None:
        super().__init__(reason)
        self.node, self.layout_known = node, layout_known


class Specialized(BaseException):
    """The source node in `args` needs the value of a symbol that keeps changing. No handler of torch's catches this."""


@cache
def library_op(overload: Any, effectful: bool = False) -> Op:
    random = traits.has(overload, Trait.DRAWS)
    return Op(codegen.path_to(overload) or "", overload, Kind.LIBRARY, ordered=effectful or random, random=random)


def symbolic_strides(shape: Shape, observed: Shape, guessed: Shape) -> Shape:
    """Strides that eager gave, as expressions. `guessed` are those of the fake kernel."""

    def gap(dim: int) -> Size:
        equal = [stride for stride in guessed if hint(stride) == observed[dim]]
        if not equal and hint(shape[dim]) > 1 and hints(shape) != shape:
            raise Unlowerable("its fake kernel gives wrong strides")
        return equal[0] if equal else observed[dim]

    return layout.explain_strides(shape, hints(shape), observed, gap)


class Tracer(_torch.TorchDispatchMode):
    def __init__(self, names: Names, symbols: Symbols) -> None:
        super().__init__()
        self.names, self.symbols = names, symbols
        self.fake_mode = _torch.FakeTensorMode(allow_fallback_kernels=False, shape_env=symbols.env if symbols else None)
        self.nodes: list[Node] = []
        self.fakes: list[torch.Tensor] = []  # kept alive, since their ids are keys
        self.proxies: dict[int, Proxy] = {}
        self.storages: dict[int, Storage] = {}
        self.forward = True
        self.has_dtensors = False
        self.locate: Callable[[], Location | None] = lambda: None
        self.corrections: dict[tuple[int, int], Shape] = {}  # observed strides, by node and result number

    @contextmanager
    def active(self) -> Iterator[None]:
        """Trace, quietly: the recording has already shown the program's warnings, and a failure here is handled."""
        log = logging.getLogger(_torch.FakeTensor.__module__)
        with alone_and_quiet(), _torch.without_saved_tensor_hooks(), _torch.without_modes(), self.fake_mode, self:
            log.disabled, was_disabled = True, log.disabled
            try:
                yield
            finally:
                log.disabled = was_disabled

    def bind(self, fake: torch.Tensor, proxy: Proxy) -> None:
        self.fakes.append(fake)
        self.proxies[id(fake)] = proxy
        self.storages[_torch.storage_id(fake)] = proxy.storage

    def placeholder(self, proxy: Proxy) -> torch.Tensor:
        geometry = map_leaves(self.symbols.to_torch, (*proxy.layout, proxy.offset))
        if proxy.wrapping:
            inner = [self.placeholder(part) for part in proxy.inner]
            self.has_dtensors |= proxy.wrapping.distributed
            return inner[0] if proxy.wrapping.pending else proxy.wrapping(*geometry[:2], *inner)
        with self._symbolically():
            self.bind(fake := _torch.fake_like(self.fake_mode, proxy, *geometry), proxy)
        return fake

    def _symbolically(self) -> AbstractContextManager[None]:
        """Only below autograd, where it cannot swap a composite op for one that draws or rounds otherwise."""
        return _torch.python_dispatcher() if self.symbols else nullcontext()

    def geometry(self, fake: torch.Tensor) -> tuple[Shape, Shape, Size]:
        shape = tuple(map(self.symbols.dimension, fake.shape))
        return shape, tuple(map(self.symbols.from_torch, fake.stride())), self.symbols.from_torch(fake.storage_offset())

    def proxy_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return self.symbols.from_torch(leaf)
        if wrapping.is_wrapper(leaf):
            return self._describe(leaf)
        if id(leaf) not in self.proxies:
            raise Unlowerable("it uses a tensor that is not among its arguments")
        return self.proxies[id(leaf)]

    def _describe(self, fake: Any) -> Proxy:
        """A wrapper, which no node defines."""
        if not is_portable(recipe := wrapping.Wrapping(fake)):
            raise Unlowerable(f"it makes a {type(fake).__name__} whose context holds tensors or sizes")
        inner = tuple(map(self.proxy_of, wrapping.inner_tensors(fake)))
        return Proxy(self.names.fresh(), fake.dtype, fake.device, *self.geometry(fake), wrapping=recipe, inner=inner)

    def rename(self, start: int, fakes_start: int, renaming: Renaming) -> None:
        """Apply a renaming to the nodes and fake tensors made since the given counts."""
        self.nodes[start:] = [renaming.node(node) for node in self.nodes[start:]]
        for fake in self.fakes[fakes_start:]:
            proxy = self.proxies[id(fake)] = renaming(self.proxies[id(fake)])
            self.storages[_torch.storage_id(fake)] = proxy.storage

    def _define(self, fake: Any) -> Proxy | None:
        if not isinstance(fake, torch.Tensor) or id(fake) in self.proxies:
            return None
        if fake.layout is not torch.strided or fake._is_zerotensor():
            raise Unlowerable("it makes a tensor without strides")
        storage = self.storages.get(_torch.storage_id(fake)) or Storage()
        proxy = Proxy(
            self.names.fresh(), fake.dtype, fake.device, *self.geometry(fake), storage, _torch.has_lazy_bits(fake)
        )
        self.bind(fake, proxy)
        return proxy

    def _emit(self, op: Op, args: Any, kwargs: Any, result: Any, writes: Any = ()) -> Node:
        node = Node(op, args, kwargs, map_leaves(self._define, result), writes, self.locate())
        self.nodes.append(node)
        return node

    def _constant(self, real: torch.Tensor) -> torch.Tensor:
        """A tensor that a call such as `torch.tensor` made from Python numbers."""
        fake = aten.empty_strided.default(real.shape, real.stride(), dtype=real.dtype, device=real.device)
        if real.ndim or real.is_meta:
            self._emit(library_op(aten.clone.default), (real,), {}, fake)
        else:
            with _torch.without_modes():
                value = real.item()
            self._emit(library_op(aten.full.default), ([], value), {"dtype": real.dtype, "device": real.device}, fake)
        return fake

    def _view(self, base: Proxy, fake: torch.Tensor) -> None:
        """Views by absolute offset become relative ones, since the offsets of inputs may change."""
        shape, strides, offset = self.geometry(fake)
        self._emit(prims.OPS["strided"], (base, shape, strides, offset - base.offset), {}, fake)

    def _corrected(self, result: Any) -> Any:
        position = iter(range(1 << 30))

        def correct(fake: Any) -> Any:
            strides = (
                self.corrections.get((len(self.nodes), next(position))) if isinstance(fake, torch.Tensor) else None
            )
            if strides is None:
                return fake
            shape, own, _ = self.geometry(fake)
            same = layout.equivalent(hints(shape), hints(own), strides)
            strides = map_leaves(self.symbols.to_torch, symbolic_strides(shape, strides, own))
            return fake.as_strided(fake.shape, strides) if same else fake.new_empty_strided(fake.shape, strides)

        return map_leaves(correct, result)

    def _real_layouts(self, func: Any, symbols: Any, result: Any) -> dict[tuple[int, int], Shape]:
        pairs = [
            pair for pair in zip(leaves(result), gradient_layouts.real_strides(func, symbols)) if pair[0] is not None
        ]
        wrong = (
            (n, real)
            for n, (fake, real) in enumerate(pairs)
            if real and len(real) == fake.ndim and real != hints(self.geometry(fake)[1])
        )
        return {(len(self.nodes), n): real for n, real in wrong}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(cls, "__tensor_flatten__") for cls in types):
            self.has_dtensors |= any(cls.__name__ == "DTensor" for cls in types)
            return NotImplemented  # the subclass goes first, and its ops on what it wraps come here
        if func.namespace == "prim" or (self.has_dtensors and _torch.is_dtensors_own_work()):
            return func(*args, **kwargs or {})
        if composite := _torch.composite_kernel(func):  # a subclass calls these below autograd, where they stay whole
            with self:
                return composite(*args, **kwargs or {})
        with self._symbolically():
            return self._trace(func, args, kwargs or {})

    def _trace(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.lift_fresh.default:
            return args[0] if id(args[0]) in self.proxies else self._constant(args[0])
        if traits.has(func, Trait.STATEFUL):
            raise Unlowerable(f"{func} depends on more than its arguments")
        symbols = map_leaves(self.proxy_of, (args, kwargs))
        if self.forward and gradient_layouts.needs_eager_autograd(func, args, symbols):
            raise Unlowerable(f"{func} would give its gradient other strides", layout_known=True)
        if self.has_dtensors and library_op(func).random:
            raise Unlowerable("DTensor keeps the state of its generator in Python")
        if func is aten.select.int and self.symbols:  # torch 2.10 takes a symbolic index to be in range
            size, index = args[0].shape[args[1]], args[2]
            if not -size <= index < size:
                raise IndexError("an index is out of range")
        written = list(traits.written_arguments(func, args, kwargs))
        result = statistics.with_real_dtypes(func, args, func(*args, **kwargs))
        if func is aten.detach.default:
            self.bind(result, symbols[0][0])
        elif torch.Tag.inplace_view in func.tags:
            self._view(self.proxies.pop(id(args[0])), args[0])
        elif func is aten.as_strided.default and not symbols[0][0].lazy:
            self._view(symbols[0][0], result)
        elif result is None or any(isinstance(leaf, torch.Tensor) for leaf in leaves(result)):
            writes = tuple(self.proxies[id(fake)] for fake in written)
            now, before = [*map(self.geometry, written)], [(*proxy.layout, proxy.offset) for proxy in writes]
            if map_leaves(hint, now) != map_leaves(hint, before):
                raise Unlowerable(f"{func} resizes an argument")
            validating = self.forward and traits.has(func, Trait.CHECKS_VALUES)
            op = library_op(func, traits.has(func, Trait.CUSTOM) or validating or (result is None and not writes))
            if not self.forward and not writes:
                self.corrections = self._real_layouts(func, symbols, result)
            result = self._corrected(result) if self.corrections else result
            node = self._emit(op, symbols[0], symbols[1], result, writes)
            is_contiguous = traits.has(func, Trait.MATMUL) and not writes
            is_known = (
                is_contiguous or func is aten.empty_strided.default or (traits.has(func, Trait.ATEN) and is_view(node))
            )
            node.unverified = not is_known
        return result
