"""Random programs that get extreme values once two mild calls have passed the check of the first launch.

A program has a few independent lanes, each with its own arguments, and is run forward and backward. A lane is one of:

- A chain of ops that eager rounds correctly. It has to give eager's bits, with the signs of zeros.
- One op whose instructions and order are the compiler's. Its infinities and NaNs have to be eager's, and its error
  against float64 is bounded by eager's own error, as `_is_accurate` says.
"""

import functools
import math
import re
import textwrap

import oracle
import torch
import torch.nn.functional as F
from random_sources import Mismatch, Program, alternatives, expand

import jitcore

FLOATS = ["float32"] * 4 + ["float64", "float16", "bfloat16"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8"]
SHAPE = (6, 19)  # a row fills a vector and leaves a tail

# C++ leaves it undefined to cast a float that is out of range, and to divide the least integer by -1. Which zero is the
# larger depends in eager on the position in a vector, so a maximum is followed by adding zero.
TABLES = {
    "c": "0 ¦ 1 ¦ -1 ¦ 2 ¦ 0.5 ¦ -0.0 ¦ 3 ¦ 0.0 ¦ 1024.0 ¦ -0.25 ¦ math.inf ¦ -math.inf",
    "cmp": "== ¦ != ¦ >= ¦ > ¦ <=",
    "float": """
        $ ¦ (<float> + <float>) ¦ (<float> - <float>) ¦ (<float> * <float>) ¦ (<float> / <float>) ¦ (<float> + <c>)
        (<c> - <float>) ¦ (<float> - <c>) ¦ (<float> * <c>) ¦ (<float> / <c>) ¦ (-<float>) ¦ <float>.abs()
        <float>.square() ¦ <float>.floor() ¦ <float>.ceil() ¦ <float>.round() ¦ <float>.trunc() ¦ <float>.sign()
        <float>.frac() ¦ <float>.clone() ¦ <float>.reciprocal() ¦ <float>.copysign(<float>.detach())
        <float>.nan_to_num() ¦ <float>.half().to(dtype) ¦ <float>.bfloat16().to(dtype) ¦ <float>.double().to(dtype)
        <float>.float().to(dtype) ¦ (<float>.relu() + 0.0) ¦ (torch.maximum(<float>, <float>) + 0.0)
        (torch.minimum(<float>, <float>) + 0.0) ¦ (<float>.clamp(-1, 2) + 0.0) ¦ (torch.fmax(<float>, <float>) + 0.0)
        (torch.fmin(<float>, <float>) + 0.0) ¦ (<float>.clamp(min=<float>) + 0.0) ¦ (F.hardtanh($) + 0.0)
        F.threshold(<float>, 0.5, 2) ¦ F.leaky_relu(<float>, 0.25) ¦ (F.relu6($) + 0.0)
        torch.where(<bool>, <float>, <float>) ¦ <float>.masked_fill(<bool>, <c>) ¦ (<float> * <bool>) ¦ <float>.tril()
        <float>.flip(1) ¦ <float>.roll(2, 1) ¦ F.pad(<float>[:, 1:], (1, 0)) ¦ <float>.clone().mul_(<c>)
        (<float> ** 1) ¦ (<float> ** 0) ¦ torch.cat([<float>[:2], <float>[2:]]) ¦ <float>.t().contiguous().t()
        (<float> + torch.zeros(19, dtype=dtype)) ¦ (<float> * torch.zeros(19, dtype=dtype))
        (<float> * torch.ones(19, dtype=dtype))
    """,
    "bool": """
        ($ > 0) ¦ (<float> <cmp> <float>) ¦ (<float> <cmp> <c>) ¦ <float>.isnan() ¦ <float>.isinf() ¦ <float>.isfinite()
        <float>.bool() ¦ <float>.logical_not() ¦ <float>.isneginf() ¦ (~<bool>) ¦ <float>.nan_to_num().signbit()
        torch.logical_and(<float>, <float>)
    """,
    "dim": "0 ¦ 1 ¦ 1",
    "floats": """
        <float> ¦ <float> ¦ <float> ¦ <float> ¦ <float> ¦ <bool> ¦ <float>.argmax(<dim>) ¦ <float>.argmin(<dim>)
        <float>.any(<dim>) ¦ <float>.amax(<dim>) + 0.0 ¦ <float>.amin(<dim>) + 0.0 ¦ <float>.max(<dim>).values + 0.0
        <float>.min(<dim>).indices ¦ <float>.all(<dim>) ¦ <float>.nan_to_num().clamp(-100, 100).to(torch.int8)
        <bool>.sum(<dim>) ¦ <float>.detach().max() + 0.0 ¦ <float>.detach() // <float>.detach()
        <float>.detach() % 3 + 0.0 ¦ <float>.detach() // 2 ¦ <float>.detach().fmod(2)
    """,
    "n": "1 ¦ 2 ¦ 3 ¦ 7 ¦ 100 ¦ 127 ¦ -3",
    "other": "int64 ¦ int32 ¦ int16 ¦ int8 ¦ uint8 ¦ bool",
    "int": """
        $ ¦ (<int> + <int>) ¦ (<int> - <int>) ¦ (<int> * <int>) ¦ (<int> + <n>) ¦ (<n> - <int>) ¦ (<int> * <n>)
        (-<int>) ¦ <int>.abs() ¦ (<int> // <n>) ¦ (<int> % <n>) ¦ <int>.fmod(<n>)
        <int>.div(<n>, rounding_mode="trunc") ¦ (<int> // ((<int> | 1) & ~2)) ¦ (<int> % ((<int> | 1) & ~2))
        (<int> & <int>) ¦ (<int> ^ <int>) ¦ (~<int>) ¦ (<int> >> 3) ¦ (<int> ** 2) ¦ (<int> ** 3) ¦ <int>.sign()
        <int>.relu() ¦ <int>.clamp(1, 100) ¦ torch.maximum(<int>, <int>) ¦ <int>.to(torch.<other>).to(dtype)
        torch.where(<int> <cmp> <int>, <int>, 1) ¦ torch.add(<int>, <int>, alpha=3)
        torch.addcmul(<int>, <int>, <int>, value=2)
    """,
    "integers": """
        <int> ¦ <int> ¦ <int> <cmp> <int> ¦ <int> <cmp> <n> ¦ <int> <cmp> 0.5 ¦ <int> <cmp> 300 ¦ <int> <cmp> 2**31
        <int>.sum(<dim>) ¦ <int>.sum(1, dtype=dtype) ¦ <int>.amax(<dim>) ¦ <int>.argmin(<dim>) ¦ <int>.float()
        <int>.double() ¦ <int>.half() ¦ <int>.bfloat16() ¦ <int> / <int> ¦ <int> * 0.5 ¦ <int> + <int>.to(torch.<other>)
        <int> <cmp> <int>.to(torch.<other>) ¦ <int>.any(<dim>) ¦ <int>.long() * 2**40 ¦ <int> + 2**40
        <int> <cmp> <int>.float() ¦ <int>.cumsum(1)
    """,
    "elementwise": """
        $.exp() ¦ $.expm1() ¦ $.exp2() ¦ $.log() ¦ $.log1p() ¦ $.log2() ¦ $.log10() ¦ $.sqrt() ¦ $.rsqrt() ¦ $.sin()
        $.cos() ¦ $.tan() ¦ $.asin() ¦ $.acos() ¦ $.atan() ¦ $.sinh() ¦ $.cosh() ¦ $.asinh() ¦ $.acosh() ¦ $.atanh()
        $.erf() ¦ $.erfc() ¦ $.tanh() ¦ $ ** 3 ¦ $ ** 0.5 ¦ $ ** -0.5 ¦ $ ** -2 ¦ $ ** 1.5 ¦ $ ** 4 ¦ $ ** $ ¦ 2 ** $
        torch.hypot($, $) ¦ torch.atan2($, $) ¦ $.deg2rad() ¦ $.sigmoid() ¦ F.silu($) ¦ F.gelu($)
        F.gelu($, approximate="tanh") ¦ F.mish($) ¦ F.softplus($) ¦ F.softplus($, 2, 4) ¦ F.elu($) ¦ F.celu($, 2.0)
        F.selu($) ¦ F.hardswish($) ¦ F.hardsigmoid($) ¦ F.logsigmoid($) ¦ $.logit() ¦ $.logit(0.125) ¦ F.softsign($)
        torch.xlogy($, $) ¦ torch.special.xlog1py($, $) ¦ torch.logaddexp($, $) ¦ torch.lerp($, $, 0.25)
        torch.lerp($, $, $) ¦ torch.addcmul($, $, $, value=2) ¦ torch.addcdiv($, $, $, value=0.5)
        torch.add($, $, alpha=3) ¦ F.glu(torch.cat([$, $]), 0) ¦ F.mse_loss($, $, reduction="none")
        F.huber_loss($, $, reduction="none") ¦ F.smooth_l1_loss($, $, reduction="none")
        F.binary_cross_entropy_with_logits($, $, reduction="none") ¦ F.dropout($, 0.5) ¦ $ % $ ¦ $.fmod($)
    """,
    "rowwise": """
        $.sum(1) ¦ $.mean(1) ¦ $.var(1) ¦ $.std(1) ¦ $.var(1, correction=0) ¦ torch.var_mean($, 1)[0] ¦ $.logsumexp(1)
        $.norm(dim=1) ¦ $.norm(1, dim=1) ¦ $.norm(math.inf, dim=1) ¦ $.softmax(1) ¦ $.log_softmax(1)
        F.layer_norm($, (19,)) ¦ F.rms_norm($, (19,), eps=1e-6) ¦ F.group_norm($[:, None], 1)[:, 0]
        F.batch_norm($.t(), None, None, training=True).t() ¦ $.t().contiguous().softmax(0).t()
        F.cross_entropy($, torch.arange(6), reduction="none") ¦ F.nll_loss($, torch.arange(6), reduction="none")
        $.t().contiguous().var(0) ¦ F.cross_entropy($, torch.arange(6), reduction="none", ignore_index=2)
    """,
}
GRAMMAR = {symbol: alternatives(table) for symbol, table in TABLES.items()}
# Triton follows CUDA, which does not round a number to a half type first. So only the others get inexact numbers.
CPU_NUMBERS = ["0.7", "-0.1", "1e-8", "1e-42", "70000.0", "1e30"]
_LANE = re.compile(r"out\[(\d+)\] = (.*)  # (\w+)")


def generate(rng, executor="torch"):
    dtype = rng.choice(FLOATS * 3 + INTEGERS)
    grammar = GRAMMAR | {"c": GRAMMAR["c"] + CPU_NUMBERS * (executor != "triton")}
    if executor == "triton" and dtype == "float16":  # CUDA takes a root for an exponent of a half, and the CPU a power
        grammar["elementwise"] = [text for text in grammar["elementwise"] if not re.search(r"\*\* -?[01].5", text)]
    kinds = ["integers"] if dtype in INTEGERS else ["floats", "floats", "elementwise", "elementwise", "rowwise"]
    lanes = []
    while len(lanes) < (1 if executor == "torch" else 3):
        kind = rng.choice(kinds)
        parts = expand(rng, grammar, rng.choice(grammar[kind]), 2).split("$")
        text = "".join(f"{part}lanes[{len(lanes)}][{n}]" for n, part in enumerate(parts[:-1])) + parts[-1]
        lane = f"out[{len(lanes)}] = {text}  # {kind}"
        mild = [[torch.ones(SHAPE, dtype=getattr(torch, dtype))] * 4] * 3
        if (
            len(parts) <= 5
            and oracle.raised(lambda: _define(_source(dtype, [lane]))["program"](mild)) == "nothing raised"
        ):
            lanes.append(lane)
    first = rng.randrange(10**6)
    return Program(_source(dtype, lanes), tuple(f"values from seed {first + n}" for n in range(3)), executor)


def _source(dtype, lanes):
    body = textwrap.indent("\n".join(["out = {}", *lanes, "return out"]), "    ")
    return f"dtype = torch.{dtype}\ndef program(lanes):\n{body}"


def _define(source):
    scope = {"torch": torch, "F": F, "math": math}
    exec(source, scope)
    return scope


def _mild(dtype):
    return torch.randint(1, 8, SHAPE).to(dtype) / 8 if dtype.is_floating_point else torch.randint(1, 5, SHAPE).to(dtype)


def _extreme_elements(dtype, past_overflow=0.5):
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        root = math.isqrt(info.max)
        values = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, root, root + 1, 0, 1, 2, -1, -7]
        values += [2**24 + 1, 2**31, 2**53 + 1, 65520, 2049, 2**30 + 2**22 + 1]
        choices = torch.tensor([value for value in values if info.min <= value <= info.max], dtype=dtype)
    else:
        info = torch.finfo(dtype)
        values = [0.0, math.inf, math.nan, info.max, info.max / 2, info.max**0.5 * 2, info.tiny, info.tiny * info.eps]
        values += [
            info.tiny / 4,
            info.tiny**0.5 / 2,
            info.eps / 4,
            1 - info.eps / 2,
            1 / info.eps + 1,
            math.log(info.max) + past_overflow,
        ]
        values += [0.0, math.inf, 0.5, 0.7, 1.0, 2.5, 3.0, 6.0, 20.0, 50.0, 104.0, 1e4, 65520.0]
        choices = torch.tensor(values + [-value for value in values], dtype=torch.float64).to(dtype)
    return choices[torch.randint(len(choices), SHAPE)]


def _extreme_rows(dtype, squares_fit=False):
    """Return rows of which each is extreme in one way, so that no result depends on the order of a sum."""
    info, rows = torch.finfo(dtype), torch.randn(SHAPE, dtype=torch.float64)
    huge, tiny = (info.max**0.25, info.tiny**0.25) if squares_fit else (info.max, info.tiny / 4)
    large_mean = 1e8 if dtype is torch.float64 else 1 / (16 * info.eps)  # no wider type could judge a larger one
    for row in rows:
        way, some = int(torch.randint(13, ())), torch.randperm(len(row))
        if way < 5:
            row[some[0]] = [math.inf, -math.inf, math.nan, huge, -huge][way]
        elif way < 7:
            row[some[: len(row) - way + 5]] = -math.inf
        elif way == 7:
            row[some[:2]] = torch.tensor([math.inf, -math.inf], dtype=row.dtype)
        else:
            scale, mean = [(0, 0), (0, 1000), (1, large_mean), (tiny, 0), (100, 0)][way - 8]
            row.mul_(scale).add_(mean)
    return rows.to(dtype)


def _maker(program, dtype, lane):
    """Return the function that makes a lane's extreme values."""
    if lane[-1] == "elementwise" and dtype is torch.float64 and re.search(r"\.(sinh|cosh)", lane[1]):
        # The CPU's vector code overflows where exp does, before the true value, and no wider type can show that.
        return functools.partial(_extreme_elements, past_overflow=1)
    if lane[-1] != "rowwise":
        return _extreme_elements
    # A CPU takes moments in float64. So it is no oracle for their range under Triton, or in float64 itself.
    # Whether the squares of its batch norm overflow depends on the layout.
    lacks_oracle = program.executor == "triton" or dtype is torch.float64 or "batch_norm" in lane[1]
    takes_moments = re.search("var|std|(layer|group|batch)_norm", lane[1])
    return functools.partial(_extreme_rows, squares_fit=bool(takes_moments and lacks_oracle))


def _run(function, lanes, cotangents=None, convert=torch.clone):
    """Return {lane: [result, *gradients]}."""
    lanes = [[convert(t.clone()).requires_grad_(t.is_floating_point()) for t in lane] for lane in lanes]
    torch.manual_seed(0)
    out = function(lanes)
    tracked = [n for n, result in out.items() if result.requires_grad]
    if tracked:
        shaped = [cotangents[: out[n].numel()].view(out[n].shape).to(out[n].dtype) for n in tracked]
        torch.autograd.backward([out[n] for n in tracked], shaped)
    return {n: [result.detach(), *(t.grad for t in lanes[n])] for n, result in out.items()}


def _with_gaps(tensor):
    """Return a copy on which eager takes its scalar path."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def _is_identical(got, expected):
    return ((got == expected) & (got.signbit() == expected.signbit())) | (got.isnan() & expected.isnan())


def _is_accurate(got, expected, precise, nearby, by_rows):
    """Return which elements are as close to the float64 result `precise` as eager's are.

    The error may be twice eager's. That may be zero by luck, so there is also room for a few roundings of the result,
    and of the arguments, whose effect `nearby` shows. Where eager's own overflow made an infinity or a NaN of a finite
    result, the finite result is accepted too, and in a row any result, since such an overflow depends on the order.
    """
    info = torch.finfo(got.dtype)
    roundings = 4 if got.element_size() == 2 else 16

    def largest(errors):
        errors = errors.abs().nan_to_num(0, 0, 0)
        return errors.amax(1, keepdim=True) if by_rows and errors.ndim == 2 else errors

    room = 2 * largest(expected - precise) + roundings * info.eps * (largest(precise) + info.tiny)
    room = room + sum(largest(other - precise) for other in nearby)
    overflowed = by_rows & ~expected.isfinite() & precise.to(got.dtype).isfinite()
    return ((got - precise).abs() <= room) | (got == precise.to(got.dtype)) | overflowed


def _compare(program, lane, inputs, got, references):
    number, text, kind = lane
    for position, (have, want, scalar, precise, *nearby) in enumerate(zip(got, *references)):
        what = f"the gradient of argument {position - 1}" if position else "the result"
        facts = [t if t is None else (t.dtype, t.shape, t.stride()) for t in (want, have)]
        if facts[0] != facts[1]:
            raise Mismatch(f"{what} of {text}: eager {facts[0]}, compiled {facts[1]}")
        if have is None:
            continue
        good = _is_identical(have, want) | _is_identical(have, scalar)
        if kind in ("elementwise", "rowwise"):
            # On a CPU, eager's variances accumulate in float64, so narrower types lose nothing to a large mean.
            is_wider = program.executor != "triton" and have.dtype is not torch.float64
            is_variance = re.search("var|std", text) and not position and is_wider
            good |= _is_accurate(have, want, precise, [] if is_variance else nearby, kind == "rowwise")
            if re.search("tanh|sigmoid|elu|silu|mish|softplus|glu|logit|logadd|softmax|entropy|logsumexp|expm1", text):
                good |= (have - precise).abs() <= 16 * torch.finfo(have.dtype).eps  # these subtract from 1
        if not good.all():
            where = tuple((~good).nonzero()[0].tolist())
            spot = where[:1] if kind == "rowwise" or have.ndim < 2 else where
            values = [t[spot].tolist() for t in inputs if have.shape[:1] == t.shape[:1]]
            raise Mismatch(
                f"{what} of {text} in {have.dtype}: eager {want[where].item()!r}, compiled {have[where].item()!r}, "
                f"float64 {precise[where].item()!r} at {where}, for {values}"
            )


def check(program):
    """Raise `Mismatch` unless the program does the same jitted as in eager. Return the jitted function."""
    scope = _define(program.source)
    function, dtype = scope["program"], scope["dtype"]
    jitted = jitcore.jit(function, executors=[program.executor], strict=True)
    lanes = {int(lane[0]): lane for lane in _LANE.findall(program.source)}
    counts = [lanes[n][1].count("lanes[") if n in lanes else 0 for n in range(3)]
    wide = torch.Tensor.double if dtype.is_floating_point else torch.clone
    for step in (None, None, *program.steps):
        torch.manual_seed(int(step.split()[-1]) if step else 0)
        makers = [_maker(program, dtype, lanes.get(n, "-")) for n in range(3)]
        inputs = [[(make if step else _mild)(dtype) for _ in range(count)] for make, count in zip(makers, counts)]
        cotangents = torch.randint(-4, 5, (math.prod(SHAPE),)) / 2
        shifts = torch.randn(2, *SHAPE).sign().double() * (2 * torch.finfo(dtype).eps if dtype.is_floating_point else 0)
        got = _run(jitted, inputs, cotangents)
        if step:
            conversions = [torch.clone, _with_gaps, wide]
            conversions += [lambda t, shift=shift: t * (1 + shift) for shift in shifts if dtype.is_floating_point]
            references = [_run(function, inputs, cotangents, convert) for convert in conversions]
            for n, lane in lanes.items():
                _compare(program, lane, inputs[n], got[n], [reference[n] for reference in references])
    return jitted
