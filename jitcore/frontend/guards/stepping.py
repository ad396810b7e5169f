"""Runs a prologue one line at a time, without compiling the whole of it.

Compiling a model's prologue costs as much as several hundred runs, and it is pruned after only a few. Most of its lines
repeat a few dozen tests on other dicts, and their facts say so. So each distinct test is compiled once.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from jitcore.frontend.guards import facts
from jitcore.frontend.guards.facts import DICT
from jitcore.frontend.guards.script import PrologueScript
from jitcore.ir import codegen


class SteppedPrologue:
    """A callable that does what the function from `script.finish(parameters, result)` does, about ten times slower."""

    def __init__(self, script: PrologueScript, parameters: list[str], result: str) -> None:
        self._script, self._parameters, self._result = script, parameters, result
        self._compile = cache(partial(compile, filename=f"<jitcore {script.name}>", dont_inherit=True))

    def __call__(self, *call: Any) -> Any:
        script = self._script
        scope = codegen.globals_for(script.namespace) | dict(zip(self._parameters, call))
        for index, line in enumerate(script.lines):
            fact = script.facts.get(index)
            if index in script.guard_numbers:
                if self._fails(index, fact, scope):
                    return script.guard_numbers[index]
            elif type(fact) is facts.DictRead:
                scope[fact.variable] = self._evaluate_on(fact.mapping, fact.source, scope)
            else:
                exec(self._compile(line, mode="exec"), scope)
        return self._evaluate(self._result, scope)

    def _fails(self, line: int, fact: facts.Fact | None, scope: dict[str, Any]) -> Any:
        """Return something true if the guard on a line fails."""
        if type(fact) is facts.DictTest:
            return self._evaluate_on(fact.mapping, fact.failure, scope)
        if type(fact) is facts.TypeTest:
            return type(self._evaluate(fact.variable, scope)) is not self._evaluate(fact.cls, scope)
        if type(fact) is facts.EmptyTest:
            return self._evaluate(fact.variable, scope)
        if type(fact) is facts.TensorTest:
            guard, tensor = scope[fact.guard], scope[fact.variable]
            return not (guard.quick(tensor) or guard.exact(tensor))
        return self._evaluate(self._script.failure_of(line), scope)

    def _evaluate_on(self, mapping: str, expression: str, scope: dict[str, Any]) -> Any:
        scope[DICT] = scope[mapping]
        return self._evaluate(expression, scope)

    def _evaluate(self, expression: str, scope: dict[str, Any]) -> Any:
        return scope[expression] if expression in scope else eval(self._compile(expression, mode="eval"), scope)
