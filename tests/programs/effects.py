"""Changes to Python state happen on every call, once, and in order."""

import contextlib
import io
import random
from types import SimpleNamespace

import torch
from oracle import case, raised
from torch import nn

LAST_LOSS = None
RUNNING_TOTAL = None


@case
def a_module_counts_its_own_calls(jit):
    class Warmup(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = 0

        def forward(self, x):
            self.step += 1
            return x * min(self.step / 3, 1.0)

    model = Warmup()
    f = jit(model)
    for _epoch in range(2):
        model.step = 0
        for _ in range(4):
            yield f(torch.randn(3)), model.step


@case
def attributes_are_created_replaced_and_deleted(jit):
    def program(state, x):
        state.previous, state.current = state.current, x + state.pending
        del state.pending
        return state.current - state.previous, hasattr(state, "pending")

    f = jit(program)
    state = SimpleNamespace(current=torch.randn(3))
    for _ in range(4):
        state.pending = torch.randn(3)
        yield f(state, torch.randn(3)), vars(state)


@case
def a_history_list_grows_with_every_call(jit):
    history = []

    def program(x):
        hidden = x.tanh()
        history.append(hidden)
        history.extend([("mean", hidden.mean())])
        return hidden

    f = jit(program)
    for _ in range(4):
        yield f(torch.randn(3)), history


@case
def a_batch_dict_is_edited_in_place(jit):
    def program(batch):
        image = batch.pop("image")
        batch.setdefault("weight", torch.ones(2))
        batch["label"] = batch["label"] + 1
        batch["image"] = image / 2
        return batch

    f = jit(program)
    for weighted in (False, True) * 2:
        batch = {"image": torch.randn(2, 3), "label": torch.randint(9, (2,))}
        if weighted:
            batch["weight"] = torch.rand(2)
        yield f(batch) is batch, batch


@case
def globals_are_written_and_read_back(jit):
    global LAST_LOSS, RUNNING_TOTAL
    LAST_LOSS, RUNNING_TOTAL = None, torch.zeros(())

    def program(x):
        global LAST_LOSS, RUNNING_TOTAL
        LAST_LOSS = x.square().mean()
        RUNNING_TOTAL = RUNNING_TOTAL + LAST_LOSS
        return x / RUNNING_TOTAL

    f = jit(program)
    for _ in range(4):
        yield f(torch.randn(3)), LAST_LOSS, RUNNING_TOTAL


@case
def returned_objects_are_fresh_on_every_call(jit):
    def program(x):
        shared = [x + 1]
        return {"a": shared, "b": shared, "tags": [], "origin": torch.zeros(2), "table": torch.tensor([1, 2])}

    f = jit(program)
    results = []
    for _ in range(4):
        out = f(torch.randn(2))
        results.append(out)
        yield results, out["a"] is out["b"]
        out["tags"].append("seen")
        out["origin"].add_(1)
        out["table"].mul_(5)


@case
def prints_appear_in_order_with_current_values(jit):
    def program(x):
        print("input", tuple(x.shape))
        y = x * 2
        print(y)
        y.add_(1)
        print("after", y, sep=": ", end=".\n")
        return y

    f = jit(program)
    for _ in range(3):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            out = f(torch.randint(100, (3,)))
        yield out, text.getvalue()


@case
def effects_before_an_exception_are_kept(jit):
    def program(x, log, fail):
        log.append("started")
        x.mul_(2)
        if fail:
            raise ValueError("rejected")
        log.append("finished")
        x.add_(1)

    f = jit(program)
    for fail in (False, True) * 2:
        x, log = torch.randn(3), []
        yield raised(lambda: f(x, log, fail)), x, log


@case
def unused_random_draws_still_advance_the_generator(jit):
    def program(x):
        torch.rand(5)
        return x + torch.randn_like(x) - torch.randn_like(x)

    f = jit(program)
    for _ in range(3):
        yield f(torch.randn(4)), torch.rand(2)


@case(may_fall_back=True)
def python_random_gives_a_new_order_each_call(jit):
    def program(x):
        order = list(range(len(x)))
        random.shuffle(order)
        return x[order] * random.uniform(1, 2), order

    f = jit(program)
    for _ in range(4):
        yield f(torch.randn(6)), random.random()
