"""Keeps track of the places that a call reads and then writes, so that a hit loses no write of another thread.

A hit reads in its prologue and writes in its epilogue, with the whole trace in between. An *update* such as `n += 1` is
therefore done anew by the epilogue, on what the place holds by then. Wherever else the call depends on a value that it
overwrites, a generated function tests just before the epilogue that the value is still there.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.utils.hooks import BackwardHook

from jitcore import _torch
from jitcore.frontend.guards.consistency import is_unchanged, iterates_as
from jitcore.frontend.guards.keys import is_counter_of_hooks
from jitcore.frontend.guards.tracker import GuardSource, path_to, step_for
from jitcore.frontend.script import Script
from jitcore.frontend.value_table import ValueTable
from jitcore.ir import codegen
from jitcore.ir.nesting import walk
from jitcore.ir.trace import Node

# The functions of the nodes that register hooks.
_HOOKING = (_torch.register_hook, BackwardHook.setup_input_hook, BackwardHook.setup_output_hook)
_COMMUTATIVE = (operator.add, operator.mul)
# A `__setattr__` may do some arithmetic of its own before it stores a result.
_REMEMBERED_OPERATIONS = 8


class Epilogue(Protocol):
    """The part of a `Rebuilder` that tests for conflicts use."""

    script: Script
    named: dict[int, tuple[str, Any]]

    def expression(self, obj: Any) -> str: ...


class Update(NamedTuple):
    """A write of `op(old, operand)` to a place that held the number `old`."""

    op: Any
    operand: Any


@dataclass
class _Overwritten:
    """A place of an older object that the call read before it wrote to it."""

    path: str
    read: tuple[Any, ...]  # a function that reads the place, followed by its arguments
    before: Any
    # `before`, and then the result of each update. It is emptied once the call has written anything but an update.
    numbers: list[Any]


def _length_relied_on(source: GuardSource) -> int | None:
    """Return the former length of a list that the call appended to, if it has counted it or picked an appended item."""
    if not any(method is list.append for method, _, _ in source.writes):
        return None
    if source.dynamic_length is not None:
        return source.dynamic_length
    length = len(source.original)
    return length if any(index >= length for index, _ in source.run_time_keys.values()) else None


class Updates:
    """The places that one recorded call has read and then written."""

    def __init__(self, values: ValueTable) -> None:
        self._values = values
        # The latest operators, each with its two operands and its result.
        self._operations: deque[tuple[Any, Any, Any, Any]] = deque(maxlen=_REMEMBERED_OPERATIONS)
        self._places: dict[tuple[GuardSource, Any], _Overwritten | None] = {}  # None if it needs no test

    def note_arithmetic(self, fn: Any, left: Any, right: Any, result: Any) -> None:
        """Remember that the program has applied a binary operator to two atoms."""
        if type(left) in (int, float) and type(right) in (int, float):
            self._operations.appendleft((fn, left, right, result))

    def note_write(self, source: GuardSource, key: Any, value: Any, read: tuple[Any, ...] | None) -> Update | None:
        """Note that the call is about to write `value` to a place, and return the write as an update if it is one.

        `read` holds a function that reads the place, followed by its arguments. It is None for a place that gets no
        test of its own, such as an item of a sequence, which is tested as a whole.
        """
        if key not in source.seen:
            self._places.setdefault((source, key), None)
            return None
        before = source.seen[key]
        if (source, key) not in self._places:
            path = path_to(source, step_for(key))
            self._places[source, key] = _Overwritten(path, read, before, [before]) if read else None
        update = self._as_update(before, value)
        if place := self._places.get((source, key)):
            place.numbers = [*place.numbers, value] if update and place.numbers else []
        return update

    def _as_update(self, old: Any, new: Any) -> Update | None:
        for fn, left, right, result in self._operations:
            if result is new and left is old:
                return Update(fn, right)
            if result is new and right is old and fn in _COMMUTATIVE:
                return Update(fn, left)
        return None

    def conflict_tests(
        self, sources: Iterable[GuardSource], nodes: list[Node], epilogue: Epilogue
    ) -> list[tuple[str, str]]:
        """Return a path and a test for each place and container that the call both depends on and overwrites.

        A test is an expression in the names of the finished `epilogue`, and is true if the place has changed.
        """

        def call(fn: Any, *arguments: str) -> str:
            return f"{epilogue.script.constant(fn)}({', '.join(arguments)})"

        tests, name = [], epilogue.expression
        for place in self._depended_on(nodes, epilogue.named):
            read, *arguments = place.read
            now = call(read, *map(name, arguments))
            tests.append((place.path, f"not {call(is_unchanged, now, name(place.before))}"))
        for source in sources:
            if source.writes and source.contents is not None:
                tests.append(
                    (source.path, f"not {call(iterates_as, name(source.value), name(tuple(source.contents)))}")
                )
            elif (length := _length_relied_on(source)) is not None:
                tests.append((source.path, f"{call(list.__len__, name(source.value))} != {name(length)}"))
        return tests

    def _depended_on(self, nodes: list[Node], named: Container[int]) -> list[_Overwritten]:
        """Return the overwritten places, except those whose number is dynamic and served only to update them."""
        places = [
            place
            for (source, key), place in self._places.items()
            if place and not (is_counter_of_hooks(source, key) and any(n.op.fn in _HOOKING for n in walk(nodes)))
        ]
        place_of: dict[Any, _Overwritten] = {}  # by each run-time number, the place that it was only used to update
        for place in places:
            values = [self._values.known(number) for number in place.numbers]
            if all(values) and not any(id(number) in named for number in place.numbers):
                place_of.update(dict.fromkeys(values, place))
        only_updated = {id(place) for place in place_of.values()}
        for node in walk(nodes) if place_of else ():
            for place in filter(None, map(place_of.get, node.inputs)):
                if not node.outputs or place_of.get(node.outputs[0]) is not place:
                    only_updated.discard(id(place))
        return [place for place in places if id(place) not in only_updated]


def conflict_finder(
    script: Script, parameters: list[str], tests: list[tuple[str, str]]
) -> Callable[..., str | None] | None:
    """Return a function of the epilogue's `parameters` that returns the path of a place which has changed, or None.

    `tests` holds a path and a test for each place, in the names of the epilogue's `script`. Without any, return None.
    """
    if not tests:
        return None
    body = "".join(f"    if {test}: return {path!r}\n" for path, test in tests)
    return codegen.define("find_conflict", f"def find_conflict({', '.join(parameters)}):\n{body}", script.namespace)
