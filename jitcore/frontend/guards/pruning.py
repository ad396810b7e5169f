"""Rewrites a prologue so that one comparison of a dict's version stands for all the guards on what the dict holds.

The pruned function keeps the prologue's order, and reads each object from the call's arguments as the prologue does:

    linear = modules['linear']
    if type(linear) is not Linear: return 81
    dict_7 = linear.__dict__
    if _version(dict_7) != _versions[7]: _changed[7] = _check_2(dict_7, 7)

If the version differs, a *check function* runs the guards that were left out. Dicts with the same guards, as in
repeated layers, share one check function.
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
from jitcore.frontend.guards.script import PrologueScript
from jitcore.frontend.guards.tensor_guard import TensorBatch
from jitcore.frontend.guards.variables import Line, compact_locals
from jitcore.frontend.guards.versions import dict_behind
from jitcore.ir import codegen
from jitcore.ir.printer import tuple_source

# The most tensors that one call of C++ tests. A larger batch is no faster, and finds a miss later.
_MAX_BATCH = 16
_find_names = re.compile(r"\w+").findall


class GuardFailed(Exception):
    """The exception that a check function raises, with the number of a guard that its dict no longer passes."""


class PrunedPrologue(NamedTuple):
    """A pruned prologue, called as `function(fn, args, kwargs, baseline, changed)`.

    Each dict has a position in `baseline.valid_versions()`. If a dict has another version and still passes its guards,
    the function sets `changed[position]` to three things: the new version, the objects in the dict that must be
    distinct from all others, and the containers in the dict that must stay empty.

    On a hit, the function returns the prologue's result and the *unversioned* objects: those that must be distinct and
    whose identity no dict's version covers. The caller still has to test that these, the objects in `changed` and the
    `constants` are all distinct.

    On a miss, the function returns the number of a guard that fails, or raises `GuardFailed` with it. That need not be
    the first guard to fail in the plain prologue. Any other exception says nothing about the call.
    """

    function: Callable[..., Any]
    dict_count: int
    constants: tuple[Any, ...]


@dataclass
class _DictCheck:
    """The body of one dict's check function, which holds the reads and guards that the dict's version stands for."""

    lines: list[str] = field(default_factory=list)
    # For each variable of the prologue that is read from the dict, its name in the check function.
    locals: dict[str, str] = field(default_factory=dict)
    empty: list[str] = field(default_factory=list)  # the locals that hold containers which must stay empty
    # The numbers of the guards. They stay out of `lines`, so that several dicts can share one function.
    numbers: list[int] = field(default_factory=list)
    holds_if_empty: bool = True  # whether an empty dict passes all the guards

    def add_guard(self, failure: str, number: int, *, first: bool = False) -> None:
        line = f"if {failure}: raise _GuardFailed(_numbers[_position][{len(self.numbers)}])"
        self.lines.insert(0 if first else len(self.lines), line)
        self.numbers.append(number)


def prune(script: PrologueScript, parameters: list[str], result: str) -> PrunedPrologue:
    """Return the pruned form of the prologue that `script.finish(parameters, result)` makes."""
    return _Pruner(script).finish(parameters, result)


class _Pruner:
    """The state of pruning one prologue.

    The first pass moves reads and guards into the checks of their dicts. The second writes the pruned function from
    what is left, with a comparison of versions where each dict is first used.
    """

    def __init__(self, script: PrologueScript) -> None:
        self.script = script
        self.namespace: dict[str, Any] = script.namespace | {"_version": dict_version, "_GuardFailed": GuardFailed}
        self.checks: dict[str, _DictCheck] = {}  # by the dict's variable, until its version has been compared
        self.check_of: dict[str, _DictCheck] = {}  # by each variable that is read from a dict, that dict's check
        self.unversioned: dict[str, None] = {}  # the names that must be distinct and that no version covers yet
        self.functions: dict[str, str] = {}  # the name of each check function, by its body
        self.numbers: list[list[int]] = []  # by the position of each dict, the numbers of its guards
        self.namespace["_numbers"] = self.numbers
        self.body: list[Line] = []
        self.batch: list[tuple[facts.TensorTest, str]] = []  # the deferred tensor guards, with their lines

    def finish(self, parameters: list[str], result: str) -> PrunedPrologue:
        numbers = self.script.guard_numbers
        remaining = {n: self._move_to_check(fact, numbers.get(n, -1)) for n, fact in self.script.facts.items()}
        constants = [name for name in self.unversioned if name in self.namespace]
        for name in constants:
            del self.unversioned[name]
        for index, line in enumerate(self.script.lines):
            if index not in remaining:
                self._flush_batch()  # the line may run the program's code, so all guards before it must have passed
                self.body.append(Line(line, verbatim=True))
            elif fact := remaining[index]:
                self._rewrite(line, fact, numbers.get(index, -1))
        self._flush_batch()
        self.body.append(Line(f"return ({result}), {tuple_source([*self.unversioned])}"))
        for body, name in self.functions.items():
            source = f"def check_dict({DICT}, _position):\n{body}"
            self.namespace[name] = codegen.define("check_dict", source, self._used_by(body))
        body = _indented(compact_locals(self.body))
        source = f"def pruned_prologue({', '.join(parameters)}, _baseline, _changed):\n{body}"
        function = codegen.define("pruned_prologue", source, self.namespace)
        return PrunedPrologue(function, len(self.numbers), tuple(self.namespace[name] for name in constants))

    def _used_by(self, source: str) -> dict[str, Any]:
        """Return the part of the namespace that `source` mentions."""
        return {name: self.namespace[name] for name in _find_names(source) if name in self.namespace}

    # The first pass, which fills the checks

    def _move_to_check(self, fact: facts.Fact, number: int) -> facts.Fact | None:
        """Move the part of a line that a dict's version can stand for into its check, and return any other part."""
        match fact:
            case facts.DictTest(mapping, failure, holds_if_empty):
                check = self.checks.setdefault(mapping, _DictCheck())
                check.add_guard(failure, number)
                check.holds_if_empty &= holds_if_empty
            case facts.DictRead(mapping, source, _, variable):
                self._add_read(self.checks.setdefault(mapping, _DictCheck()), variable, source)
            case facts.CellRead(function, position, variable) if function in self.check_of:
                check = self.check_of[function]
                self._add_read(check, variable, f"{check.locals[function]}.__closure__[{position}]")
            case facts.TypeTest(variable, cls, permanent=True) if variable in self.check_of:
                check = self.check_of[variable]
                check.add_guard(f"type({check.locals[variable]}) is not {cls}", number)
                return None
            case facts.FunctionTest(variable, code, scope):
                other_code = f"{variable}.__code__ is not {code}"
                if variable not in self.check_of or scope not in self.namespace:
                    return facts.PlainTest(f"{other_code} or {variable}.__globals__ is not {scope}")
                check = self.check_of[variable]
                check.add_guard(f"{check.locals[variable]}.__globals__ is not {scope}", number)
                return facts.PlainTest(other_code)
            case facts.EmptyTest(variable, has_weak_references=True) if variable in self.check_of:
                check = self.check_of[variable]
                check.add_guard(check.locals[variable], number)
                check.empty.append(check.locals[variable])
                return None
            case facts.DistinctTest(names):
                self.unversioned.update(dict.fromkeys(names))
                return None
        return fact

    def _add_read(self, check: _DictCheck, variable: str, source: str) -> None:
        """Make `check` read the prologue's `variable` by the expression `source`, so that it can guard the result."""
        name = check.locals[variable] = f"_held_{len(check.locals)}"
        check.lines.append(f"{name} = {source}")
        check.holds_if_empty = False
        self.check_of[variable] = check

    # The second pass, which writes the pruned function

    def _rewrite(self, line: str, fact: facts.Fact, number: int) -> None:
        """Append the pruned form of one line of the prologue. `number` is the number of its guard, if it is one."""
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
                # `dict_version` raises for anything but a dict, so the comparison of versions can stand for this guard.
                if permanent and check and not check.holds_if_empty:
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
        """Append the line that compares a dict's version, and write the check function that it calls on a change."""
        check = self.checks.pop(mapping)
        versioned = {name: local for name, local in check.locals.items() if name in self.unversioned}
        if mapping in self.unversioned and not check.holds_if_empty:
            versioned[mapping] = DICT  # no other dict ever has this version, so the version covers the dict itself too
        for name in versioned:
            del self.unversioned[name]
        # The version is read first, so that a write by another thread during the guards makes it stale.
        # The version of an empty dict proves nothing, and is not kept.
        lines = [f"_now = _version({DICT})", f"if not dict.__len__({DICT}): _now = None", *check.lines]
        lines.append(f"return _now, {tuple_source([*versioned.values()])}, {tuple_source(check.empty)}")
        function = self.functions.setdefault(_indented(lines), f"_check_{len(self.functions)}")

        mapping, position = self._dict_name(mapping), len(self.numbers)
        self.numbers.append(check.numbers)
        if position == 0:  # this comes as late as it can, so that a miss on the modes or keywords does not pay for it
            self.body.append(Line("_versions = _baseline.valid_versions()"))
        differs = f"_version({mapping}) != _versions[{position}]"
        if check.holds_if_empty:
            differs = f"{mapping} and {differs}"
        self.body.append(Line(f"if {differs}: _changed[{position}] = {function}({mapping}, {position})"))

    def _dict_name(self, mapping: str) -> str:
        """Return the name `mapping`, or if that names a view of a class's attributes, a name for the dict behind it."""
        if type(view := self.namespace.get(mapping)) is not types.MappingProxyType:
            return mapping
        self.namespace[name := f"_dict_of_{mapping}"] = dict_behind(view)
        return name

    def _flush_batch(self) -> None:
        """Append the deferred tensor guards, behind one fast test of all their tensors if there are several."""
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
