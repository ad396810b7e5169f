"""Random programs that are warmed up on harmless values, and then get values that eager refuses.

Ops that check their values stand between writes to arguments, Python side effects and random draws. Their results are
used, dropped, or computed under `try`. After each call, the type of the exception, the arguments, the log, the state of
the generator and the gradients have to be eager's. The tensors are on the CPU, where a refusal can be survived.
"""

import textwrap
import types

import oracle
import torch
import torch.nn.functional as F
from random_sources import Mismatch, Program, alternatives, expand

import jitcore

# What each argument is in a harmless call, and what may take the place of one element of it, or of a number.
ARGUMENTS = {
    "x": ("torch.randint(-3, 4, (4, 5)).float()", "math.nan ¦ math.inf"),
    "w": ("torch.randint(-3, 4, (4, 5)).float().requires_grad_()", "math.nan"),
    "buffer": ("torch.ones(4, 5)", "math.inf"),
    "index": ("torch.randint(0, 4, (4,))", "4 ¦ 5 ¦ -1 ¦ -5 ¦ -6 ¦ 20 ¦ 2**32 ¦ 2**32 + 1 ¦ -100 ¦ -2**63 ¦ 2**40"),
    "divisor": ("torch.randint(1, 4, (4,))", "0 ¦ 0 ¦ 0 ¦ -2 ¦ 256 ¦ 2**32"),
    "chance": ("torch.randint(1, 4, (4, 5)) / 4", "-0.5 ¦ 1.5 ¦ math.nan ¦ math.inf ¦ -3.0 ¦ 0.0"),
    "k": ("3", "0 ¦ -1 ¦ -7 ¦ 5 ¦ 9"),
    "big": ("7", "0 ¦ 300 ¦ -200 ¦ -1 ¦ 70000 ¦ 2**31 ¦ 2**63 ¦ 2**64 ¦ -2**63 - 1 ¦ 10**400"),
    "rate": ("0.25", "0.0 ¦ -0.5 ¦ 1.5 ¦ math.nan ¦ math.inf ¦ -math.inf"),
    "huge": ("2.5", "1e5 ¦ -1e9 ¦ 1e39 ¦ 1e300"),
}
TABLES = {
    "x": "x ¦ w ¦ x ¦ w ¦ (x + 1) ¦ (w * 2) ¦ buffer ¦ (x + w) ¦ y",
    "i": """
        index ¦ index ¦ index ¦ (index + 0) ¦ index.flip(0) ¦ index.int() ¦ (index * 1).clone() ¦ index[:1].expand(4)
    """,
    "d": "divisor ¦ divisor ¦ (divisor * 2) ¦ divisor.int() ¦ divisor.to(torch.uint8) ¦ divisor[1] ¦ divisor.abs()",
    "int": "index ¦ (index + 7) ¦ index.int() ¦ index.to(torch.uint8) ¦ index.to(torch.int8) ¦ index.short()",
    "p": "chance ¦ chance ¦ (chance * 1) ¦ chance.double() ¦ (chance + w * 0)",
    # This is often a size, and running out of memory is no refusal of a value, so it has to stay small.
    "k": "k ¦ k ¦ (k + 0) ¦ min(int(divisor[0]), 256)",
    "reduction": "'mean' ¦ 'sum' ¦ 'none'",
    "new": "buffer ¦ x.clone() ¦ (w + 1) ¦ torch.zeros(4, 5)",
    "checked": """
        <x>[<i>] ¦ <x>[:, <i>] ¦ <x>[<i>, <i>] ¦ <x>[<i>][:1] ¦ <x>[<i>][:0] ¦ <x>[index[2]] ¦ <x>[:, :0][<i>]
        <x>[index.tolist()] ¦ <x>.index_select(0, <i>) ¦ <x>.index_select(1, <i>)[:, 0] ¦ <x>.gather(1, <i>[:, None])
        <x>.take(<i>) ¦ <x>[index][index] ¦ <x>.gather(0, <i>[None])[:, :2] ¦ <x>.take_along_dim(<i>[:, None], 1)
        F.embedding(<i>, <x>) ¦ <x>[<i>] * 0 ¦ F.embedding(<i>, <x>, padding_idx=1)
        F.embedding_bag(<i>[None], <x>, mode="sum") ¦ torch.zeros_like(<x>[<i>]) ¦ torch.where(x > 9, <x>[<i>], 0)
        <x>[<i>].shape[0] ¦ torch.ones(4, 5)[<i>] ¦ torch.arange(4)[<i>] ¦ <x>[:1].expand(4, 5)[<i>]
        torch.cat([<x>[<i>], x])[4:] ¦ F.pad(<x>[<i>], (0, 0, -2, 1)) ¦ <x>[<i>].tril(-2) ¦ <x>[<i>] ** 0
        <x>[<i>].sum(0) ¦ <x>[0, :1].index_select(0, <i> // 4) ¦ <x>[0, 0].index_select(0, <i>[:1] // 4)
        <x>[<i>].fill_(1) ¦ F.one_hot(<i>, 4) ¦ F.one_hot(<i>.clamp(max=9)).sum() ¦ F.one_hot(<i>, 5)[0]
        torch.bincount(<i>.clamp(max=9)) ¦ F.one_hot(index % 4, <k>) ¦ F.nll_loss(<x>, <i>, reduction=<reduction>)
        F.cross_entropy(<x>, <i>, reduction=<reduction>) ¦ F.cross_entropy(<x>, <i>, label_smoothing=0.25)
        F.nll_loss(<x>, <i>, chance[0].detach(), ignore_index=5) ¦ F.cross_entropy(<x>.t()[None], <i>[None])
        F.multi_margin_loss(<x>, <i>) ¦ F.nll_loss(<x>[0], index[1])
        F.cross_entropy(<x>, index % 4, label_smoothing=rate) ¦ F.nll_loss(<x>, <i>, ignore_index=-<k>)
        <new>.index_add_(0, <i>, x) ¦ <new>.index_copy_(0, <i>[:1], x[:1]) ¦ <new>.index_fill_(1, <i>, 2)
        <new>.put_(<i>, x[:, 0], True) ¦ <new>.scatter_(1, <i>[:, None], 3) ¦ <new>.scatter_add_(1, <i>[:, None], x)
        <new>.index_put_((<i>,), x, True) ¦ <x>.scatter_reduce(1, <i>[:, None], x, "sum") ¦ <x>.index_add(0, <i>, w)
        operator.setitem(<new>, <i>, 2) ¦ F.max_unpool1d(x[None, :1, :4], <i>[None, None], 1)
        torch.unravel_index(<i>, (2, 2))[0] ¦ torch.searchsorted(x[0, :4], x[1], sorter=<i>) ¦ <int> // <d>
        <int> % <d> ¦ torch.fmod(<int>, <d>) ¦ torch.div(<int> // 2, <d>, rounding_mode="trunc") ¦ 7 // <d> ¦ 7 % <d>
        (index // <d>)[:1] ¦ (index % <d>) * 0 ¦ index.clone().floor_divide_(<d>) ¦ index.remainder_(<d>) ¦ <int> // <k>
        <int> % big ¦ torch.where(divisor != 0, index // divisor, 0) ¦ <int> ** <k> ¦ <int> ** <d>
        x.repeat_interleave(divisor.clamp(max=3), 0) ¦ F.binary_cross_entropy(<p>, <p>.detach())
        F.binary_cross_entropy(x.sigmoid(), chance, reduction=<reduction>) ¦ torch.bernoulli(<p>)
        <new>.bernoulli_(chance) ¦ <new>.bernoulli_(rate) ¦ torch.multinomial(<p>, 2) ¦ torch.poisson(<p>.clamp(max=9))
        torch.multinomial(<p>, <k>, True) ¦ torch.multinomial(<x>.softmax(1), 1) ¦ torch.normal(x, <p>)
        torch.normal(x, rate) ¦ F.dropout(<x>, rate) ¦ F.dropout(<x>, rate, training=False) ¦ <new>.uniform_(0.1, rate)
        <new>.exponential_(rate) ¦ <new>.geometric_(rate) ¦ <new>.normal_(0, rate) ¦ torch.randint(1, <k>, (3,))
        torch.randperm(<k>) ¦ F.alpha_dropout(<x>, rate, True) ¦ torch.distributions.Categorical(<p>).log_prob(<i>)
        torch.distributions.Normal(<x>, <p>).log_prob(x) ¦ torch.distributions.Bernoulli(<p>).entropy()
        F.gaussian_nll_loss(<x>, x, <p>) ¦ <x>.quantile(chance[0]) ¦ <x>.quantile(rate)
        torch.linalg.cholesky(<p>[:, 0].diag()) ¦ torch.linalg.inv(<d>.flatten().float().diag()) ¦ torch.histc(x * 1, 3)
        torch.linalg.solve(divisor.float().diag(), <x>) ¦ torch.linalg.svdvals(<x>)
        torch.cov(x.t(), fweights=divisor.clamp(max=3)) ¦ torch.cov(x, aweights=chance[0])
        torch._assert_async(<d>.all()) ¦ torch._assert(<p>.min() >= 0, "low") ¦ torch._check(k > 0) ¦ int(<x>.sum())
        6 // int(divisor.min()) ¦ 1 / <p>.min().item() ¦ math.sqrt(<p>.min().item()) ¦ math.log(rate) ¦ 6 % k ¦ 1 / rate
        [1, 2, 3, 4][index[0]] ¦ round(rate) ¦ 2 << k ¦ float(big) ¦ <x> * (1 / k) ¦ <x> + 10 // big
        <x> * math.sqrt(k) ¦ rate ** -1 ¦ <x>[<k>] ¦ <x>.select(1, <k>) ¦ <x>.narrow(0, 1, <k>) ¦ <x>.topk(<k>).values
        <x>.kthvalue(<k>).values ¦ <x>[::<k>] ¦ <x>.chunk(<k>)[0] ¦ <x>.new_ones(<k>) ¦ <x>.repeat(<k>, 1)
        <x>.split(<k>)[0] ¦ <x>.unfold(1, <k>, 1) ¦ torch.arange(0, 6, <k>) ¦ <x>[None].sum(<k> - 1)
        F.pad(<x>, (<k>, 0), "reflect") ¦ F.pad(<x>, (<k>, 0)) ¦ F.avg_pool1d(<x>, <k>)
        <x>[:, :3].repeat(1, 2).view(<k>, -1) ¦ torch.eye(<k>) ¦ <x>[chance > 0].view(4, 5)
        <x>[0][divisor.nonzero()[:, 0]] + x[:, 0] ¦ <x>[:, 0][divisor <= 0].sum() ¦ x[:1, 0][divisor[:1] > 0].max()
        <new>.masked_scatter_(chance >= 1, x[0, :0]) ¦ torch.linspace(0, 1, <k>) ¦ <x>.roll(big, 0) ¦ <x>.tril(big)
        <x>[:big] ¦ <int> + big ¦ <int> * big ¦ <int> == big ¦ <int> > big ¦ <int> & big ¦ <int>.clamp(max=big)
        <int>.clone().fill_(big) ¦ <x> + big ¦ <int>.masked_fill(divisor > 1, big)
        torch.where(divisor > 1, <int>, big) ¦ torch.full_like(<int>, big) ¦ F.pad(<int>, (1, 0), value=big)
        torch.add(<int>, 1, alpha=big) ¦ torch.tensor([big], dtype=torch.int8) ¦ operator.setitem(<int>.clone(), 0, big)
        <int>.new_full((2,), rate) ¦ x.half().masked_fill(x > 0, big) ¦ x.half().clamp(min=big)
        <int>.masked_fill(divisor > 1, rate) ¦ F.hardtanh(<int>, 0, big) ¦ F.celu(<x>, rate) ¦ F.softshrink(<x>, rate)
        F.huber_loss(<x>, x, delta=rate) ¦ F.smooth_l1_loss(<x>, x, beta=rate) ¦ F.hardtanh(<x>, 0.1, rate)
        F.leaky_relu_(<x> * 1, rate) ¦ F.elu_(<x> * 1, rate) ¦ torch.arange(0, 1, rate) ¦ <x>.renorm(2, 0, rate)
        torch.isclose(<x>, x, rate) ¦ <x>.nanquantile(chance[0], 1) ¦ <x>.nanquantile(rate)
        x.half().masked_fill(x > 0, huge) ¦ <x>.masked_fill(x > 0, huge) ¦ torch.full((2,), huge) ¦ <new>.fill_(huge)
        <x>.clamp(max=huge) ¦ torch.where(x > 0, x.half(), huge) ¦ torch.add(<x>, x, alpha=huge)
        torch.full_like(<int>, huge) ¦ F.threshold(<x>, 0, huge)
    """,
    "effect": """
        buffer.add_(1) ¦ buffer.mul_(2) ¦ buffer[1] = x[0] ¦ buffer.copy_(x * 2) ¦ x.neg_() ¦ x[:, 0] += 1
        buffer.t()[2].zero_() ¦ state.count += 1 ¦ state.log.append(len(out)) ¦ state.last = x * 2
        state.total += x.sum() ¦ state.log.append(buffer + 1) ¦ y = y + torch.rand(4, 5).round() ¦ y = F.dropout(y, 0.5)
        y = y * 2 + w ¦ y = y - buffer ¦ torch.rand(2) ¦ buffer.random_(3) ¦ y = y + 1 if x.sum() > 0 else y
        index.copy_(index.flip(0)) ¦ divisor.mul_(1) ¦ torch._foreach_add_([buffer, x], 1)
    """,
    "caught": "Exception ¦ IndexError ¦ RuntimeError ¦ (IndexError, RuntimeError) ¦ (ValueError, ArithmeticError)",
    "use": """
        out.append(<op>) ¦ out.append(<op>) ¦ <op> ¦ <op> ¦ y = y + torch.as_tensor(<op>).sum() ¦ state.last = <op>
        buffer.add_(torch.as_tensor(<op>).detach().sum()) ¦ with torch.no_grad():↵    <op>
    """,
    "risk": """
        <use> ¦ <use> ¦ <use> ¦ try:↵    <use>↵    <effect>↵except <caught>:↵    <effect>
        try:↵    <use>↵finally:↵    <effect> ¦ with contextlib.suppress(<caught>):↵    <effect>↵    <use>
    """,
}
GRAMMAR = {symbol: alternatives(table) for symbol, table in TABLES.items()}
_IMPORTS = "import contextlib, math, operator"


def _function(statements):
    body = "\n".join(["out, y = [], x + 0", *statements, "return out, y"])
    return f"def program({', '.join(ARGUMENTS)}, state):\n{textwrap.indent(body, '    ')}"


def _define(source):
    scope = {"torch": torch, "F": F}
    exec(f"{_IMPORTS}\n{source}", scope)
    return scope


_HARMLESS = compile("\n".join(f"{name} = {made}" for name, (made, _) in ARGUMENTS.items()), "<arguments>", "exec")


def _observe(function, step, seed):
    """Call `function` on new arguments, which the statement `step` spoils, and then take the gradient."""
    torch.manual_seed(seed)
    scope = _define("")
    exec(_HARMLESS, scope)
    with torch.no_grad():
        exec(step, scope)
    args = {name: scope[name] for name in ARGUMENTS}
    state = types.SimpleNamespace(count=0, log=[], last=None, total=torch.zeros(()))
    seen = {"arguments": args, "state": vars(state)}

    def backward():
        tracked = [t.sum() for t in oracle.tensors_in(seen.get("result")) if t.requires_grad]
        seen["gradient"] = torch.autograd.grad(tracked, args["w"], allow_unused=True) if tracked else None

    raised = _raised(lambda: seen.update(result=function(*args.values(), state)))
    return {"raised": raised, "backward raised": _raised(backward), **seen, "next draw": torch.rand(2)}


def _raised(call):
    try:
        call()
    except jitcore.KernelWarning:
        raise
    except Exception as error:
        return type(error).__name__
    return None


def _spoiling_step(rng, name):
    value = rng.choice(alternatives(ARGUMENTS[name][1]))
    if not ARGUMENTS[name][0].startswith("torch"):
        return f"{name} = {value}"
    return f"{name}.view(-1)[{rng.choice([0, 1, 2, 3, -1, ':'])}] = {value}"


def generate(rng, executor="torch"):
    dynamic = rng.choice([None, None, True, False])
    while True:
        # The op is chosen apart from the rest, so that all ops are equally likely.
        ops = [expand(rng, GRAMMAR, rng.choice(GRAMMAR["checked"])) for _ in range(rng.choice([1, 1, 2]))]
        statements = [expand(rng, GRAMMAR | {"op": [f"({op})"]}, "<risk>") for op in ops]
        statements += [expand(rng, GRAMMAR, "<effect>") for _ in range(rng.randint(0, 3))]
        rng.shuffle(statements)
        source = _function(statements)
        if not _observe(_define(source)["program"], "pass", 0)["raised"]:
            break
    words = {word for op in ops for word in compile(op, "<op>", "eval").co_names}
    names = [name for name in list(ARGUMENTS)[3:] if name in words] or ["x", "w"]
    spoilt = [_spoiling_step(rng, rng.choice(names)) for _ in range(4)]
    # A number becomes a symbol once it has changed, and otherwise a new value is only a cache miss.
    numbers = "k, big, rate, huge = 2, 5, 0.5, 1.5"
    warm_up = ["pass"] * 2 if dynamic is False else [numbers, "pass", "pass"]
    return Program(source, (*warm_up, *spoilt, warm_up[-1]), executor, dynamic)


def check(program):
    """Raise `Mismatch` unless the program does the same jitted as in eager. Return the jitted function."""
    function = _define(program.source)["program"]
    jitted = jitcore.jit(function, executors=[program.executor], dynamic=program.dynamic)
    for number, step in enumerate(program.steps):
        expected, got = (_observe(each, step, number) for each in (function, jitted))
        try:
            assert got["raised"] == expected["raised"], f"eager raised {expected['raised']}, compiled {got['raised']}"
            oracle.assert_same(oracle.snapshot(expected), oracle.snapshot(got))
        except AssertionError as error:
            raise Mismatch(f"in step {number}, {error}") from None
    return jitted
