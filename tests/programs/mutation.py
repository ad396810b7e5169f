"""In-place updates reach exactly the tensors that they reach in eager PyTorch."""

import torch
from oracle import case, raised
from torch import nn


@case
def every_step_of_an_inplace_chain_reaches_the_input(jit):
    def program(x):
        x.abs_().sqrt_()
        midway = x * 3
        x -= 0.25
        return midway, x.neg_()

    f = jit(program)
    for _ in range(3):
        x = torch.randn(3, 4)
        midway, last = f(x)
        yield midway, last, x, last is x


@case
def writes_through_a_chain_of_views(jit):
    def program(x):
        y = x + 1
        column, flat = y.t()[1], y.view(-1)
        column[1:].mul_(10)
        y.diagonal().zero_()
        left, right = y.chunk(2, dim=1)
        left += right
        return y, column, flat.sum()

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(4, 4))


@case
def an_input_and_its_own_row_are_both_updated(jit):
    def program(table, row):
        row.sub_(3)
        table.mul_(-2)
        return row + 1, table.sum(0)

    f = jit(program)
    for index in (0, 2) * 2:
        table = torch.randn(3, 4)
        yield f(table, table[index]), table


@case
def inputs_start_to_overlap_after_the_first_calls(jit):
    def program(written, read):
        written.add_(5)
        return read * 2

    f = jit(program)
    for start in (None, 4, 2, 1, 0) * 2:
        buffer = torch.randn(8)
        read = torch.randn(4) if start is None else buffer[start : start + 4]
        yield f(buffer[:4], read), buffer


@case
def a_tensor_is_overwritten_by_its_own_permutation(jit):
    def program(line, square):
        line.copy_(line.flip(0))
        square.copy_(square.t() * 2)
        square.add_(square.roll(1, 0))

    f = jit(program)
    for _ in range(3):
        line, square = torch.randn(2500), torch.randn(47, 47)  # More than one block of a kernel.
        yield f(line, square), line, square


@case
def out_arguments_keep_their_layout_and_dtype(jit):
    def program(a, b, wide, buffer):
        result = torch.add(a, b, out=wide)
        torch.sum(a, 1, out=buffer[::2])
        return result, torch.mul(a, b, out=a)

    f = jit(program)
    for _ in range(3):
        a, wide, buffer = torch.randn(3, 4), torch.zeros(4, 3, dtype=torch.float64).t(), torch.randn(6)
        yield f(a, torch.randn(3, 4), wide, buffer), a, wide.float(), buffer


@case
def batch_norm_updates_its_buffers_once_per_use(jit):
    norm = nn.BatchNorm2d(3, momentum=0.3)
    f = jit(lambda a, b: norm(a) * norm(b))
    for _ in range(3):
        norm.zero_grad()
        out = f(torch.randn(2, 3, 2, 2), torch.randn(2, 3, 2, 2) + 2)
        out.sum().backward()
        yield out, dict(norm.named_buffers()), norm.weight.grad


@case
def a_key_value_cache_is_filled_by_index_copy(jit):
    keys, values = torch.zeros(2, 6, 4), torch.zeros(2, 6, 4)

    def decode(q, k, v, position):
        keys.index_copy_(1, position, k)
        values[:, position] = v
        scores = (q @ keys.mT).masked_fill(torch.arange(6) > position, float("-inf"))
        return scores.softmax(-1) @ values

    f = jit(decode)
    for step in range(5):
        yield f(*torch.randn(3, 2, 1, 4), torch.tensor([step])), keys, values


@case
def an_optimizer_step_is_compiled(jit):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    step = jit(lambda: optimizer.step())
    for rate in (0.1, 0.1, 0.1, 0.02, 0.02):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().mean().backward()
        step()
        yield [(p, optimizer.state[p]["momentum_buffer"]) for p in model.parameters()]


@case
def outputs_alias_inputs_and_each_other(jit):
    def program(x):
        y = x.cos()
        return x, x[1], x.detach(), y, y, y.t()

    f = jit(program)
    for _ in range(3):
        x = torch.randn(2, 3)
        out = f(x)
        out[1].zero_()
        out[5][0].fill_(7)
        yield x, out, out[0] is x, out[2] is x, out[3] is out[4]


@case
def identity_arithmetic_still_makes_a_copy(jit):
    f = jit(lambda x: (x + 0, x * 1, x.clone(), x.repeat(1, 1), x.sin(), x.sin()))
    for _ in range(3):
        x = torch.randn(2, 3)
        yield x, f(x)


@case
def inplace_view_operators_change_an_inputs_metadata(jit):
    def program(x):
        before = x[0]
        x.t_().unsqueeze_(0)
        x[0, 0] += 1
        return before, x * 2

    f = jit(program)
    for _ in range(3):
        x = torch.randn(2, 3)
        yield f(x), x


@case
def writing_to_an_expanded_input_is_refused(jit):
    f = jit(lambda x, y: x.add_(y))
    for _ in range(2):
        yield f(torch.randn(2, 3), torch.randn(2, 3))
        row = torch.randn(3)
        yield raised(lambda: f(row.expand(2, 3), torch.randn(2, 3))), row


_library = torch.library.Library("uncounted", "FRAGMENT")
_library.define("bump(Tensor x, Tensor(a!) state) -> ()")
_library.impl("bump", lambda x, state: (state.data.add_(x), None)[1], "CPU")


@case
def writes_that_count_no_version_happen_once_before_a_failed_check(jit):
    weight, momentum, total, scale = torch.ones(4), torch.zeros(4), torch.zeros(4), torch.ones(1)
    optimizer = {"weight_decay": 0.0, "momentum": 0.9, "lr": 0.1, "dampening": 0.0}
    flags = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    on, low, high, zero = torch.ones(1).long(), torch.zeros(()), torch.ones(()), torch.zeros(1).int()
    writes = [
        lambda x: torch._fused_sgd_([weight], [x], [momentum], **optimizer, **flags),
        lambda x: torch.fused_moving_avg_obs_fake_quant(x, on, on, low, high, scale, zero, 0.1, 0, 255, -1),
        lambda x: torch.ops.uncounted.bump(x, state=total),
    ]
    for write in writes:

        @jit
        def f(x, write=write):
            write(x)
            return x + 1 if x.sum() > 0 else x * 2

        for sign in (1, 1, -1, 1, -1, -1):
            yield f(torch.rand(4) * sign), weight, momentum, total, low, high


@case
def a_write_overlaps_its_own_source(jit):
    writes = (
        lambda x: x[:, 1:].add_(x[:, :-1]),
        lambda x: x[:, 1:].copy_(x[:, :-1]),
        lambda x: x[:, :4].add_(x[:, :4].mT),
        lambda x: x[:, 1:].div_(x[:, 1:2]),
        lambda x: torch._foreach_add_([x[:, 1:]], [x[:, :-1]]),
    )
    for write in writes:
        f = jit(lambda x: (write(x), x * 2)[1])
        for _ in range(3):
            yield (x := torch.randn(4, 6)), f(x)
