"""Random programs that write through aliases under autograd.

`random_programs` seldom chains a view, a write and a gradient. These do little else: views, detached aliases, writes
with and without grad, Functions, hooks and value checks, on arguments that share memory or have a history. The last
lines may run outside the jitted function, on what it returned.

A backward may refuse memory that was overwritten, where docs/semantics.md says so. That is counted, and is a fault
if it happens to more than one program in twenty.

    python tests/support/random_histories.py COUNT [FIRST_SEED] [EXECUTOR]
"""

import functools
import random
import sys

import environment  # noqa: F401  (sets up Triton's interpreter when run as a script)
import oracle
import torch
import torch.utils.checkpoint
from random_programs import count_failures

import jitcore

ALIASES = [
    "{a}.t()", "{a}[1]", "{a}[:, 2]", "{a}[:]", "{a}.view_as({a})", "{a}.diagonal()", "{a}.detach()", "{a}.detach()",
    "{a}.data", "{a}.unbind()[{n}]", "{a}.expand(3, 3)", "{a}.contiguous()", "{a}.to({a}.dtype)",
    "{a}.reshape(-1)[3:6]", "Reverse.apply({a})", "untracked(lambda: {a}[:])", "{a}.detach().requires_grad_()",
]  # fmt: skip
NEW = [
    "{a} + {b}", "{a} + {b}", "{a} * 2", "{a} * {b}", "{a}.clone()", "{a}.sum(0)", "{a}.relu()", "{a}.sin()",
    "{a}.tanh()", "{a} @ {b}", "torch.zeros_like({a})", "Square.apply({a})", "untracked(lambda: {a} + {b})",
    "({a} + 1 if {b}.sum() > 0.01 else {a} * 2)", "{a}[{a} > 0.01].sum() + {b}",
    "torch.utils.checkpoint.checkpoint(lambda x: (x * 2).sin(), {a} + 1, use_reentrant=False)",
]  # fmt: skip
STATEMENTS = [
    "{a}.add_({b})", "{a}.add_({b} * 2)", "{a}.mul_(2)", "{a}.mul_({b} + 1)", "{a}.copy_({b} * 2)", "{a}.zero_()",
    "{a}[{n}] = {b}[0] * 2", "{a}[0] = 1", "{a} += 1", "{a}.relu_()", "{a}.tanh_()",
    "{a}.masked_fill_({b} > 0.01, 2)", "{a}[[0, 2]] += 1", "{a}[{a} > 0.01] = 3", "torch._foreach_mul_([{a}], 2)",
    "torch._foreach_add_([{a}], [{b} * 2])", "torch.add({b}, 1, out={a})", "Double.apply({a})",
    "untracked(lambda: {a}.mul_(2))", "untracked(lambda: {a}.add_({b} * 2))", "{a}.detach_()", "{a}.t_()",
    "hook({a})", "assert {a}.isfinite().all()",
]  # fmt: skip
ARGUMENTS = [
    "leaf()", "leaf()", "leaf() + 1", "leaf() + 1", "(leaf() + 1).t()", "(leaf() + 1)[1]", "leaf().detach()",
    "leaf().detach()", "{a}", "{a}[0]", "{a}.detach()",
]  # fmt: skip


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0]  # not the derivative, so that skipping this shows


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad


def untracked(fn):
    with torch.no_grad():
        return fn()


def triple(grad):
    return None if grad is None else 3 * grad


def plain(grads):
    return [grad if grad is None else grad.detach().flatten().clone() for grad in grads]


def hook(x):
    x + 0  # brings the history of a view up to date, without which eager's `register_hook` can crash
    x.register_hook(triple)


def as_program(before, inside, results, after, calls, twice):
    """Each part is a list of lines. `before` makes the arguments, and `after` goes on from them and the results."""
    parameters = ", ".join(f"v{n}" for n in range(len(before)))
    returned = ", ".join(results) + ","
    source = "\n    ".join([f"def program({parameters}):", *inside, f"return {returned}"])
    source += "\n".join(["", *before, f"{returned} = jitted({parameters})", *after])
    definition, caller = source.split(f"return {returned}\n")

    def program(jit, picky=False):
        """With `picky` it raises where docs/semantics.md lists a difference from eager."""

        def edit(code):  # with `detach`, eager notices a write to what it saved
            return code.replace(".data", ".detach()") if picky else code

        assert not (picky and twice and ".data" in source)

        def picky_hook(x):
            assert not x._is_view() or any(x.untyped_storage() is t.untyped_storage() for t in arguments)
            hook(x)

        def jitted(*args):
            arguments[:] = args
            return function(*args)

        arguments, shared = [], globals() | {"hook": picky_hook if picky else hook}
        exec(edit(f"{definition}return {returned}"), shared)
        function = jit(shared["program"])
        for _ in range(calls):
            leaves = []

            def leaf(leaves=leaves):
                leaves.append(torch.randint(-3, 4, (3, 3), dtype=torch.float64, device=oracle.DEVICE).requires_grad_())
                return leaves[-1]

            scope = shared | {"leaf": leaf, "jitted": jitted}
            exec(edit(caller), scope)
            values = {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}
            yield values, [value.is_leaf for value in values.values()]
            leaves += [value for value in values.values() if value.is_leaf and value.requires_grad]
            if tracked := [value for value in values.values() if value.requires_grad]:
                cotangents = [torch.randint(-3, 4, t.shape, dtype=t.dtype, device=t.device) for t in tracked]
                grads = torch.autograd.grad(tracked, leaves, cotangents, allow_unused=True, create_graph=twice)
                yield plain(grads)
                if twice:
                    total = sum((grad * leaf).sum() for grad, leaf in zip(grads, leaves) if grad is not None)
                    yield plain(torch.autograd.grad(total, leaves, allow_unused=True))

    program.source = source
    return program


def is_sound(program):
    runs = (functools.partial(program, picky=picky) for picky in (True, False))
    return all(oracle.raised(lambda run=run: oracle.observe(run, lambda fn: fn)) == "nothing raised" for run in runs)


def generate(rng):
    before, inside, after, names = ["v0 = leaf() + 1" if rng.random() < 0.5 else "v0 = leaf()"], [], [], ["v0"]
    twice = rng.random() < 0.3

    def grow(part, kinds, results):
        a, b = (rng.choice(names[-3:] if rng.random() < 0.6 else names) for _ in range(2))
        kind = rng.choice(kinds)
        line, new = rng.choice(kind).format(a=a, b=b, n=rng.randrange(3)), f"v{len(before + inside + after)}"
        part.append(line if kind is STATEMENTS else f"{new} = {line}")
        made = [] if kind is STATEMENTS else [new]
        if is_sound(as_program(before, inside, results or names + made, after, 1, twice)):
            names.extend(made)
        else:
            part.pop()

    for _ in range(rng.randint(0, 3)):
        grow(before, [ARGUMENTS], None)
    for _ in range(rng.randint(3, 14)):
        grow(inside, [ALIASES, NEW, STATEMENTS], None)
    results = rng.sample(names, min(len(names), rng.randint(0, 3))) + names[-1:]
    names[len(before) :] = results
    for _ in range(rng.choice([0, 0, 2, 4])):
        grow(after, [ALIASES, NEW, STATEMENTS, STATEMENTS], results)
    return as_program(before, inside, results, after, 5 if any("> 0.01" in line for line in inside) else 3, twice)


def check(rng, executor="torch"):
    """False if the backward refuses."""
    program = generate(rng)
    if not is_sound(program):  # on another branch
        return check(rng, executor)
    try:
        for f in oracle.check(program, executor, may_fall_back=True):
            assert "failed with" not in jitcore.explain(f), jitcore.explain(f)
    except Exception as error:
        if isinstance(error, RuntimeError) and "has been modified by an inplace operation" in str(error):
            return False
        error.add_note(program.source)
        raise
    return True


def main(count, first=0, executor="torch"):
    matched = []
    failures = count_failures(
        lambda seed: matched.append(check(random.Random(seed), executor)), range(first, first + count)
    )
    refusals = matched.count(False)
    print(f"{matched.count(True)} of {count} random histories match eager, and {refusals} are refused")
    return int(failures > 0 or 20 * refusals > count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
