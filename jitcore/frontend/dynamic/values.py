"""Sizes and Python numbers that vary between calls. The program gets run-time numbers for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from jitcore import _torch
from jitcore.frontend.dynamic.numbers import distinct_copy
from jitcore.frontend.dynamic.profile import Observer, ShapeProfile
from jitcore.ir.trace import Kind, Node, Variation
from jitcore.ir.values import Proxy, Value

if TYPE_CHECKING:
    from jitcore.frontend.guards.sources import GuardSource
    from jitcore.frontend.recorder import Recorder


def _has_changed(variation: Variation, proxy: Proxy) -> bool:
    """Sizes of 0 and 1 decide what broadcasts, so they are never symbols."""
    counts = zip((*(variation.sizes or ()), *(variation.strides or ())), (*proxy.shape, *proxy.strides))
    return any(count and size > 1 for count, size in counts)


class DynamicValues:
    """Keeps `values`. Whatever is not among them is the same in every call that passes the guards and checks."""

    def __init__(self, recorder: Recorder, profile: ShapeProfile | None) -> None:
        self.recorder = recorder
        self.observer = Observer(profile) if profile and profile.dynamic is not False else None
        self.everything = bool(profile and profile.dynamic)
        self.declared = {f"args[{n}]": sizes for n, sizes in profile.declared.items()} if profile else {}
        self.values: dict[Value, Variation] = {}
        self.variables: dict[Value, str] = {}  # the prologue's name for each number that it reads
        self.exact: list[tuple[int, str]] = []  # after which line of the prologue a test of the exact value could stand
        self.frozen = False

    def __contains__(self, obj: Any) -> bool:
        return bool(self.values) and self.recorder.builder.known(obj) in self.values

    def _note_exact(self, failure: str) -> None:
        self.exact.append((len(self.recorder.sources.script.lines), failure))

    def input_tensor(self, proxy: Proxy, tensor: torch.Tensor, shadow: GuardSource) -> bool:
        """Whether its layout is left to the trace's own guards."""
        if self.observer is None:
            return False
        is_state = isinstance(tensor, torch.nn.Parameter) or shadow.is_module_state
        declared = self.declared.get(shadow.source) or _torch.marked_dynamic(tensor)
        found = {}
        for position, member in enumerate(proxy.family):
            variation = self.observer.tensor((shadow.path, position, member.dtype), member.layout)
            alike = declared if member.ndim == proxy.ndim else ()
            if any(wanted := (True,) * member.ndim if self.everything and not is_state else alike):
                counts = zip(variation.sizes or [0] * member.ndim, wanted)
                variation = Variation(None, tuple(count or -expected for count, expected in counts))
            found[member] = variation if variation.sizes else Variation(None, (0,) * member.ndim, (0,) * member.ndim)
        if not any(_has_changed(variation, member) for member, variation in found.items()):
            return False
        self.values.update(found.items())
        self._note_exact(f"({shadow.variable}.shape, {shadow.variable}.stride()) != {proxy.layout}")
        return True

    def input_number(self, number: Any, expression: str, subject: str, store: Callable[[Any], Any]) -> Any:
        """A number that was read from an older object. If it varies, `store` puts a copy with its own identity there.

        That way the program gets the copy by whichever way it goes on to read it.
        """
        variation = self.observer and self.observer.number(subject, number)
        if not variation and self.observer and expression in self.declared:
            variation = Variation(number, (-1,))
        if not variation:
            return None
        builder, sources = self.recorder.builder, self.recorder.sources
        store(copy := distinct_copy(number))
        value = builder.define(copy, "" if expression.startswith("args[") else subject.removeprefix("self."))
        builder.inputs[value], self.values[value] = copy, variation
        variable = self.variables[value] = sources.script.bind(value.name, expression)
        kind, huge = type(number).__name__, f" or abs({variable}) >> 62" if type(number) is int else ""
        sources.guard(f"type({variable}) is not {kind}{huge}", f"{subject} is of type {kind}", variable)
        self._note_exact(f"{variable} != {sources.script.constant(number)}")
        return copy

    def follow(self, node: Node, numbers: dict[Value, Any]) -> None:
        """Note which results of a node vary. `numbers` are those that are Python objects, with their values."""
        if self.observer is None:
            return
        if node.op.kind is Kind.NUMBER:
            self.values.update((value, Variation(number)) for value, number in numbers.items())
            return
        inherited = self.everything or (bool(self.values) and any(value in self.values for value in node.inputs))
        for position, out in enumerate(node.outputs):
            key = node.location, node.op.name, position
            if isinstance(out, Proxy):
                found = {m: self.observer.tensor((key, n), m.layout, node.location) for n, m in enumerate(out.family)}
                if inherited or any(_has_changed(variation, member) for member, variation in found.items()):
                    self.values.update(found.items())
            elif node.op.bodies and out in numbers and node.op.kind is Kind.SOURCE:
                self.values[out] = Variation(numbers[out])
            elif len(node.outputs) == 1 and (number := self.observer.number(key, numbers.get(out), node.location)):
                self.values[out] = number

    def takes(self, values: Any) -> bool:
        """Whether lowering can give an op these arguments."""
        return all(
            isinstance(v, Proxy) or (v in self.values and type(self.values[v].seen) in (int, float)) for v in values
        )
