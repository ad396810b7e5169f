"""The source of a prologue while it is being written."""

from __future__ import annotations

from jitcore.frontend.guards.facts import Fact, PlainTest, TensorTest
from jitcore.frontend.script import Script
from jitcore.ir.printer import one_line


class PrologueScript(Script):
    """A script of reads and guards, which also keeps what pruning needs to know about each line."""

    def __init__(self) -> None:
        # A guard that fails returns `miss(number)`. To explain a miss, the runtime runs the code with another `miss`.
        super().__init__("prologue", miss=int)
        self.facts: dict[int, Fact] = {}  # by line index, for the lines that run none of the program's code
        self.guard_numbers: dict[int, int] = {}  # by line index, for the lines that are guards
        self.relaxed: set[int] = set()  # the lines of the relaxed guards, on which no result depends

    def add_guard(self, failure: str, number: int, claim: str, fact: Fact | None) -> None:
        """Append the line of guard `number`, which misses if the expression `failure` is true."""
        self.guard_numbers[len(self.lines)] = number
        self.lines.append(f"if {failure}: return miss({number})  # {one_line(claim)}")
        self.describe_last_line(fact)

    def failure_of(self, line: int) -> str:
        """Return the expression under which the guard on a line misses."""
        return self.lines[line].removeprefix("if ").partition(f": return miss({self.guard_numbers[line]})  # ")[0]

    def relax_tensor_guards(self) -> None:
        """Make each guard on a plain tensor test only that it is on the CPU."""
        tensors = {line: fact.variable for line, fact in self.facts.items() if isinstance(fact, TensorTest)}
        self.relaxed = {*tensors}
        for line, variable in tensors.items():
            self.facts[line] = test = PlainTest(f"not {variable}.is_cpu")
            self.lines[line] = f"if {test.failure}: return miss({self.guard_numbers[line]})  # it is on the CPU"

    def describe_last_line(self, fact: Fact | None) -> None:
        if fact is not None:
            self.facts[len(self.lines) - 1] = fact
