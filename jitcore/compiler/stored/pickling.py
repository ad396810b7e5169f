"""Turns traces into bytes and back, with references in place of the objects that must not be copied."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

from jitcore import _torch
from jitcore._process import collector_paused
from jitcore.ir import prims, sizes
from jitcore.ir.sizes import Factor, Formula, Size, Sym, Symbol
from jitcore.ir.trace import Op
from jitcore.kernel.machines import Machine


def dumps(item: Any, shared: Sequence[Any]) -> bytes:
    """Pickle an object, with only the position in `shared` of each object there. Plain containers cannot be shared."""
    pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.references = _constants() | {id(each): (_shared, (n,)) for n, each in enumerate(shared)}
    with collector_paused():
        pickler.dump(item)
    return file.getvalue()


def loads(data: bytes, shared: Sequence[Any]) -> Any:
    """Unpickle a result of `dumps`, and take its shared objects from the same positions in `shared`."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.shared = shared
    with collector_paused():
        return unpickler.load()


class _Pickler(pickle.Pickler):
    references: dict[int, Any]  # by id, how to find each object that is not copied

    def reducer_override(self, item: Any) -> Any:
        if reference := self.references.get(id(item)):
            return reference
        reducer = _REDUCERS.get(type(item))
        return reducer(item) if reducer else NotImplemented


class _Unpickler(pickle.Unpickler):
    shared: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.shared.__getitem__ if found is _shared else found


def _shared(position: int) -> Any:
    """Stand in a pickle for the look-up of a shared object."""
    raise TypeError("only `loads` knows the shared objects")


@cache
def _constants() -> dict[int, Any]:
    """Return a reference to each op and machine that is one of jitcore's constants, which code compares by identity."""
    modules = [(name, module) for name, module in [*sys.modules.items()] if name.startswith("jitcore.")]
    found: dict[int, Any] = {
        id(value): (_attribute, (home, name))
        for home, module in modules
        for name, value in vars(module).items()
        if type(value) in (Op, Machine)
    }
    return found | {id(op): (_primitive, (name,)) for name, op in prims.OPS.items()}


def _attribute(module: str, path: str) -> Any:
    return reduce(getattr, path.split("."), importlib.import_module(module))


def _primitive(name: str) -> Op:
    return prims.OPS[name]


# Factors are ordered by when this process made them. So each is made anew, and each polynomial is normalised again.


def _formula(template: str, args: tuple[Any, ...], low: int | None) -> Factor:
    return sizes.opaque(template, args, low).factors[0]


def _polynomial(terms: list[tuple[tuple[Factor, ...], int]]) -> Size:
    return sum(scale * sizes.product(map(sizes.of, factors)) for factors, scale in terms)


def _reduce_formula(formula: Formula) -> Any:
    if sizes.is_opaque_size(formula):
        return _formula, (formula.template, formula.args, formula.low)
    return Formula, (formula.template, formula.args), {"low": formula.low}


_REDUCERS: dict[type, Any] = {
    Symbol: lambda symbol: (Symbol, (symbol.name, symbol.hint, symbol.low), {"meaning": symbol.meaning}),
    Formula: _reduce_formula,
    Sym: lambda size: (_polynomial, ([*size.terms.items()],)),
    _torch.OpOverload: lambda op: (_attribute, ("torch", f"ops.{op}")),
    _torch.OpOverloadPacket: lambda op: (_attribute, ("torch", f"ops.{op}")),
}
