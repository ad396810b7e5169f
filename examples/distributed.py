"""DDP, FSDP2 and tensor parallelism with jit. It uses NCCL if there is a GPU for each rank, and gloo otherwise.

torchrun --standalone --nproc-per-node=2 examples/distributed.py
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import jitcore

Compile = Callable[[nn.Module], nn.Module]


def block(mesh: DeviceMesh) -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.Tanh()).to(mesh.device_type)


def data_parallel(jit: Compile, mesh: DeviceMesh) -> nn.Module:
    return nn.parallel.DistributedDataParallel(jit(block(mesh)))


def fully_sharded(jit: Compile, mesh: DeviceMesh) -> nn.Module:
    model = nn.Sequential(*(fully_shard(jit(block(mesh)), mesh=mesh) for _ in range(2)))
    fully_shard(model, mesh=mesh)
    return model


def tensor_parallel(jit: Compile, mesh: DeviceMesh) -> nn.Module:
    return jit(parallelize_module(block(mesh), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))


def train(build: Callable[[Compile, DeviceMesh], nn.Module], jit: Compile, mesh: DeviceMesh) -> torch.Tensor:
    torch.manual_seed(0)
    model = build(jit, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    if build is not tensor_parallel:  # there the ranks share a batch
        torch.manual_seed(dist.get_rank())
    for batch in (8, 8, 12, 10, 16):
        x = torch.randn(batch, 64, device=mesh.device_type)
        loss = (model(x) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.detach()


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))
    for build in (data_parallel, fully_sharded, tensor_parallel):
        loss = train(build, lambda module: jitcore.jit(module, strict=True), mesh)
        torch.testing.assert_close(loss, train(build, lambda module: module, mesh), rtol=1e-4, atol=1e-5)
        if dist.get_rank() == 0:
            print(f"{build.__name__} on {dist.get_backend()}: loss {loss.item():.4f} matches eager")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
