"""Rewrites a prologue so that one comparison of a dict's version stands for all the guards on what the dict holds.

The pruned function keeps the prologue's order, and reads each object from the call's arguments as the prologue does:

    linear = modules['linear']
    if type(linear) is not Linear: return 81
    dict_7 = linear.__dict__
    if _version(dict_7) != _versions[7]: _changed[7] = _check_2(dict_7, 7)

A check function runs the guards that were left out. Dicts with the same guards, as in repeated layers, share one.
"""

from __future__ import annotations

import re
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitcore._torch.guards import dict_version
from jitcore.frontend.guards import facts
from jitcore.frontend.guards.facts import DICT
from jitcore.frontend.guards.tensor_guard import TensorBatch
from jitcore.frontend.guards.variables import Line, tidy
from jitcore.frontend.guards.versions import dict_behind
from jitcore.frontend.script import Script
from jitcore.ir import codegen
from jitcore.ir.printer import tuple_source

# A larger batch is no faster, and finds a miss later.
_MAX_BATCH = 16
_find_names = re.compile(r"\w+").findall


class GuardFailed(Exception):
    """Raised by a check function, with the number of a guard that its dict no longer passes."""


class Pruned(NamedTuple):
    """A pruned prologue, called as `function(fn, args, kwargs, baseline, changed)`.

    Each dict has a position in `baseline.valid_versions()`. For a dict that has another version and still passes its
    guards, the function sets `changed[position]` to three things: the new version, the objects that must be distinct
    and that this version vouches for, and the containers in the dict that must stay empty.

    The function returns the prologue's result and the objects that no version vouches for. The caller has yet to find
    all those objects and `constants` distinct. On a miss it returns or raises the number of a guard that fails, which
    need not be the prologue's first. Any other exception says nothing about the call.
    """

    function: Callable[..., Any]
    dict_count: int
    constants: tuple[Any, ...]


@dataclass
class _Check:
    """The guards that one dict's version stands for, as the body of a function."""

    lines: list[str] = field(default_factory=list)
    held: dict[str, str] = field(default_factory=dict)  # each variable that the version fixes, and its name in here
    empty: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # of its guards, kept apart so that dicts can share a function
    holds_if_empty: bool = True

    def add_guard(self, failure: str, number: int, *, first: bool = False) -> None:
        line = f"if {failure}: raise _GuardFailed(_numbers[_position][{len(self.numbers)}])"
        self.lines.insert(0 if first else len(self.lines), line)
        self.numbers.append(number)


def prune(script: Script, parameters: list[str], result: str) -> Pruned:
    """Return the pruned form of the prologue that `script.finish(parameters, result)` makes."""
    return _Pruner(script).finish(parameters, result)


class _Pruner:
    def __init__(self, script: Script) -> None:
        self.script = script
        self.namespace: dict[str, Any] = script.namespace | {"_version": dict_version, "_GuardFailed": GuardFailed}
        self.checks: dict[str, _Check] = {}  # by the name of the dict, until its version has been compared
        self.holders: dict[str, _Check] = {}  # for each variable that a version fixes, the check that reads it
        self.unvouched: dict[str, None] = {}  # the names that must be distinct and that no version vouches for yet
        self.functions: dict[str, str] = {}  # the name of each check function, by its body
        self.numbers: list[list[int]] = []  # by the position of each dict, the numbers of its guards
        self.namespace["_numbers"] = self.numbers
        self.body: list[Line] = []
        self.batch: list[tuple[facts.TensorTest, str]] = []  # tensor guards that are put off, with their lines

    def finish(self, parameters: list[str], result: str) -> Pruned:
        numbers = self.script.guard_numbers
        remaining = {n: self._move_to_check(fact, numbers.get(n, -1)) for n, fact in self.script.facts.items()}
        constants = [name for name in self.unvouched if name in self.namespace]
        for name in constants:
            del self.unvouched[name]
        for index, line in enumerate(self.script.lines):
            if index not in remaining:
                self._flush_batch()  # the line may run the program's code, so all guards before it must have passed
                self.body.append(Line(line, verbatim=True))
            elif fact := remaining[index]:
                self._rewrite(line, fact, numbers.get(index, -1))
        self._flush_batch()
        self.body.append(Line(f"return ({result}), {tuple_source([*self.unvouched])}"))
        for body, name in self.functions.items():
            source = f"def check_dict({DICT}, _position):\n{body}"
            self.namespace[name] = codegen.define("check_dict", source, self._used_by(body))
        source = f"def pruned_prologue({', '.join(parameters)}, _baseline, _changed):\n{_indented(tidy(self.body))}"
        function = codegen.define("pruned_prologue", source, self.namespace)
        return Pruned(function, len(self.numbers), tuple(self.namespace[name] for name in constants))

    def _used_by(self, source: str) -> dict[str, Any]:
        return {name: self.namespace[name] for name in _find_names(source) if name in self.namespace}

    # What a version stands for

    def _move_to_check(self, fact: facts.Fact, number: int) -> facts.Fact | None:
        """Add what a version can stand for to that dict's check, and return what is left for the pruned function."""
        match fact:
            case facts.DictTest(mapping, failure, holds_if_empty):
                check = self.checks.setdefault(mapping, _Check())
                check.add_guard(failure, number)
                check.holds_if_empty &= holds_if_empty
            case facts.DictRead(mapping, source, _, variable):
                self._hold(self.checks.setdefault(mapping, _Check()), variable, source)
            case facts.CellRead(function, position, variable) if function in self.holders:
                check = self.holders[function]
                self._hold(check, variable, f"{check.held[function]}.__closure__[{position}]")
            case facts.TypeTest(variable, cls, permanent=True) if variable in self.holders:
                check = self.holders[variable]
                check.add_guard(f"type({check.held[variable]}) is not {cls}", number)
                return None
            case facts.FunctionTest(variable, code, scope):
                other_code = f"{variable}.__code__ is not {code}"
                if variable not in self.holders or scope not in self.namespace:
                    return facts.PlainTest(f"{other_code} or {variable}.__globals__ is not {scope}")
                check = self.holders[variable]
                check.add_guard(f"{check.held[variable]}.__globals__ is not {scope}", number)
                return facts.PlainTest(other_code)
            case facts.EmptyTest(variable, has_weak_references=True) if variable in self.holders:
                check = self.holders[variable]
                check.add_guard(check.held[variable], number)
                check.empty.append(check.held[variable])
                return None
            case facts.DistinctTest(names):
                self.unvouched.update(dict.fromkeys(names))
                return None
        return fact

    def _hold(self, check: _Check, variable: str, source: str) -> None:
        name = check.held[variable] = f"_held_{len(check.held)}"
        check.lines.append(f"{name} = {source}")
        check.holds_if_empty = False
        self.holders[variable] = check

    # The pruned function

    def _rewrite(self, line: str, fact: facts.Fact, number: int) -> None:
        if isinstance(fact, (facts.DictTest, facts.DictRead)) and fact.mapping in self.checks:
            self._compare_version(fact.mapping)
        match fact:
            case facts.PlainRead(source, variable):
                self.body.append(Line(f"{variable} = {source}", variable))
            case facts.DictRead(mapping, _, key, variable):
                self.body.append(Line(f"{variable} = {self._dict_name(mapping)}[{key}]" if key else line, variable))
            case facts.CellRead(variable=variable):
                self.body.append(Line(line, variable))
            case facts.PlainTest(failure):
                self._guard(failure, number)
            case facts.TypeTest(variable, cls, permanent):
                check = self.checks.get(variable)
                if permanent and check and not check.holds_if_empty:  # asking anything else for its version raises
                    check.add_guard(f"type({DICT}) is not {cls}", number, first=True)
                    self._compare_version(variable)
                else:
                    self._guard(f"type({variable}) is not {cls}", number)
            case facts.EmptyTest(variable):
                self._guard(variable, number)
            case facts.TensorTest():
                self.batch.append((fact, line))
                if len(self.batch) == _MAX_BATCH:
                    self._flush_batch()

    def _guard(self, failure: str, number: int) -> None:
        self.body.append(Line(f"if {failure}: return {number}"))

    def _compare_version(self, mapping: str) -> None:
        """Write the line that stands for all the guards on a dict, and the function that it calls on a change."""
        check = self.checks.pop(mapping)
        vouched = {name: local for name, local in check.held.items() if name in self.unvouched}
        if mapping in self.unvouched and not check.holds_if_empty:
            vouched[mapping] = DICT  # no other dict ever has this version
        for name in vouched:
            del self.unvouched[name]
        # The version is read first, so that a write by another thread during the guards makes it stale.
        lines = [f"_now = _version({DICT})", f"if not dict.__len__({DICT}): _now = None", *check.lines]
        lines.append(f"return _now, {tuple_source([*vouched.values()])}, {tuple_source(check.empty)}")
        function = self.functions.setdefault(_indented(lines), f"_check_{len(self.functions)}")

        mapping, position = self._dict_name(mapping), len(self.numbers)
        self.numbers.append(check.numbers)
        if position == 0:  # not sooner, so that a miss on the modes or the keywords does not pay for it
            self.body.append(Line("_versions = _baseline.valid_versions()"))
        differs = f"_version({mapping}) != _versions[{position}]"
        if check.holds_if_empty:
            differs = f"{mapping} and {differs}"
        self.body.append(Line(f"if {differs}: _changed[{position}] = {function}({mapping}, {position})"))

    def _dict_name(self, mapping: str) -> str:
        """Return a name for the dict itself, where the prologue has a view of a class's attributes."""
        if type(view := self.namespace.get(mapping)) is not types.MappingProxyType:
            return mapping
        self.namespace[name := f"_dict_of_{mapping}"] = dict_behind(view)
        return name

    def _flush_batch(self) -> None:
        tests, lines = [test for test, _ in self.batch], [line for _, line in self.batch]
        self.batch = []
        if len(tests) > 1:
            name, tensors = f"_batch_{len(self.body)}", ", ".join(test.variable for test in tests)
            self.namespace[name] = TensorBatch([self.namespace[test.guard] for test in tests])
            one_by_one = (f"    {line}" for line in (*lines, f"{name}.learn({tensors})"))
            lines = [f"if not {name}.quick({tensors}):", *one_by_one]
        self.body.extend(map(Line, lines))


def _indented(lines: list[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)
