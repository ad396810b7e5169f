"""Programs for two ranks, compared with eager as in `oracle`. `test_distributed` starts this file as a script."""

import sys
import warnings
from datetime import timedelta

import environment  # noqa: F401
import oracle
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from programs.subclasses import Quantized
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import jitcore

RANKS = 2
PROGRAMS = []


def program(fn=None, *, verify=lambda jitted: None, may_fall_back=False):
    if fn is None:
        return lambda fn: program(fn, verify=verify, may_fall_back=may_fall_back)
    PROGRAMS.append((fn, verify, may_fall_back))
    return fn


def mesh():
    return init_device_mesh("cpu", (RANKS,))


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def whole(tensor):
    return (tensor.placements, tensor.full_tensor()) if isinstance(tensor, DTensor) else tensor + 0


def train(model, run, shapes, shift=0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for shape in shapes:
        optimizer.zero_grad()
        (loss := run(torch.randn(*shape, 8) + shift).square().mean()).backward()
        optimizer.step()
        yield loss + 0, [whole(p.grad) for p in model.parameters()]


def is_one_region(jitted, recordings=2):
    (f,) = jitted
    trace = jitcore.last_traces(f)[-1]
    assert jitcore.cache_info(f).misses <= recordings, jitcore.explain(f)
    assert any("_c10d_functional" in node.op.name for node in trace.nodes), trace
    assert not [node for node in trace.nodes if node.observed], trace


@program
def ddp_where_the_ranks_miss_at_different_times(jit):
    model = mlp()
    batches = [(4,), (4,), (4 + dist.get_rank(),), (4,), (7 - dist.get_rank(),), (3,)]
    yield from train(model, nn.parallel.DistributedDataParallel(jit(model)), batches, dist.get_rank())


@program
def ddp_starts_to_reduce_before_half_of_the_backward_has_run(jit):
    model, events = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24))), []

    def reduce(state, bucket):
        events.append("all-reduce")
        return default_hooks.allreduce_hook(None, bucket)

    wrapped = nn.parallel.DistributedDataParallel(jit(model))
    wrapped.register_comm_hook(None, reduce)
    for _ in range(3):  # DDP orders its buckets after the first step
        loss = wrapped(torch.randn(32, 1024)).square().mean()
        events.clear()
        with Products(events):
            loss.backward()
    assert events.index("all-reduce") < events.count("product") / 2, events
    yield model[0].weight.grad[:2]


class Products(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.events.append("product")
        return func(*args, **kwargs or {})


@program(may_fall_back=True)
def whole_steps_under_ddp_and_fsdp(jit):
    for model in (nn.parallel.DistributedDataParallel(mlp()), fully_shard(mlp(), mesh=mesh())):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

        def finish(out, optimizer=optimizer):
            out.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        inside, outside = jit(lambda x, model=model, finish=finish: finish(model(x))), jit(finish)
        for step in (inside, lambda x, model=model, outside=outside: outside(model(x))):
            for _ in range(4):
                step(torch.randn(4, 8) + dist.get_rank())
                yield [whole(p) for p in model.parameters()]


def waits_late(jitted):
    names = [node.op.name for node in jitcore.last_traces(jitted[0])[-1].nodes]
    started, waited = (
        next(n for n, name in enumerate(names) if word in name) for word in ("all_reduce", "wait_tensor")
    )
    assert started < names.index("aten.mm.default") < waited, names


@program(verify=waits_late)
def a_collective_overlaps_with_a_product(jit):
    def step(x, weight):
        sent = x * 2
        total = functional.all_reduce(sent, "sum", dist.group.WORLD).t()
        product = weight @ weight
        return sent.add_(product[:2]).sin(), total + 1

    f = jit(step)
    for _ in range(3):
        yield f(torch.randn(2, 20) + dist.get_rank(), torch.randn(20, 20))


@program
def fsdp_around_jitted_blocks(jit):
    ranks = mesh()
    model = nn.Sequential(*(fully_shard(jit(mlp()), mesh=ranks) for _ in range(2)))
    batches = [(4,), (4,), (4 + dist.get_rank(),), (4,), (6,), (4,)]
    yield from train(model, fully_shard(model, mesh=ranks), batches, dist.get_rank())


@program
def jit_around_a_sharded_block(jit):
    model = fully_shard(mlp(), mesh=mesh())
    yield from train(model, jit(model), [(4,)] * 3, dist.get_rank())


@program(verify=is_one_region)
def tensor_parallel_with_a_changing_batch(jit):
    model = parallelize_module(mlp(), mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    yield from train(model, jit(model), [(4,), (4,), (6,), (10,), (3,), (7,)])


@program(verify=is_one_region)
def sequence_parallel_with_a_changing_length(jit):
    model = nn.Sequential(nn.LayerNorm(8), *mlp())
    styles = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, mesh(), styles)
    yield from train(model, jit(model), [(2, 4), (2, 4), (2, 6), (2, 3), (2, 5)], dist.get_rank())


@program(verify=lambda jitted: is_one_region(jitted, 1))
def a_sharded_embedding(jit):
    model = parallelize_module(nn.Embedding(10, 4), mesh(), RowwiseParallel(input_layouts=Replicate()))
    f = jit(model)
    for _ in range(3):
        model.zero_grad()
        (loss := f(torch.randint(10, (5,))).sin().sum()).backward()
        yield loss + 0, whole(model.weight.grad)


@program
def dtensors_come_out_and_their_gradients_go_in(jit):
    ranks = mesh()
    f = jit(lambda x, w: ((x @ w).tanh(), w.t()))
    for rows, placement in (
        (4, Shard(1)),
        (4, Shard(1)),
        (4, Replicate()),
        (6, Shard(0)),
        (8, Shard(0)),
        (2, Shard(1)),
    ):
        x = distribute_tensor(torch.randn(rows, 4), ranks, [Replicate()]).requires_grad_()
        w = distribute_tensor(torch.randn(4, 6), ranks, [Shard(1)]).requires_grad_()
        out, view = f(x, w)
        out.backward(distribute_tensor(torch.randn(rows, 6), ranks, [placement]))
        yield [*map(whole, (out, view, x.grad, w.grad))], out.shape, view.stride()


@program(verify=is_one_region)
def a_quantized_weight_inside_a_dtensor(jit):
    ranks = mesh()
    local = Quantized(torch.randint(-99, 99, (6, 8), dtype=torch.int8) + dist.get_rank(), torch.tensor(0.02))
    weight = DTensor.from_local(local, ranks, [Shard(0)], run_check=False)
    f = jit(lambda x, w: F.linear(x, w).tanh().full_tensor())
    for batch in (3, 5, 7, 9, 11):
        yield f(DTensor.from_local(torch.randn(batch, 8), ranks, [Replicate()], run_check=False), weight) + 0


@program
def an_optimizer_step_on_shards(jit):
    ranks = mesh()
    f = jit(lambda p, g, lr: p.mul_(0.9).add_(g, alpha=-lr))
    p = distribute_tensor(torch.randn(4, 3), ranks, [Shard(0)])
    for step in range(5):
        result = f(p, distribute_tensor(torch.randn(4, 3), ranks, [Shard(0)]), 0.1 / (step + 1))
        yield whole(p), result is p


def reduce_in_place(x):
    total = x * 1
    dist.all_reduce(total, op=dist.ReduceOp.SUM)
    return total / dist.get_world_size()


REDUCTIONS = {
    "in_place": lambda x, ranks: reduce_in_place(x),
    "functional": lambda x, ranks: functional.all_reduce(x, "sum", ranks.get_group()),
    "dtensor": lambda x, ranks: DTensor.from_local(x, ranks, [Shard(0)]).sum(0).full_tensor(),
}

for name, reduce in REDUCTIONS.items():

    def a_check_fails_on_one_rank_between_collectives(jit, reduce=reduce):
        ranks = mesh()

        def step(x, state):
            state += 1
            total = reduce(x, ranks)
            total = total.sin() if x[0] > 0 else total.cos()
            return reduce(total * x + state, ranks)

        f, state = jit(step), torch.zeros(())
        for signs in ((1, 1), (1, 1), (1, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)):
            yield f(torch.rand(3) * signs[dist.get_rank()], state) + 0, state

    a_check_fails_on_one_rank_between_collectives.__name__ += f"_{name}"
    program(a_check_fails_on_one_rank_between_collectives)


@program(may_fall_back=True)
def a_failed_check_leads_to_eager_on_one_rank(jit):
    def step(x):
        total = reduce_in_place(x)
        return reduce_in_place(total + (x.numpy().sum() if x[0] < 0 else 1))

    f = jit(step)
    for signs in ((1, 1), (1, 1), (1, -1), (1, -1), (1, 1)):
        yield f(torch.rand(3) * signs[dist.get_rank()])


@program(may_fall_back=True)
def a_checkpoint_repeats_its_collectives_as_in_eager(jit):
    model = parallelize_module(mlp(), mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    f = jit(lambda x, note: checkpoint(lambda x: model(x).sin(), x, use_reentrant=False))
    notes = iter(["a", "a", "ab"[dist.get_rank()], "a"])
    yield from train(model, lambda x: f(x, next(notes)), [(4,)] * 4)


@program
def a_check_fails_after_a_send_and_a_receive(jit):
    def step(x):
        if dist.get_rank() == 0:
            dist.send(x * 2, 1)
        else:
            dist.recv(x := torch.empty_like(x), 0)
        return x.sin() if x[0] > 0 else x.cos()

    f = jit(step)
    for sign in (1, 1, -1, 1, -1):
        yield f(torch.rand(3) * sign)


@program(may_fall_back=True)
def a_failed_check_leads_to_messages_that_cross(jit):
    def step(x):
        if (total := reduce_in_place(x))[0] > 0:
            return total
        other, got = 1 - dist.get_rank(), torch.empty(3)
        for work in (dist.irecv(got, other), dist.isend(x + other, other)):
            work.wait()
        return got

    f = jit(step)
    for sign in (1, 1, -1, -1, 1):
        yield f(torch.rand(3) * sign)


def main(rank, rendezvous, executor, wanted=""):
    warnings.simplefilter("error", jitcore.KernelWarning)
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=90), RANKS, int(rank))
    for fn, verify, may_fall_back in PROGRAMS:
        if wanted in fn.__name__:
            print(fn.__name__, flush=True)
            verify(oracle.check(fn, executor, may_fall_back=may_fall_back))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
