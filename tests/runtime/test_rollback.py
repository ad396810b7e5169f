"""What a cache entry saves so that a failed run can be undone."""

import oracle
import torch
from programs.subclasses import Pair


def test_a_wrapper_is_written_before_an_op_that_may_raise():
    def step(pair, x, index):
        pair.add_(1)
        return x[index]

    def program(jit):
        f, pair = jit(step), Pair(torch.zeros(64), torch.ones(64))
        for index in (0, 1, 1, 9, 0):
            try:
                yield f(pair, torch.arange(3.0), torch.tensor([index]))
            except IndexError as error:
                yield str(error)
            yield pair.a.clone(), pair.b.clone()

    oracle.check(program, "torch")
