"""Tracks which values of a source trace are dynamic: tensors whose layout, and numbers whose value, may differ."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.dynamic.expressions import Expressions
from jitcore.frontend.dynamic.numbers import distinct_copy
from jitcore.frontend.dynamic.profile import ShapeObserver, ShapeProfile
from jitcore.frontend.guards.facts import PlainRead, PlainTest, Read, TypeTest
from jitcore.frontend.guards.tracker import Dynamics, GuardSource, SourceTracker, Store
from jitcore.frontend.value_table import ValueTable
from jitcore.ir.checks import MAX_INT_BITS
from jitcore.ir.trace import Kind, Node, Variation
from jitcore.ir.values import Proxy, Value, leaves, map_leaves

_MAX_NAMED = 3  # the arguments of a call that a message names
_OFTEN = 2  # as a count of earlier values, this keeps lowering from specializing a number


def _any_layout_varies(variations: dict[Proxy, Variation]) -> bool:
    """Return whether any of these proxies has a size or stride that varies and is now greater than 1.

    Sizes of 0 and 1 decide what broadcasts, so they never become symbols.
    """
    for proxy, variation in variations.items():
        counts = (*(variation.sizes or ()), *(variation.strides or ()))
        if any(count and size > 1 for count, size in zip(counts, (*proxy.shape, *proxy.strides))):
            return True
    return False


def _input_variation(observed: Variation, requested: tuple[bool, ...], ndim: int) -> Variation:
    """Return the variation of an input, from what was observed and which of its sizes the user has made dynamic."""
    if any(requested):
        counts = zip(observed.sizes or (0,) * ndim, requested)
        return Variation(None, tuple(count or (-1 if is_requested else 0) for count, is_requested in counts))
    return observed if observed.sizes else Variation(None, (0,) * ndim, (0,) * ndim)


class DynamicValues:
    """The dynamic values of one recording.

    Any other tensor has the same layout in every call that passes the guards and checks.
    """

    def __init__(self, table: ValueTable, sources: SourceTracker, profile: ShapeProfile | None) -> None:
        self._table, self._sources = table, sources
        # Without an observer, nothing is dynamic.
        self.observer = ShapeObserver(profile) if profile and profile.dynamic is not False else None
        self._all_dynamic = bool(profile and profile.dynamic)
        self._declared = {f"args[{n}]": sizes for n, sizes in profile.declared.items()} if profile else {}
        self.values: dict[Value, Variation] = {}
        self.variables: dict[Value, str] = {}  # the prologue's variable for each dynamic number that is an input
        self._subjects: dict[Value, str] = {}  # what messages call each of those
        self.expressions = Expressions(table, sources, self.variables)
        if profile and (observer := self.observer):
            sources.dynamics = Dynamics(observer.has_changed, observer.number, self.expressions.of, profile.appended)
        # By id, each result of a cached function that holds lists: itself, its value, and what the program got for it.
        self.cached_results: dict[int, tuple[Any, Value, Any]] = {}
        # For each dynamic input, the prologue's length once it was read, and a test that is true if it has changed.
        # A recording that falls back uses these tests as guards.
        self.static_guards: list[tuple[int, str]] = []
        self.floats_vary = False  # whether each float that an op gives is dynamic from the first recording on
        self.frozen = False  # whether the trace depends on a dynamic value in a way that only exact guards cover

    def __contains__(self, obj: Any) -> bool:
        """Return whether the program's object `obj` is a dynamic tensor or number."""
        return bool(self.values) and self._table.known(obj) in self.values

    def _note_static_guard(self, failure: str) -> None:
        self.static_guards.append((len(self._sources.script.lines), failure))

    def input_tensor(self, proxy: Proxy, tensor: torch.Tensor, source: GuardSource) -> bool:
        """Observe an input tensor, and return whether it is dynamic.

        The prologue must not guard the sizes and strides of a dynamic tensor, since the trace gets guards of its own.
        """
        if self.observer is None:
            return False
        is_state = isinstance(tensor, torch.nn.Parameter) or source.is_module_state
        declared = self._declared.get(source.expression) or _torch.marked_dynamic(tensor)
        variations = {}
        for position, member in enumerate(proxy.family):
            observed = self.observer.tensor((source.path, position, member.dtype), member.layout)
            if self._all_dynamic and not is_state:
                requested = (True,) * member.ndim
            else:
                requested = declared if member.ndim == proxy.ndim else ()
            variations[member] = _input_variation(observed, requested, member.ndim)
        if not _any_layout_varies(variations):
            return False
        self.values.update(variations.items())
        self._note_static_guard(f"({source.variable}.shape, {source.variable}.stride()) != {proxy.layout}")
        return True

    def input_number(self, number: Any, expression: str, subject: str, store: Store | None, read: Read | None) -> Any:
        """Observe a number that the prologue reads by `expression`, and that messages call `subject`.

        If the number is dynamic, make a copy of it an input of the trace, guard only its type, and return the copy.
        `store` puts the copy in the number's place, so that the program gets the copy however it goes on to read it.
        Return None if the number is not dynamic. A text is only passed here once it is known to change, and so is a
        number without a `store`.
        """
        if self.observer is None:
            return None
        is_known_to_change = store is None or type(number) in kinds.TEXTS
        variation = Variation(number) if is_known_to_change else self.observer.number(subject, number)
        if variation is None and expression in self._declared:
            variation = Variation(number, (-1,))
        if variation is None or (copy := self.add_input(variation, expression, subject, read)) is None:
            return None
        if store:
            store(copy)
        return copy

    def add_input(self, variation: Variation, expression: str, subject: str, read: Read | None = None) -> Any:
        """Make the result of the prologue's `expression` an input of the trace, of which only the type is guarded.

        Return the run-time number for it, which equals `variation.seen`, or None if there can be no such object.
        """
        if (copy := distinct_copy(number := variation.seen)) is None:
            return None
        value = self._table.define(copy, "" if expression.startswith("args[") else subject.removeprefix("self."))
        self._table.inputs[value], self.values[value] = copy, variation

        sources, script = self._sources, self._sources.script
        variable = self.variables[value] = script.bind(value.name, expression)
        script.describe_last_line(read and read._replace(variable=variable))
        cls, claim = script.constant(type(number)), f"{subject} is of type {type(number).__name__}"
        failure = f"type({variable}) is not {cls}"
        if type(number) is int:
            failure += f" or abs({variable}) >> {MAX_INT_BITS}"
        fact = PlainTest(failure) if type(number) is int else TypeTest(variable, cls, permanent=True)
        sources.guard(failure, claim, variable, fact)
        self._subjects[value] = subject
        self._note_static_guard(f"{variable} != {script.constant(number)}")
        return copy

    def is_input_text(self, value: Value) -> bool:
        """Return whether `value` stands for a text that the prologue holds in a variable."""
        return value in self.variables and type(self.values[value].seen) in kinds.TEXTS

    def guard_text(self, value: Value) -> bool:
        """If `value` stands for a text that the prologue holds, guard that it is as recorded, and return True.

        A guard costs less than a check in the trace, both when it passes and when it fails.
        """
        if not self.is_input_text(value):
            return False
        variable, text = self.variables[value], self.values[value].seen
        self._sources.guard_value(variable, text, self._subjects[value], PlainRead(variable))
        self.values[value] = Variation(text, (0,))  # this tells lowering that it has no other values
        return True

    def compute_in_prologue(self, fn: Any, arguments: Any, result: Any) -> Any:
        """Make the prologue repeat a pure call on its own variables, and return what the program gets for `result`.

        A branch on a text, such as `mode == "train"`, then costs one guard and nothing in the trace.
        """
        sources, expression = self._sources, self.expressions.call(fn, *arguments)
        names = [self._subjects[arg] if type(arg) is Value else reprlib.repr(arg) for arg in leaves(arguments)]
        subject, read = f"{fn.__name__}({', '.join(names[:_MAX_NAMED])})", PlainRead(expression)
        if kinds.can_be_run_time(result):
            if (copy := self.add_input(Variation(result), expression, subject, read)) is not None:
                return copy
        elif type(result) is list or (type(result) is tuple and result):
            result = type(result)([*result])  # the function may have returned one of its arguments
            sources.add_source(result, expression, None, subject, read).is_changing = True
            return result
        return sources.track(result, expression, None, subject, read=read)

    def with_constant_texts(self, node: Node) -> Node:
        """Return a torch call's node with a guarded constant for each text of the prologue, which lowering needs."""
        texts = {value: self.values[value].seen for value in node.inputs if self.guard_text(value)}
        if not texts:
            return node
        args, kwargs = map_leaves(lambda x: texts.get(x, x) if type(x) is Value else x, (node.args, node.kwargs))
        return replace(node, args=args, kwargs=kwargs)

    def propagate(self, node: Node, numbers: dict[Value, Any]) -> None:
        """Observe the results of a node, and mark those that are dynamic.

        `numbers` holds the recorded value of each result that is a number or another atom.
        """
        if self.observer is None:
            return
        if node.op.kind is Kind.NUMBER:
            self.values.update((value, Variation(number)) for value, number in numbers.items())
            self.expressions.note(node)
            return
        has_dynamic_inputs = self._all_dynamic or (bool(self.values) and not self.values.keys().isdisjoint(node.inputs))
        for position, out in enumerate(node.outputs):
            key = node.location, node.op.name, position
            if isinstance(out, Proxy):
                variations = {
                    member: self.observer.tensor((key, n), member.layout, node.location)
                    for n, member in enumerate(out.family)
                }
                if has_dynamic_inputs or _any_layout_varies(variations):
                    self.values.update(variations.items())
            elif node.op.bodies and out in numbers and node.op.kind is Kind.SOURCE:  # a Function computed it from sizes
                self.values[out] = Variation(numbers[out])
            elif self.floats_vary and type(numbers.get(out)) is float:
                self.values[out] = Variation(numbers[out], (_OFTEN,))
            elif len(node.outputs) == 1 and (variation := self.observer.number(key, numbers.get(out), node.location)):
                self.values[out] = variation

    def can_lower(self, arguments: Iterable[Value]) -> bool:
        """Return whether lowering can give these values to an op: each is a tensor, or a dynamic int or float."""
        return all(
            isinstance(value, Proxy) or (value in self.values and type(self.values[value].seen) in (int, float))
            for value in arguments
        )
