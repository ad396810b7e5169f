"""Random tensor programs: views, in-place writes, broadcasts and reductions over mixed dtypes and layouts.

A program is grown one line at a time on sample tensors, keeping the lines that eager accepts. All values are small
multiples of a power of two wherever a step function could see them, so any difference from eager is a fault.

One program in ten is also called with other sizes, 0 and 1 among them, and one in seven is also compiled as C++.
With a STEP of 10 or 7, only those are run.

    python tests/support/random_programs.py COUNT [FIRST_SEED] [STEP]
"""

import contextlib
import random
import sys
import warnings
from unittest import mock

import environment  # noqa: F401  (sets up Triton's interpreter when run as a script)
import oracle
import torch
import torch.nn.functional as F

import jitcore
from jitcore.executors.common import first_launch, tiles
from jitcore.executors.cpp import loops, simd, strips
from jitcore.executors.cpp import program as cpp_program
from jitcore.executors.triton import schedule
from jitcore.passes.decompose import split_reductions

ON_CPU = oracle.DEVICE == "cpu"
DTYPES = ["float32"] * 4 + ["float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool"]
VIEWS = [
    "{a}.transpose({d}, {e})", "{a}.unsqueeze({d})", "{a}.select({d}, -1)", "{a}[..., ::2]", "{a}[1:]",
    "{a}[1::3]",
    "{a}.narrow({d}, 1, 2)", "{a}.reshape(-1)", "{a}.reshape({n}, -1)", "{a}.flatten({d})", "{a}.squeeze()",
    "{a}.unsqueeze(0).expand(2, *{a}.shape)", "{a}.chunk(2, {d})[-1]", "{a}.diagonal(0, {d}, {e})", "{a}.detach()",
    "{a}.contiguous()", "{a}.unfold({d}, 2, 1)", "{a}.unflatten({d}, (2, -1))", "{a}.movedim({d}, {e})",
]  # fmt: skip
EXACT = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} + {c}", "{c} - {a}", "{a} * {c}", "-{a}", "{a}.abs()", "{a}.relu()",
    "torch.maximum({a}, {b})", "{a}.clamp(-1, 2)", "{a}.clone()", "{a}.to(torch.{t})", "torch.ones_like({a})",
    "{a}.sum({d})", "{a}.sum(({d}, {e}), keepdim=True)", "{a}.sum()", "{a}.amax({d}, keepdim=True)", "{a}.amin({d})",
    "torch.cat([{a}, {b}], {d})", "{a}.flip({d})", "{a}.cumsum({d})", "{a}.tril()", "torch.add({a}, {b}, alpha=2)",
    "F.pad({a}, (1, {n}), value={c})", "torch.stack([{a}, {b}], {d})", "torch.cat([{a}[1:], {b}, {a}])",
    "{a}.index_select({d}, {b}.flatten()[:5].long() % {a}.shape[{d}])", "{a}[{b}.long() % len({a}) - 1]",
    "{a}.gather({d}, {a}.long() % {a}.shape[{d}])", "torch._foreach_mul([{a}, {b}], 2)[{n} % 2]",
    "{a} + {a}.sum(0)", "({a} - {a}.sum(-1, True)).sum(0)",
    "{a}.roll({n} - 3, {d})", "{a}.roll((1, {n}), ({d}, {e}))", "{a}.repeat({n}, *[1] * ({a}.ndim - 1), 2)",
    "F.pixel_shuffle({a}, 2)", "F.pixel_unshuffle({a}, 2)",
    "{a} @ {b}", "{a} + torch.arange({a}.shape[-1], device={a}.device)",
]  # fmt: skip
# These turn a last-place difference into a large one, so they only get exact values.
STEPS = [
    "{a} > {b}", "{a} == {c}", "torch.where({a} > 0, {b}, {a})", "{a}.masked_fill({b} < 0, {c})", "{a} // 2", "{a} % 3",
    "{a}.floor()", "{a}.sign()", "{a}.argmax({d})", "{a}.max({d}).values", "{a}.any({d})", "{a} & {b}", "~{a}",
    "({a} + 1 if {b}.sum() > 0 else {a} * 2)",
]  # fmt: skip
INEXACT = [
    "{a}.sin()", "{a}.tanh()", "{a}.sigmoid()", "F.gelu({a})", "{a}.softmax({d})", "{a}.mean({d}, keepdim=True)",
    "{a} / ({b} * {b} + 1)", "F.layer_norm({a}, {a}.shape[-1:], eps=1.0)", "{a}.logsumexp({d})", "F.dropout({a}, 0.25)",
    "{a}.var({d}, correction=0)", "F.glu({a}, {d})",
]  # fmt: skip
SMOOTH = [
    line for line in EXACT if not any(word in line for word in ("abs", "relu", "max", "min", "clamp", ".to(", "long"))
]
WRITES = [
    "{a}.add_({b})", "{a}.mul_({c})", "{a}.copy_({b})", "{a}.neg_()", "{a}.zero_()", "{a}[0] = {c}", "{a}[-1] = {b}[0]",
    "{a}.sub_({b}.sum({d}, keepdim=True))", "{a}.copy_({a}.transpose({d}, {e}) * 2)", "torch.mul({b}, {b}, out={a})",
    "torch._foreach_add_([{a}], [{b}], alpha=2)",
]  # fmt: skip


def draw_input(rng, shape):
    """A function that makes a tensor of one layout with new values, for any sizes of the same rank."""
    kept = [rng.random() >= 0.15 for _ in shape[rng.choice([0, 0, 0, 1]) :]]
    dtype, order = getattr(torch, rng.choice(DTYPES)), rng.sample(range(len(kept)), len(kept))
    style = rng.choice(["contiguous", "contiguous", "permuted", "permuted", "gaps", "expanded"])
    tracked = dtype in (torch.float32, torch.float64) and rng.random() < 0.4

    def make(sizes):
        shape = [size if keep else 1 for size, keep in zip(sizes[len(sizes) - len(kept) :], kept)]
        values = torch.randint(0 if dtype is torch.uint8 else -3, 4, shape, device=oracle.DEVICE).to(dtype)
        if style == "permuted":
            values = values.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
        elif style == "gaps":
            values = torch.stack([values, values], -1)[..., 1]
        elif style == "expanded" and shape:
            values = values[:1].expand(shape)
        return values.detach().requires_grad_(tracked)

    return make


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def generate(rng, long=False):
    """The source of a function, a function that makes its arguments, and the sizes that it was grown on."""
    rank = rng.choice([1, 2, 2, 3, 3, 4])
    shape = [rng.choice([2, 3, 4, 4, 6] + [8, 9, 12] * (rank < 3)) for _ in range(rank)]
    if long:  # enough to fill a CPU's vectors
        shape[rng.choice([-1, -1, 0])] = rng.choice([24, 40, 67, 70, 132])
    makers = [draw_input(rng, shape) for _ in range(rng.randint(1, 3))]
    aliased = rng.random() < 0.15

    def make_args(sizes=shape):
        args = [make(sizes) for make in makers]
        return [*args, args[0].detach()[..., 1:] if args[0].ndim else args[0]] if aliased else args

    def run(lines):
        scope = {"torch": torch, "F": F} | {f"v{n}": arg for n, arg in enumerate(make_args())}
        exec("\n".join(lines), scope)
        return {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}

    lines, values = [], run([])
    parameters, inexact = list(values), set()
    for _ in range(rng.randint(4, 24)):
        a, b = (rng.choice(list(values)[-4:] if rng.random() < 0.6 else list(values)) for _ in range(2))
        fuzzy = any(_memory(values[name]) in {_memory(values[i]) for i in inexact} for name in (a, b))
        kind = rng.choice(
            [
                VIEWS,
                VIEWS,
                SMOOTH if fuzzy else EXACT,
                SMOOTH if fuzzy else EXACT,
                SMOOTH if fuzzy else STEPS,
                INEXACT,
                WRITES,
            ]
        )
        template, rank = rng.choice(kind), max(values[a].ndim, 1)
        fields = {
            "d": rng.randrange(rank),
            "e": rng.randrange(rank),
            "n": rng.choice([2, 3, 4]),
            "t": rng.choice(DTYPES),
        }
        line = template.format(a=a, b=b, c=rng.choice([2, -1, 0.5, 0]), **fields)
        target = a if kind is WRITES else f"v{len(values)}"
        try:
            after = run([*lines, line if kind is WRITES else f"{target} = {line}"])
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        largest = after[target].detach().double().abs().max() if after[target].numel() else 0
        fuzzy = kind is INEXACT or (fuzzy and kind is not VIEWS)
        if _is_ill_defined(template, kind, values[a], values[b], after[target], fuzzy) or not largest < 200:
            continue
        lines.append(line if kind is WRITES else f"{target} = {line}")
        values, inexact = after, inexact | {target} if fuzzy else inexact
    results = ", ".join(rng.sample(list(values), min(len(values), rng.randint(1, 3))) + list(values)[-1:])
    body = "".join(f"    {line}\n" for line in [*lines, f"return {results}"])
    return f"def program({', '.join(parameters)}):\n{body}", make_args, shape


def _is_ill_defined(template, kind, a, b, result, fuzzy):
    """Whether eager itself promises no one answer, or only one too rough to compare."""
    halves = (torch.float16, torch.bfloat16)
    if kind is WRITES and (_memory(a) == _memory(b) and "{b}" in template and "sum" not in template):
        return True
    if kind is WRITES and (
        torch._debug_has_internal_overlap(a) and sum((n - 1) * s for n, s in zip(a.shape, a.stride())) < a.numel() - 1
    ):
        return True
    if kind is WRITES and (
        "out=" in template and a.shape != b.shape or not a.is_floating_point() and b.is_floating_point()
    ):
        return True
    if result.requires_grad and not result.is_floating_point():
        return True
    if ".to(" in template and a.is_floating_point() and result.dtype is torch.uint8:
        return True
    dtypes = {a.dtype, b.dtype, result.dtype}
    rough = not dtypes.isdisjoint(halves) or dtypes >= {torch.float32, torch.float64}
    return rough and (fuzzy or result.requires_grad)


@contextlib.contextmanager
def small_blocks(rng):
    """Make small tensors take the paths of large ones: many programs, loops, ragged edges, split reductions, tiles."""

    def choose(kernel, extents):
        return schedule.Schedule(1, tuple(map(blocks, kernel.subkernels, extents)))

    def blocks(subkernel, extents):
        x, r = (rng.choice([2, 4, 8]) for _ in range(2))
        whole_group, whole_row = (1 << (max(size, 1) - 1).bit_length() for size in (subkernel.group, extents[1]))
        if subkernel.parts:
            return schedule.Blocks(x, whole_row)
        if subkernel.group:
            return schedule.Blocks(*rng.choice([(whole_group, min(r, whole_row)), (min(x, whole_group), whole_row)]))
        points = extents[0] * extents[1]
        return schedule.Blocks(x * (1 << (points // 256).bit_length()), min(r, whole_row))

    limits = {"_SPLIT_ABOVE": 8, "PARTS": 3, "_LEAST_ROW": 2}
    limits["_LEAST_PART"] = dict.fromkeys(split_reductions._LEAST_PART, 2)
    with (
        mock.patch.object(schedule, "choose", choose),
        mock.patch.multiple(split_reductions, **limits),
        mock.patch.object(first_launch, "WHOLE_UP_TO", 0),
        mock.patch.object(tiles, "ELEMENTS_IN_FLIGHT", 1 << 12),
        mock.patch.multiple(
            loops, TASK_ELEMENTS=5, MAX_COLUMNS=8, MIN_COLUMNS=2, TILE=(3, 5), SUM_BLOCK=3, LANES=rng.choice([0, 4])
        ),
        mock.patch.multiple(strips, _PAST_CACHE=0, _STRIP=2, _SHORTEST_STRIP=1, _FEWEST_STAGED=0),
        mock.patch.object(simd, "_WORTH_COPIES", rng.choice([0, 1000])),
        mock.patch.object(cpp_program, "_WORTH_THREADS", 0),
    ):
        yield


def check(rng, vary=False, executors=("torch", "triton")):
    with small_blocks(rng) if rng.random() < 0.5 else contextlib.nullcontext():
        _check(rng, vary, executors)


def _other_sizes(rng, shape):
    """Sizes for later calls, in which the same dimensions change."""
    moving = rng.sample(range(len(shape)), min(len(shape), rng.choice([1, 1, 2])))

    def sizes(first):
        return [first if d == moving[0] else rng.randint(2, 9) if d in moving else n for d, n in enumerate(shape)]

    base = shape[moving[0]]
    return [sizes(first) for first in (base + 2, base + 4, 1, base + 1, 0, 2, base + 6)]


def _calling(fn, make_args, all_sizes):
    """Leaves out the sizes that eager rejects."""

    def program(sizes):
        return oracle.calling(fn, [lambda each=each: make_args(each) for each in sizes])

    def accepted(sizes):
        return oracle.raised(lambda: oracle.observe(program([sizes]), lambda fn: fn)) == "nothing raised"

    return program([all_sizes[0], *filter(accepted, all_sizes[1:])])


def _check(rng, vary, executors):
    torch.manual_seed(0)
    source, make_args, shape = generate(rng, long="cpp" in executors and rng.random() < 0.5)
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    sizes = [shape] * (4 if " if " in source else 2) + (_other_sizes(rng, shape) if vary else [])
    program = _calling(scope["program"], make_args, sizes)
    try:
        oracle.observe(program, lambda fn: fn)
    except RuntimeError:  # it overwrote something that its backward needs
        program = _calling(torch.no_grad()(scope["program"]), lambda each: [t.detach() for t in make_args(each)], sizes)
    for executor in executors:
        try:
            jitted = oracle.check(program, executor, may_fall_back=True)
            for f in jitted:
                assert "failed with" not in jitcore.explain(f), jitcore.explain(f)
        except Exception as error:
            layouts = [(t.dtype, t.shape, t.stride(), t.requires_grad) for t in make_args()]
            error.add_note(f"under {executor}, with {layouts} and sizes {sizes}\n{source}")
            raise


def count_failures(check_seed, seeds):
    failures = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", jitcore.KernelWarning)
        for seed in seeds:
            try:
                check_seed(seed)
            except Exception as error:
                failures += 1
                notes = getattr(error, "__notes__", ())
                print(f"seed {seed}: {type(error).__name__}: {error}", *notes, sep="\n", flush=True)
            oracle.kernel_watch.LAUNCHES.clear()
    return failures


def main(count, first=0, step=1):
    def check_seed(seed):
        check(random.Random(seed), seed % 10 == 0, ("torch", "triton", *["cpp"] * (seed % 7 == 0 and ON_CPU)))

    failures = count_failures(check_seed, range(first, first + count * step, step))
    print(f"{count - failures} of {count} random programs match eager")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
