"""Gives a GPU's matrix library the arithmetic after a product that it can do before it stores the result.

    the program                        becomes                   if
    a @ b + bias                       addmm(bias, a, b)         the sum has to be stored anyway
    _scaled_mm(a, b, ...) * s + bias   its scale and its bias    the same
    x + a @ b, addmm(x, a, b)          x.addmm_(a, b)            x is in memory, and nothing reads it afterwards
    x += a @ b                         x.addmm_(a, b)            x is an input, such as a gradient

Any other sum stays with the kernel that reads it, where it is free. It must not become an `addmm` of a matrix that is
not in place, since that first copies the matrix. The library rounds once where eager rounds twice. Float16 is left
as it is, because its product may overflow in eager where the sum would not.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from jitcore.fake_tracing.tracer import library_op
from jitcore.ir import layout, prims, traits
from jitcore.ir.layout import Shape
from jitcore.ir.trace import Kind, Node, Op, Renaming, Trace
from jitcore.ir.values import Proxy
from jitcore.kernel.machines import CPU, Machine
from jitcore.passes.product_epilogues.uses import Uses

_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
_IN_PLACE = {"mm": "addmm_", "addmm": "addmm_", "bmm": "baddbmm_", "baddbmm": "baddbmm_"}
_PRODUCTS = {f"aten.{name}.default" for name in (*_IN_PLACE, "_scaled_mm")}
_ADD, _SUB, _MUL = (prims.OPS[name] for name in ("add", "sub", "mul"))


def product_epilogues(trace: Trace, machines: Callable[[torch.device], Machine | None]) -> Trace:
    """Return the trace with each product doing the sum or the scaling after it, where that spares memory traffic."""
    products = [
        node
        for node in trace.nodes
        if node.op.name in _PRODUCTS
        and node.result.dtype in _DTYPES
        and machines(node.result.device) not in (None, CPU)
        if all(isinstance(arg, Proxy) and arg.numel != 0 and not arg.lazy for arg in node.args[:2])
    ]
    if not products:
        return trace.derive("product epilogues", trace.nodes)
    rewriter = _Rewriter(trace)
    for product in products:
        rewriter.rewrite(product)
    nodes = [rewriter.renaming.node(new) for node in trace.nodes for new in rewriter.replaced.get(node, [node])]
    return trace.derive("product epilogues", nodes, rewriter.renaming)


@cache
def _aten(name: str) -> Op:
    return library_op(getattr(torch.ops.aten, name).default)


def _are_alike(a: Proxy, b: Proxy) -> bool:
    """Return whether two tensors have the same shape, and their elements lie in the same order."""
    return a.shape == b.shape and layout.equivalent(a.shape, a.strides, b.strides)


def _covers(view: Proxy, base: Proxy) -> bool:
    """Return whether a view has each element of a dense tensor once."""
    is_dense = layout.is_dense(*view.layout) and layout.is_dense(*base.layout)
    return is_dense and view.numel == base.numel and view.offset == base.offset


def _operands(user: Node, value: Proxy) -> tuple[Proxy, Any] | None:
    """Return the view of all of `value` that a binary primitive takes, and then its other operand."""
    views = [arg for arg in user.args if isinstance(arg, Proxy) and arg.storage is value.storage]
    if len(views) != 1 or not _covers(view := views[0], value) or view.shape != user.result.shape:
        return None
    return view, user.args[user.args[0] is view]


def _as_result(x: Proxy, view: Proxy, result: Proxy) -> Shape | None:
    """Return the strides at which `x` has the shape of a product's `result`, when it pairs off with `view` of that."""
    if _are_alike(x, view):
        return result.strides
    # The library can also store columns in place of rows.
    is_transposed = result.ndim == 2 and view.shape == x.shape and layout.is_dense(*x.layout)
    if is_transposed and _are_alike(view, result):
        return x.strides
    is_transposed &= view.layout == (result.shape[::-1], result.strides[::-1])
    return x.strides[::-1] if is_transposed else None


class _Rewriter:
    """Collects the nodes that replace others. A sum that is made in place moves to its addend's storage."""

    def __init__(self, trace: Trace) -> None:
        self._uses, self._names = Uses(trace), trace.names
        self._stored: set[Proxy] = set()  # the sums that a product now stores
        self.replaced: dict[Node, list[Node]] = {}
        self.renaming = Renaming()

    def rewrite(self, product: Node) -> None:
        name, user = traits.name(product), self._uses.sole_user(product.result)
        if name == "_scaled_mm":
            self._scaled(product)
        elif name in ("addmm", "baddbmm"):
            self._overwrite_addend(product)
        elif user and user.op in (_ADD, _SUB) and user not in self.replaced:
            view, x = _operands(user, product.result) or (None, None)
            if view and isinstance(x, Proxy) and x.shape == view.shape:
                self._accumulate(product, user, view, x)
            elif name == "mm":
                self._add_bias(product, user)

    def _view(self, x: Proxy, shape: Shape, strides: Shape, like: Node) -> Node:
        """Return the node of a view that starts where `x` does. It can stand wherever the base of `x` is defined."""
        base, out = self._uses.base(x), replace(x, name=self._names.fresh(), shape=shape, strides=strides)
        return Node(prims.OPS["strided"], (base, shape, strides, x.offset - base.offset), {}, out, (), like.location)

    def _define(self, out: Proxy, x: Proxy, like: Node) -> Node:
        """Return the node that makes `out` a view of the memory that `x` fills, in place of a result of its own."""
        base = self._uses.base(x)
        self.renaming.add(out, replace(out, storage=self.renaming.storages.get(x.storage, x.storage)))
        self._stored.add(out)
        return Node(prims.OPS["strided"], (base, *out.layout, 0), {}, out, (), like.location)

    def _replace(self, product: Node, nodes: list[Node], last: Node, after: list[Node], *, early: bool) -> None:
        """Put `nodes` in the place of the product if `early`, or else in that of `last`, which `after` follows."""
        self.replaced[product], self.replaced[last] = (nodes, after) if early else ([], nodes + after)
        self.replaced.update((view, []) for view in self._uses.views[product.result.storage])

    def _plain_copies(self, value: Proxy) -> list[Node]:
        """Return the copy that is a value's only use and has its layout, as `+=` on a temporary leaves, or no node."""
        user = self._uses.sole_user(value)
        is_copy = user and user.op is prims.OPS["copy"] and user.args[0] is value
        return [user] if user and is_copy and _are_alike(value, user.result) else []

    # Sums in place

    def _is_spare(self, x: Proxy, user: Node) -> bool:
        """Return whether the result of `user` can take the memory of `x`, which would have been stored anyway."""
        uses, base = self._uses, self._uses.base(x)
        if not (uses.is_dead_after(x, user) and _covers(x, base) and base.offset == 0 and _are_alike(x, user.result)):
            return False
        is_inlined = uses.producer[base].op.kind is Kind.POINTWISE and len(uses.users[x.storage]) == 1
        return base in self._stored or not is_inlined

    def _overwrite_addend(self, product: Node) -> None:
        x, *factors = product.args
        if isinstance(x, Proxy) and self._is_spare(x, product) and all(x.storage is not f.storage for f in factors):
            call = replace(product, op=_aten(_IN_PLACE[traits.name(product)]), result=None, writes=(x,))
            self.replaced[product] = [call, self._define(product.result, x, product)]

    def _write_back(self, user: Node, x: Proxy) -> Node | None:
        """Return the node that at once copies a sum over its own addend, as `x += y` does."""
        write = self._uses.sole_user(user.result)
        is_copy = write and write.op is prims.OPS["copy_"] and write.args[0] is x and write.args[1] is user.result
        return write if write and is_copy and not self._uses.between(user, write) else None

    def _accumulate(self, product: Node, user: Node, view: Proxy, x: Proxy) -> None:
        uses, result, write = self._uses, product.result, self._write_back(user, x)
        strides = _as_result(x, view, result)
        if strides is None or x.storage in {factor.storage for factor in product.args}:
            return
        if not (write or self._is_spare(x, user)) or (user.op is _SUB and user.args[0] is not x):
            return
        early = self._can_write_early(x, product, user)
        if not (early or uses.can_delay(product, user)):
            return
        target = self._view(x, result.shape, strides, product)
        args, kwargs = (target.result, *product.args), {"alpha": -1} if user.op is _SUB else {}
        call = Node(_aten(_IN_PLACE[traits.name(product)]), args, kwargs, None, args[:1], product.location)
        self._replace(product, [target, call], user, [] if write else [self._define(user.result, x, user)], early=early)
        if write:
            self.replaced[write] = []
        else:
            self.replaced |= {copy: [self._define(copy.result, x, copy)] for copy in self._plain_copies(user.result)}

    def _can_write_early(self, x: Proxy, product: Node, user: Node) -> bool:
        """Return whether the write to `x` can move up from `user` to the product, with nothing seeing the change."""
        uses, passed = self._uses, self._uses.between(product, user)
        if not uses.is_ready(x, product, user) or not set(uses.users[x.storage]).isdisjoint(passed):
            return False
        return x.storage not in uses.inputs or not any(map(traits.orders_writes, passed))

    # Biases and scales

    def _bias(self, user: Node, value: Proxy, columns: Any) -> Proxy | None:
        """Return the tensor that `user` adds to each row of `value`, if it does only that and the library takes it."""
        view, bias = (user.op is _ADD and _operands(user, value)) or (None, None)
        if not (view and isinstance(bias, Proxy) and bias.ndim and _are_alike(view, user.result)):
            return None
        has_rows = (view.shape[-1], view.strides[-1]) == (bias.numel, bias.strides[-1]) == (columns, 1)
        return bias if has_rows and bias.shape[-1] == columns else None

    def _finish(self, product: Node, call: Node, before: list[Node], chain: list[Node], operands: list[Proxy]) -> None:
        """Replace a product and a `chain` of its users with `call`, which reads these further `operands` of theirs."""
        uses, last = self._uses, chain[-1]
        early = all(uses.is_ready(x, product, last) for x in operands)
        if early or uses.can_delay(product, last, operands):
            self._replace(product, [*before, call], last, [self._define(last.result, call.result, last)], early=early)
            for node in chain[:-1]:
                self.replaced.update((dropped, []) for dropped in (node, *uses.views[node.result.storage]))

    def _add_bias(self, product: Node, user: Node) -> None:
        chain = [user, *self._plain_copies(user.result)]
        if self._uses.escapes(chain[-1].result) and (bias := self._bias(user, product.result, product.result.shape[1])):
            vector = self._view(bias, (bias.numel,), (1,), user)
            call = replace(product, op=_aten("addmm"), args=(vector.result, *product.args))
            self._finish(product, call, [vector], chain, [bias])

    def _factor(self, user: Node, value: Proxy) -> Proxy | float | None:
        """Return the one number by which `user` multiplies all of `value`, if that is all it does."""
        view, factor = (user.op is _MUL and _operands(user, value)) or (None, None)
        is_scalar = type(factor) is float or (isinstance(factor, Proxy) and factor.numel == 1)
        return factor if view and is_scalar and _are_alike(view, user.result) else None

    def _emit(self, nodes: list[Node], name: str, *args: Any) -> Proxy:
        """Append a primitive to `nodes`, and return its result."""
        out = Proxy(self._names.fresh(), *prims.infer(name, args))
        nodes.append(Node(prims.OPS[name], args, {}, out, origin="_scaled_mm"))
        return out

    def _scaled(self, product: Node) -> None:
        """Fold factors into the first scale of a float8 product, and then a bias, which has to be of a half type."""
        named = traits.named_arguments(product.op.fn, product.args, product.kwargs)
        if named["bias"] is not None or named["scale_result"] is not None or not _has_plain_scales(named):
            return
        value, before, chain, operands = product.result, list[Node](), list[Node](), list[Proxy]()
        while (user := self._uses.sole_user(value)) and user not in self.replaced and named["bias"] is None:
            if isinstance(factor := self._factor(user, value), Proxy):
                operands.append(factor)
                before.append(self._view(factor, (), (), user))
                factor = self._emit(before, "cast", before[-1].result, torch.float32)
            if factor is not None:
                named["scale_a"] = self._emit(before, "mul", named["scale_a"], factor)
            elif value.dtype in prims.HALVES and (bias := self._bias(user, value, product.result.shape[1])):
                operands.append(bias)
                before.append(self._view(bias, (bias.numel,), (1,), user))
                named["bias"] = before[-1].result
            else:
                break
            value, chain = user.result, [*chain, user]
        if chain and self._uses.escapes(value):
            self._finish(product, replace(product, args=tuple(named.values()), kwargs={}), before, chain, operands)


def _has_plain_scales(named: dict[str, Any]) -> bool:
    """Return whether a float8 product has one scale for each operand, or one for each row and column of its result."""
    rows, columns = named["self"].shape[0], named["mat2"].shape[1]
    first, second = named["scale_a"], named["scale_b"]
    if not all(isinstance(scale, Proxy) and scale.dtype is torch.float32 for scale in (first, second)):
        return False
    return first.numel == second.numel == 1 or (first.shape, second.shape) == ((rows, 1), (1, columns))
