"""Links the glue and the short segments of one frame into a Python function, once they have run often.

A *stretch* does what the loop in `segments.py` would do from one instruction on. It follows branches, goes round a loop
that leads back to its first instruction, and returns at anything that it does not cover. The commonest instructions are
written out, and any other is a call of its implementation.

The segments that it covers are *inert*: they change nothing but tensors and the frame. So when one comes round again,
only its guards on the frame have to be tested, unless the program's own code may have run in between.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import iterators
from jitcore.frontend.guards.invariants import FIRST_ROUND
from jitcore.frontend.guards.variables import renamed, words_in
from jitcore.frontend.segments.sites import Site
from jitcore.interpreter import MISSING, opcodes
from jitcore.interpreter.frame import Exit
from jitcore.interpreter.instructions import Instruction
from jitcore.interpreter.stepping import Bypass
from jitcore.ir import codegen
from jitcore.ir.printer import tuple_source
from jitcore.runtime.entry import Entry

COST_OF_SEGMENT = 16  # in plain instructions, each of which takes about a microsecond
_MAX_LINKS = 64  # instructions and segments; each may add a level of indentation, of which Python allows 100

# `passed` has a bit for each segment whose invariant guards have passed, and `reader` is the last iterator that was
# found to be inert. Both are forgotten before anything that may run the program's code, such as a finalizer.
_FORGET = "passed = reader = 0"
_HEAD = f"""\
def stretch(vm, frame, tally):
    frames, stack, slots, entries = vm.frames, frame.stack, frame.slots, tally.entries
    {_FORGET}
    while True:"""
_TO_BOOL = f"if type(stack[-1]) not in inert_types: {_FORGET}; stack[-1] = vm.truth(stack[-1])"
# The source for the instructions that do not jump. `run` is a call of the instruction's implementation.
_STATEMENTS = {
    "COMPARE_OP": (
        "if type(stack[-1]) not in inert_types or type(stack[-2]) not in inert_types: {forget}; {run}\n"
        "else: stack.append({convert}(stack.pop(-2) {value} stack.pop()))"
    ),
    "LOAD_CONST": "stack.append(instr_{pc}.value)",
    "LOAD_SMALL_INT": "stack.append({arg})",
    "LOAD_FAST": "load_fast(frame, {arg}) if slots[{arg}] is MISSING else stack.append(slots[{arg}])",
    "POP_TOP": "if type(stack[-1]) not in inert_types: {forget}\nstack.pop()",
    "RETURN_CONST": "return new_tuple(Exit, (instr_{pc}.value, True))",
    "RETURN_VALUE": "return new_tuple(Exit, (stack.pop(), True))",
    "STORE_FAST": (
        "if type(slots[{arg}]) not in inert_types and getrefcount(slots[{arg}]) <= 2: {forget}\n"
        "slots[{arg}] = stack.pop()"
    ),
    "TO_BOOL": f"{_TO_BOOL}\nelse: stack[-1] = bool(stack[-1])",
    "UNPACK_SEQUENCE": (
        "if type(stack[-1]) is tuple and len(stack[-1]) == {arg}: stack += stack.pop()[::-1]\nelse: {forget}; {run}"
    ),
}
# The source for those that may jump. It ends in a block that is entered if they do.
_BRANCHES = {
    opcodes.BRANCHES["TRUE"]: f"{_TO_BOOL}\nif stack.pop():",
    opcodes.BRANCHES["FALSE"]: f"{_TO_BOOL}\nif not stack.pop():",
}
_END_LOOP = "del stack[-2:]" if sys.version_info < (3, 12) else "pass"  # later versions have instructions for this
_FOR_ITER = f"""\
if stack[-1] is reader or only_reads(reader := stack[-1]): stack.append(next(reader, MISSING))
else: {_FORGET}; stack.append(vm.call(next, stack[-1], MISSING))
if stack[-1] is MISSING:
    {_FORGET}
    {_END_LOOP}"""
_SEGMENT = """\
frame.pc = {pc}
try:
    if {first_round} := not passed & {bit}:
{invariant}
        if has_plain_tests(): passed |= {bit}
{variant}
except Exception: return None
except BaseException as error: raise Bypass(error) from None
try:
    try: {outputs} = run_{pc}({inputs})
    except Exception as error: entry_{pc}.run.recover(error)
{epilogue}
except BaseException as error: raise Bypass(error) from None
stack, entries[entry_{pc}] = frame.stack, None
{variables} = None"""
_tests_of = attrgetter("__bool__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_find_assigned = re.compile(r"^(\w+) = ", re.MULTILINE).findall


def _only_reads(iterator: Any) -> bool:
    """Return whether advancing an iterator only reads builtin containers."""
    if (kind := type(iterator)) is enumerate:
        kind = type(iterator := iterator.__reduce__()[1][0])
    return kind in iterators.LEAVES or (kind is zip and all(map(_only_reads, iterator.__reduce__()[1])))


def _has_plain_tests() -> bool:
    """Return whether comparing tensors and testing their truth run none of the program's code."""
    return _tests_of(torch.Tensor) == _tests_of(_torch.TensorBase)


def _statement(instr: Instruction, pc: int, run: str) -> str | None:
    """Return the source for an instruction that does not jump, or None if `_STATEMENTS` has none."""
    name = "POP_TOP" if instr.run is opcodes.pop else instr.name.replace("_BORROW", "")
    # From Python 3.13 on, two loads or stores may be one instruction, with their slots in the halves of its argument.
    fused = re.fullmatch(r"([A-Z]+_FAST)_([A-Z]+_FAST)", name)
    parts = [*zip(fused.groups(), divmod(instr.arg, 16))] if fused else [(name, instr.arg)]
    if parts[0][0] not in _STATEMENTS:
        return None
    convert = "bool" if instr.text.startswith("bool") else ""
    fields = {"pc": pc, "run": run, "forget": _FORGET, "value": instr.value, "convert": convert}
    return "\n".join(_STATEMENTS[part].format(arg=arg, **fields) for part, arg in parts)


_NAMESPACE = {
    "MISSING": MISSING,
    "Bypass": Bypass,
    "Exit": Exit,
    "new_tuple": tuple.__new__,
    "getrefcount": sys.getrefcount,
    "only_reads": _only_reads,
    "load_fast": opcodes.load_fast,
    "has_plain_tests": _has_plain_tests,
    # Testing, comparing or dropping one of these runs none of the program's code, unless that has patched `Tensor`.
    "inert_types": frozenset((type(None), type(MISSING), bool, int, float, str, torch.Tensor)),
}


def link(site: Site, pc: int) -> Callable[..., Any]:
    """Return the stretch that begins with the glue at `pc`. It is called by `Stepper.step`, with the call's tally."""
    writer = _Writer(site, pc)
    writer.write_paths(pc, depth=2, path=(), steps=0, work=0)
    source = "\n".join([_HEAD, *writer.lines])
    # Under the name of this file, its frames are left out of the program's tracebacks.
    exec(compile(source, __file__, "exec", dont_inherit=True), writer.namespace)
    return writer.namespace.pop("stretch")


def _inlined(entry: Any, pc: int, bit: int, namespace: dict[str, Any]) -> str:
    """Return the source that runs an inert entry, and add what it names to `namespace`. The trace remains a call."""
    prologue, trace, epilogue = entry.split_prologue, entry.compilation.source, entry.epilogue
    variables: dict[str, None] = {}

    def renaming(prefix: str, lines: list[str], scope: dict[str, Any]) -> dict[str, str]:
        """Give names of their own to the variables that some lines assign, and to the globals that they use."""
        words = {word for line in lines for word in words_in(line)}
        assigned = [*_find_assigned("\n".join(lines)), *words & {"_"}]
        namespace.update({prefix + word: scope[word] for word in words & scope.keys()})
        variables.update(dict.fromkeys(prefix + name for name in assigned))
        return {word: prefix + word for word in (*words & scope.keys(), *assigned)}

    def block(lines: list[str], new_names: dict[str, str], depth: int) -> str:
        return "\n".join("    " * depth + renamed(line, new_names) for line in lines or ["pass"])

    all_lines = [*prologue.invariant, *prologue.variant, *prologue.results]
    in_prologue = renaming(f"p{pc}_", all_lines, codegen.NAMESPACE | prologue.namespace)
    in_prologue[prologue.frames] = "frames"
    results = [renamed(result, in_prologue) for result in prologue.results]
    outputs = [f"output_{n}" for n in range(len(trace.outputs))]
    _, *body, _ = map(str.strip, trace.epilogue.splitlines())  # it returns the frames that it was given
    parameters = epilogue.__code__.co_varnames[: epilogue.__code__.co_argcount]
    in_epilogue = renaming(f"e{pc}_", body, epilogue.__globals__)
    in_epilogue |= zip(parameters, [*results[len(trace.inputs) :], *outputs], strict=True)
    namespace |= {f"entry_{pc}": entry, f"run_{pc}": entry.run.function}
    return _SEGMENT.format(
        pc=pc,
        bit=bit,
        first_round=FIRST_ROUND,
        invariant=block(prologue.invariant, in_prologue, 2),
        variant=block(prologue.variant, in_prologue, 1),
        inputs=", ".join(results[: len(trace.inputs)]),
        outputs=tuple_source(outputs),
        epilogue=block(body, in_epilogue, 1),
        variables=" = ".join([*variables, *outputs]),
    )


class _Writer:
    """The lines of one stretch, and the objects that they name."""

    def __init__(self, site: Site, head: int) -> None:
        self._site, self._head, self._links = site, head, 0
        self._bits: dict[int, int] = {}  # by the start of each segment
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = dict(_NAMESPACE)

    def write_paths(self, pc: int, *, depth: int, path: tuple[int, ...], steps: int, work: int) -> None:
        """Write all that follows from `pc`. The `path` that leads there has cost `steps`, and has done `work`."""
        site, at_boundary = self._site, False

        def write(text: str, indent: int = 0) -> None:
            self.lines += ("    " * (depth + indent) + line for line in text.split("\n"))

        def account() -> str:
            return f"vm.steps += {steps}" + f"\ntally.linked_work += {work}" * bool(work)

        while (at_boundary and pc not in site.quick) or (pc not in path and self._links < _MAX_LINKS):
            path, self._links = (*path, pc), self._links + 1
            if not at_boundary and pc not in site.quick:
                if (entry := self._linked_entry(pc)) is None:
                    break
                bit = self._bits.setdefault(pc, 1 << len(self._bits))
                write(_inlined(entry, pc, bit, self.namespace))
                pc, at_boundary, steps, work = entry.inert_end, True, steps + COST_OF_SEGMENT, work + entry.work
                continue
            instr = self.namespace[f"instr_{pc}"] = site.code.instructions[pc]
            run, at_boundary, steps = f"instr_{pc}.run(vm, frame, instr_{pc})", False, steps + 1
            if instr.run is opcodes.nothing or instr.run is opcodes.jump:
                pc = instr.value if instr.run is opcodes.jump else pc + 1
                continue
            write(f"frame.pc = {pc + 1}")  # this decides which handler gets an error
            if statement := _statement(instr, pc, run):
                write(statement)
            elif test := _FOR_ITER if instr.name == "FOR_ITER" else _BRANCHES.get(instr.run):
                write(test)
                self.write_paths(instr.value, depth=depth + 1, path=path, steps=steps, work=work)
            else:
                write(f"{_FORGET}\nif (signal := {run}) is not None or frame.pc != {pc + 1}:")
                write(f"{account()}\nreturn signal", 1)
            pc += 1
        # An interrupt may arrive as the loop goes round, and then counts as one in the first instruction.
        ending = f"frame.pc = {pc + 1}\ncontinue" if pc == self._head else f"frame.pc = {pc}\nreturn None"
        write(f"{account()}\n{ending}")

    def _linked_entry(self, pc: int) -> Any:
        """Return the entry to link at `pc`, if its latest is inert and ends at an instruction that needs no care."""
        site = self._site
        start = None if pc in site.glue else site.start_points.get(pc)
        entry: Entry | None = next(iter(start.entries), None) if start else None
        if not entry or (end := entry.inert_end) is None or end in site.uncompiled or site.code.enters_block(end):
            return None
        return entry
