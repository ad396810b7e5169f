"""Random programs that add up matrix products, with views and writes between them, compared with eager.

python tests/support/random_sums.py COUNT [FIRST_SEED]
"""

import environment  # noqa: F401  isort: skip

import random
import sys

import oracle
import torch

import jitcore

N, INPUTS = 18, 3  # too many rows for a kernel of ours
VALUES = (
    "{a} @ {b}", "{a} @ {b}", "{a} + {b} @ {c}", "{a} @ {b} + {c}", "{a} - {b} @ {c}", "{a} @ {b} - {c}", "{a} + {b}",
    "{a} + {b}", "{a} @ {b} + {c}[1]", "{a} + bias", "{a} @ {b} + bias.cos()", "torch.addmm({a}, {b}, {c})", "{a}.t()",
    "{a}.tanh()", "{a}.clone()", "({a} @ {b}).t() + {c}", "({a}.reshape(2, -1, N) @ {b}).view(N, N)", "{a}.sort()[0]",
    "{a} * {b}.sum(0)", "({a}[None] + {b}[None] @ {c}[None])[0]",
)  # fmt: skip
WRITES = ("{a} += {b} @ {c}", "{a} -= {b} @ {c}", "{a} += {b}.clone()", "{a} *= 0.5", "{a} += bias", "bias *= 2")


def source(rng, writes):
    names, lines = [f"v{n}" for n in range(INPUTS)], []
    for _ in range(rng.randint(3, 9)):
        operands = {key: rng.choice(names[-3:] if rng.random() < 0.6 else names) for key in "abc"}
        if writes and rng.random() < 0.3:
            lines.append(rng.choice(WRITES).format(**operands))
        else:
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = {rng.choice(VALUES).format(**operands)}")
    returned = [name for name in names[INPUTS:-1] if rng.random() < 0.2]
    lines.append(f"return {', '.join((*returned, names[-1]))}")
    return f"def program({', '.join(names[:INPUTS])}, bias):\n" + "".join(f"    {line}\n" for line in lines)


def check(seed):
    """Compare one program with eager, and return how many of its products add in place."""
    rng = random.Random(seed)
    trains, transposed = rng.random() < 0.3, [rng.random() < 0.3 for _ in range(INPUTS)]
    exec(text := source(rng, not trains), scope := {"torch": torch, "N": N})

    def make():
        tensors = [torch.randn(N, N, dtype=torch.float64, device=oracle.DEVICE) / 6 for _ in range(INPUTS)]
        tensors = [*(t.t() if turn else t for t, turn in zip(tensors, transposed)), tensors[0][0].clone()]
        return [t.requires_grad_(trains) for t in tensors]

    try:
        (f,) = oracle.check(oracle.calling(scope["program"], make, 2, gradients_apart=True), "triton")
    except Exception as error:
        error.add_note(f"seed {seed}:\n{text}")
        raise
    traces = (*jitcore.last_traces(f)[-1:], *jitcore.last_backward_traces(f)[-1:])
    return sum("addmm_" in node.op.name for trace in traces for node in trace.nodes)


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    print(f"{count} programs agree with eager, with {sum(map(check, range(first, first + count)))} sums in place")
