"""The Program of the C++ executor, which writes a kernel as a C++ function and launches it."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from jitcore._torch.memory import empty_strided_cpu
from jitcore.executors.common.index_printer import Parameters, size_evaluator
from jitcore.executors.cpp import batches, calling, dots, loops, memory, operations, strips, toolchain
from jitcore.executors.cpp.columns import Columns
from jitcore.executors.cpp.rows import Rows
from jitcore.executors.cpp.tiles import Tiles
from jitcore.executors.cpp.writer import Writer
from jitcore.executors.protocol import Convention, Function, Program, in_layout
from jitcore.ir.sizes import hint, operand
from jitcore.ir.values import Allocator
from jitcore.kernel.description import Kernel, ProductSubKernel

_WORTH_THREADS = 1 << 15  # points of the iteration space; a smaller kernel runs on one thread
_LETTERS = {"c_void_p": calling.TENSOR, "c_longlong": calling.INTEGER, "c_double": calling.REAL}  # by ctypes type
_ROW = """\
extern "C" void* malloc(__SIZE_TYPE__) noexcept;
extern "C" void free(void*) noexcept;
template <class T> struct Row {
    T* data;
    Row(i64 count) : data(static_cast<T*>(malloc(count * sizeof(T)))) {}
    ~Row() { free(data); }
};"""
# A second entry point for `calling.function`, which passes all the arguments in one buffer.
_PACKED = """\
extern "C" int {name}_packed(int threads, const void* arguments) {{
    struct {{ {fields} }} a;
    __builtin_memcpy(&a, arguments, sizeof a);
    return {name}(threads, {members});
}}
"""
_SCRIPT = """\
import ctypes
import subprocess
import tempfile

import torch

SOURCE = r'''
{source}'''


def run(*inputs):
    outputs = [{outputs}]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*{command}, "-o", f"{{folder}}/kernel.so"], input=SOURCE, text=True, check=True)
        function = ctypes.CDLL(f"{{folder}}/kernel.so").{name}
    function.argtypes = [{types}]
    if function(torch.get_num_threads(), {arguments}*(t.data_ptr() for t in outputs), *{numbers}):
        raise IndexError("an index is out of range")
    return outputs
"""


def read_context() -> tuple[int, Allocator]:
    """Return the context of a launch, which is the number of threads, and the Allocator for its outputs."""
    return torch.get_num_threads(), empty_strided_cpu


def _loops_for(writer: Writer) -> loops.Loops:
    """Return the loop nest that suits the writer's subkernel."""
    subkernel, length = writer.subkernel, writer.subkernel.r.size
    if isinstance(subkernel, ProductSubKernel):
        return dots.Dots(writer)
    short = type(length) is int and length < loops.LANES
    if length == 1 or (subkernel.reduces and (subkernel.by_columns or short) and not subkernel.group):
        return Columns(writer)
    return Rows(writer) if subkernel.reduces else Tiles(writer)


def _statements(kernel: Kernel, parameters: Parameters) -> list[str]:
    """Return the lines of a kernel's function, which returns non-zero if an index was out of range."""
    lines = ["    int bad = 0;"]
    if kernel.validates:
        lines.append("    const i64 zero = opaque(0);")
    points = sum(subkernel.points for subkernel in kernel.subkernels)
    parallel = "#pragma omp parallel num_threads(threads) reduction(|:bad)"
    if type(points) is not int:
        lines.append(f"{parallel} if ({parameters.size(points)} >= {_WORTH_THREADS})")
    elif points >= _WORTH_THREADS:
        lines.append(parallel)
    lines.append("    {")
    for subkernel in kernel.subkernels:
        writer = Writer(subkernel, parameters, lines, {*kernel.region.outputs} - {*kernel.reuse})
        with writer.scope(), writer.block():
            _loops_for(writer).emit()
    if any("stream(" in line for line in lines):
        lines.append("        fence();")
    return [*lines, "    }", "    return bad;"]


def _source(kernel: Kernel, parameters: Parameters, tools: toolchain.Toolchain) -> batches.Source:
    """Return the C++ for a kernel. Writing it adds the numbers that the kernel takes to `parameters`."""
    statements = _statements(kernel, parameters)
    types = {
        name: "i64" if proxy in parameters.seeds else f"{operations.STORED[proxy.dtype]}*"
        for proxy, name in parameters.tensors.items()
    }
    types |= {name: "double" if type(number.hint) is float else "i64" for number, name in parameters.numbers}
    declarations = [f"{kind} {name}" for name, kind in types.items()]
    header = f'extern "C" int {kernel.name}({", ".join(("int threads", *declarations))}) {{'
    body = "\n".join([header, *statements, "}", ""])
    support = [_ROW] if "Row<" in body else []
    support += [text for name, text in (strips.HELPERS | dots.HELPERS).items() if re.search(rf"\b{name}[(<]", body)]
    fields, members = "; ".join(declarations) + ";", ", ".join(f"a.{name}" for name in types)
    packed = _PACKED.format(name=kernel.name, fields=fields, members=members)
    return batches.Source(
        (*operations.preamble(body, tools.has_vector_form), *support), f"{body}\n{packed}", kernel.name
    )


def _argument_types(parameters: Parameters) -> list[str]:
    """Return the name in ctypes of the type of each tensor and number that a kernel takes."""
    tensors = ["c_longlong" if proxy in parameters.seeds else "c_void_p" for proxy in parameters.tensors]
    return tensors + ["c_double" if type(number.hint) is float else "c_longlong" for number, _ in parameters.numbers]


class CppProgram(Program):
    """A kernel as one C++ function, which serves all values of its symbols."""

    reuses = True

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.tools, self.parameters = kernel, toolchain.find(), Parameters(kernel, "/")
        # A launch fails only on a bad index, and reports that after it has made its writes.
        self.atomic = not (kernel.validates and kernel.region.written())
        self._source = _source(kernel, self.parameters, self.tools)
        self.source = batches.file_of([self._source])
        self.programs = sum(hint(subkernel.x.size) for subkernel in kernel.subkernels)
        self.identity = self.tools.identity, self.source
        region, tensors = kernel.region, self.parameters.tensors
        self._count = len(region.inputs)
        self._taken = self.parameters.inputs
        donors = {out: region.inputs.index(donor) for out, donor in kernel.reuse.items()}
        self._outputs = [(out.dtype, donors.get(out)) for out in region.outputs]
        pooled = memory.pooled if region.symbols or any(map(memory.is_large, region.outputs)) else None
        self._empty = pooled or empty_strided_cpu
        numbers = [number for number, _ in self.parameters.numbers]
        self._launch_sizes = size_evaluator(kernel, (tuple(numbers), tuple(out.layout for out in region.outputs)))
        self._types = _argument_types(self.parameters)
        self._functions: dict[Hashable, Callable[..., int]] = {}  # by the number of threads
        if self.atomic:
            self.convention = Convention(
                read_context,
                tuple(tensors),
                tuple(numbers),
                self.parameters.seeds,
                takes_tensors=True,
                returns_status=kernel.validates,
                allocate=pooled,
            )

    def prepare(self) -> None:
        calling.prepare(self.tools)
        batches.start(self.tools, self._source)

    def build(self, capability: int = 0) -> ctypes.CDLL:
        return self.tools.library(self.source)

    def _function(self, threads: Any) -> Callable[..., int]:
        """Return the function that launches the kernel on this many threads."""
        if threads not in self._functions:
            letters = "".join(_LETTERS[name] for name in self._types)
            entry = batches.start(self.tools, self._source)()
            self._functions[threads] = calling.function(self.tools, entry, letters, threads)
        return self._functions[threads]

    def bind(self, context: Hashable, numbers: Sequence[Any]) -> tuple[Function, tuple[Any, ...]] | None:
        return (self._function(context), ()) if self.verified else None

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return self._run(inputs, reuse=True)

    def trial(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return self._run(inputs, reuse=False)

    def _run(self, inputs: Sequence[Any], *, reuse: bool) -> tuple[torch.Tensor, ...]:
        """Allocate the outputs and call the kernel. With `reuse`, outputs take the memory of inputs where they may."""
        numbers, layouts = self._launch_sizes(*inputs[self._count :])
        outputs = [
            in_layout(inputs[donor], shape, strides)
            if donor is not None and reuse
            else self._empty(shape, strides, dtype)
            for (dtype, donor), (shape, strides) in zip(self._outputs, layouts)
        ]
        taken = [int(inputs[n]) if by_value else inputs[n] for n, by_value in self._taken]
        if self._function(torch.get_num_threads())(*taken, *outputs, *numbers):
            raise IndexError("an index is out of range")
        return tuple(outputs)

    def standalone(self, inputs: Sequence[Any]) -> str:
        numbers, layouts = self._launch_sizes(*inputs[self._count :])
        outputs = (f"torch.empty_strided(*{sizes}, dtype={dtype})" for (dtype, _), sizes in zip(self._outputs, layouts))
        return _SCRIPT.format(
            source=self.source,
            outputs=", ".join(outputs),
            command=self.tools.arguments(),
            name=self.kernel.name,
            types=", ".join(f"ctypes.{name}" for name in ("c_int", *self._types)),
            arguments="".join(
                f"int(inputs[{n}]), " if seed else f"inputs[{n}].data_ptr(), " for n, seed in self._taken
            ),
            numbers=f"[{', '.join(map(operand, numbers))}]",
        )
