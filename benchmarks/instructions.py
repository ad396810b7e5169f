"""Count the machine instructions that one launch of a Triton kernel issues, without a GPU.

The kernel's PTX is followed for the first thread of a few programs, integers only, which gives the number of visits to
each basic block. It is assembled again with each block's number as its line, which gives each block's SASS. A branch on
loaded data counts both sides, as a diverged warp would; the out-of-line slow paths of division and square root do not
count.
"""

from __future__ import annotations

import math
import operator
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
SAMPLED_PROGRAMS = 24
# An H100 SXM: 132 multiprocessors at 1.98 GHz, each with four schedulers that issue one warp's instruction a cycle. A
# scheduler's special-function unit (exp2, reciprocal, most conversions) takes eight cycles for a warp.
SLOTS_PER_US, SPECIAL_CYCLES = 132 * 4 * 1980, 8
BYTES_PER_US = 3.0e6  # what a device-to-device copy reaches, reads and writes together
SLOTS_FILLED, LAUNCH_US = 0.8, 2.0  # a real kernel rarely fills more than four issue slots in five
SPECIAL = re.compile(r"MUFU|F2F\b|F2I|I2F\b|FRND|POPC|FLO")

INTEGER_OPS = {
    "mov": lambda a: a, "cvt": lambda a: a, "add": operator.add, "sub": operator.sub, "neg": operator.neg,
    "mul": operator.mul, "mad": lambda a, b, c: a * b + c, "div": lambda a, b: int(a / b), "rem": operator.mod,
    "shl": operator.lshift, "shr": operator.rshift, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "not": lambda a: not a if isinstance(a, bool) else ~a, "min": min, "max": max, "ld": lambda a: a,
    "selp": lambda a, b, take_first: a if take_first else b,
}  # fmt: skip


def blocks_of(ptx: str) -> tuple[str, list[list[str]], dict[str, int]]:
    """Return the PTX with block numbers for lines, each block's statements, and the block that each label starts."""
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx.split("\t.section")[0], flags=re.M).replace(", debug", "")
    start = ptx.index("\n{", ptx.index(".entry")) + 2
    lines, blocks, labels = [ptx[:start], '.pragma "nounroll";'], [[], []], {}
    for line in map(str.strip, ptx[start:].splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(blocks)
            blocks.append([])
        elif line.endswith(";") and re.match(r"@|[a-z]+[. ;]", line):
            if not blocks[-1]:
                lines.append(f".loc 1 {len(blocks) - 1} 0")
            blocks[-1].append(line[:-1])
            if re.search(r"\b(bra|ret|trap|exit)\b", line):
                blocks.append([])
        lines.append(line)
    return "\n".join([*lines, '.file 1 "blocks"']), blocks, labels


def visits(blocks: list[list[str]], labels: dict[str, int], known: dict[str, Any]) -> Counter[int]:
    """Return how often one thread runs each block, given the `known` values of its registers and parameters."""

    def value(name: str) -> Any:
        return int(name, 0) if re.fullmatch(r"-?(\d+|0x[\da-fA-F]+)", name) else known.get(name.strip("[]"))

    seen, block, from_arguments = Counter[int](), 1, set()
    while block < len(blocks):
        seen[block] += 1
        block += 1
        for statement in blocks[block - 1]:
            guard = re.match(r"@(!?)(\S+)\s+", statement)
            runs = not guard or (None if value(guard[2]) is None else bool(value(guard[2])) != bool(guard[1]))
            opcode, *operands = re.split(r"[\s,]+", statement[guard.end() if guard else 0 :].strip())
            name, *kinds = opcode.split(".")
            if name == "ret" and runs:
                return seen
            if "param" in kinds or (name != "ld" and "f32" not in kinds and from_arguments.intersection(operands[1:])):
                from_arguments.add(operands[0])
            if name == "bra" and runs is None:
                if labels[operands[0]] < block and guard[2] in from_arguments:
                    raise RuntimeError("a loop's end is unknown: pass the launch's arguments")
                seen[labels[operands[0]]] += len(blocks[block]) == 1 and blocks[block][0].startswith("bra")  # if/else
            if name == "bra" and runs:
                block = labels[operands[0]]
            elif name != "bra" and operands:
                sources, known[operands[0]] = [value(o) for o in operands[1:]], None
                op = getattr(operator, kinds[0], None) if name == "setp" else INTEGER_OPS.get(name)
                if runs and not re.search(r"\.(b?f16|f32|f64|hi|global|shared)", opcode):
                    with suppress(TypeError, ValueError, ZeroDivisionError):
                        known[operands[0]] = op(*sources)
        if seen[block] > 100_000:
            raise RuntimeError("a loop does not end")
    return seen


def sass_by_block(ptx: str) -> list[tuple[int, str]]:
    """Assemble PTX from `blocks_of`, and return the block and the opcode of each machine instruction."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run([TOOLS / "ptxas", "-lineinfo", "-arch=sm_90a", source, "-o", binary], check=True)
        text = subprocess.run([TOOLS / "nvdisasm", "-c", "-g", binary], capture_output=True, text=True, check=True)
    found, block, since_branch = [], 1, 0
    for line in text.stdout.splitlines():
        if marker := re.search(r'## File "\S*blocks", line (\d+)', line):
            block = int(marker[1])
        elif line.startswith("$__internal"):
            break
        elif instruction := re.match(r"\s*/\*\w+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", line):
            opcode = instruction[1]
            if opcode.startswith("CALL"):  # and what sets up the call of a slow path
                del found[max(since_branch, len(found) - 4) :]
            elif opcode != "NOP":
                found.append((block, opcode))
            since_branch = len(found) if opcode.startswith("BRA") else since_branch
    return found


def issued(kernel: Any, grid: Sequence[int], arguments: Sequence[Any] = ()) -> Counter[str]:
    """Return the warp instructions of a CompiledKernel on this grid, by opcode. `arguments` may end its loops."""
    ptx, blocks, labels = blocks_of(kernel.asm["ptx"])
    programs, seen = math.prod(grid), Counter[int]()
    samples = min(programs, SAMPLED_PROGRAMS)
    for n in range(samples):
        program = (2 * n + 1) * programs // (2 * samples)
        known = {f"{kernel.name}_param_{i}": a for i, a in enumerate(arguments) if type(a) is int} | {"%tid.x": 0}
        for axis, size in zip("xyz", (*grid, 1, 1)):
            program, known[f"%ctaid.{axis}"] = divmod(program, size)
            known[f"%nctaid.{axis}"] = size
        seen += visits(blocks, labels, known)
    total = Counter[str]()
    for block, opcode in sass_by_block(ptx):
        total[opcode] += seen[block] * programs * kernel.metadata.num_warps // samples
    return +total


def spills(cubin: bytes) -> bool:
    """Return whether a binary keeps values in memory for lack of registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
    return any(int(size) for size in re.findall(r"(?:STACK|LOCAL):(\d+)", usage))


def issue_us(instructions: Counter[str]) -> float:
    """Return the least time in which an H100 could issue these instructions."""
    special = sum(count for opcode, count in instructions.items() if SPECIAL.match(opcode))
    return max(instructions.total(), special * SPECIAL_CYCLES) / SLOTS_PER_US


def microseconds(moved: int, issue: float = 0.0) -> float:
    """Return the modelled time of a launch that moves these bytes, and whose `issue_us` is `issue`."""
    return max(moved / BYTES_PER_US, issue / SLOTS_FILLED) + LAUNCH_US
