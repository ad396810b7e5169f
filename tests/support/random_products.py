"""Random programs around matrix products with few rows, compared with eager.

Each program computes a left operand and some weights, multiplies, and uses the results in an epilogue. Run this file
with a count and a first seed for a long sweep.
"""

import random
import sys
import warnings
from unittest import mock

if __name__ == "__main__":  # a process that builds for a GPU imports this file too, and must not interpret
    import environment  # noqa: F401

import oracle
import torch
import torch.nn.functional as F

import jitcore
from jitcore.executors.cpp import CppExecutor


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def unpack(packed, scale, bits):
    """Return weights of `bits` bits each, with a scale for each group of consecutive ones."""
    fields = torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(1)
    return ((fields.unflatten(1, (scale.shape[1], -1)).to(scale.dtype) - 2 ** (bits - 1)) * scale).flatten(1)


def rotate_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def rotate_pairs(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[::2], sin[::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


PROLOGUES = {
    "none": lambda x, t: x,
    "rms norm": lambda x, t: rms_norm(x, t["gain"]),
    "layer norm": lambda x, t: F.layer_norm(x, x.shape[-1:], t["gain"], t["gain"]),
    "softmax": lambda x, t: x.softmax(-1),
    "largest": lambda x, t: x / x.abs().amax(-1, keepdim=True),
    "across rows": lambda x, t: x - x.mean(0, keepdim=True) / 2,
    "all of it": lambda x, t: x - x.mean(),
    "rolled": lambda x, t: x.roll(1, -1) * x.flip(0),
    "looked up": lambda x, t: rms_norm(x[t["rows"]], t["gain"]),
    "gelu": lambda x, t: F.gelu(x),
}
WEIGHTS = {
    "plain": lambda w: w["plain"].t(),
    "by columns": lambda w: w["columns"],
    "scaled": lambda w: (w["plain"] * w["scale"][:, None]).t(),
    "int8": lambda w: (w["int8"].to(w["scale"].dtype) * w["scale"][:, None] * 2**-6).t(),
    "int8 by columns": lambda w: w["int8 columns"].to(w["scale"].dtype) * 2**-6 * w["scale"],
    "int4": lambda w: unpack(w["int4"], w["groups"] * 0.25, 4).t(),
    "int2": lambda w: unpack(w["int2"], w["groups"], 2).t(),
    "looked up": lambda w: w["plain"][w["order"]].t(),
    "joined": lambda w: torch.cat([w["plain"][1:], -w["plain"][:1]]).t(),
}


def _heads(y, t):
    return y.unflatten(-1, (-1, len(t["cos"])))


def _cached(value, t):
    return t["cache"].index_copy_(2, t["at"], value.unsqueeze(2))


# Each takes a function that makes another product of the same left operand.
EPILOGUES = {
    "none": lambda y, t: y(),
    "residual": lambda y, t: t["residual"] + y(),
    "in place": lambda y, t: t["residual"].add_(y()),
    "gated": lambda y, t: F.silu(y()) * y(),
    "halves": lambda y, t: F.glu(y()),
    "rotated halves": lambda y, t: rotate_halves(_heads(y(), t), t["cos"], t["sin"]),
    "rotated pairs": lambda y, t: rotate_pairs(_heads(y(), t), t["cos"], t["sin"]),
    "cached": lambda y, t: (_cached(rotate_halves(_heads(y(), t), t["cos"], t["sin"]), t), y()),
    "both": lambda y, t: (z := y(), z.tanh() * 2),
    "transposed": lambda y, t: _heads(y(), t).transpose(0, 1).contiguous() + 1,
    "sliced": lambda y, t: y()[-1:, 1::2] * 2,
    "broadcast": lambda y, t: y()[..., None] * t["cos"],
    "softmax": lambda y, t: y().softmax(-1),
    "rolled": lambda y, t: (z := y()) + z.roll(1, -1),
    "with its transpose": lambda y, t: (z := y())[:, :1] + z[:, :1].t(),
    "many": lambda y, t: sum(y() for _ in range(6)) / 4,
    "looked up": lambda y, t: y()[t["rows"]].relu(),
    "another product": lambda y, t: rms_norm(t["residual"] + y(), 1) @ t["square"],
}


def operands(rows, depth, columns, dtype, device=oracle.DEVICE, head=4):
    """Return a left operand, the other tensors of a program, and six sets of weights."""

    def randn(*shape, size=1.0):
        return (torch.randn(shape, device=device) * size).to(dtype)

    def integers(*shape, dtype):
        return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype, device=device)

    def weights():
        small = depth**-0.5
        return {
            "plain": randn(columns, depth, size=small),
            "columns": randn(depth, columns, size=small),
            "int8": integers(columns, depth, dtype=torch.int8),
            "int8 columns": integers(depth, columns, dtype=torch.int8),
            "int4": integers(columns, depth // 2, dtype=torch.uint8),
            "int2": integers(columns, depth // 4, dtype=torch.uint8),
            "scale": randn(columns, size=small),
            "groups": randn(columns, 2, 1, size=small),
            "order": torch.randint(columns, (columns,), device=device),
            "bias": randn(columns),
        }

    tensors = {
        "gain": randn(depth),
        "rows": torch.randint(rows, (rows,), device=device),
        "residual": randn(rows, columns),
        "square": randn(columns, columns, size=columns**-0.5),
        "cos": randn(head, size=0.5),
        "sin": randn(head, size=0.5),
        "cache": randn(rows, columns // head, 3, head),
        "at": torch.randint(3, (1,), device=device),
    }
    return randn(rows, depth), tensors, [weights() for _ in range(6)]


def program(prologue, weights, epilogue, has_bias=False):
    """Return the function that takes what `operands` gives."""

    def fn(x, tensors, sets):
        left, remaining = PROLOGUES[prologue](x, tensors), list(sets)

        def product():
            own = remaining.pop()
            return torch.addmm(own["bias"], left, WEIGHTS[weights](own)) if has_bias else left @ WEIGHTS[weights](own)

        return EPILOGUES[epilogue](product, tensors)

    return fn


def check(seed):
    """Compare the program of a seed with eager."""
    draw = random.Random(seed)
    parts = [draw.choice(list(table)) for table in (PROLOGUES, WEIGHTS, EPILOGUES)]
    executor, dtype = (
        draw.choice(["triton", "cpp"]),
        draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    )
    rows, columns = draw.choice([1, 1, 1, 2, 3, 4, 8, 13, 16]), draw.choice([4, 8, 20, 36, 64])
    depth = draw.choice(
        [8, 12, 16, 40, 64, 256, 600] if parts[1].startswith(("int4", "int2")) else [2, 7, 16, 33, 128, 523, 1100]
    )
    fn, device = program(*parts, draw.random() < 0.3), "cpu" if executor == "cpp" else oracle.DEVICE
    try:
        with warnings.catch_warnings(), mock.patch.object(CppExecutor, "_fuses_product", lambda *_: True):
            warnings.simplefilter("error", jitcore.KernelWarning)
            oracle.check(oracle.calling(fn, lambda: operands(rows, depth, columns, dtype, device), calls=2), executor)
    except Exception as error:
        error.add_note(f"seed {seed}: {parts} on {executor}, {dtype}, {rows} by {depth} by {columns}")
        raise


if __name__ == "__main__":
    count, first, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(error.__notes__[-1], repr(error)[:300], flush=True)
    print(f"{count - failures} of {count} random products match eager")
    sys.exit(bool(failures))
