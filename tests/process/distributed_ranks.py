"""Runs DDP, FSDP2 and DTensor under `enable()` and `fuse_model`, with two gloo ranks or one NCCL rank."""

import copy
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import torch_native


def agree(title, compute, expected):
    with torch_native.enabled():
        actual = compute()
    torch.testing.assert_close(actual, expected)
    assert {"sum", "mean"} <= set(torch_native.report(reset=True).served)
    print(title, "agrees", flush=True)


def gradients(model, batch):
    model(batch).square().mean().backward()
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]


def run(rank, ranks, device, rendezvous):
    dist.init_process_group("gloo" if device == "cpu" else "nccl", f"file://{rendezvous}", rank=rank, world_size=ranks)
    mesh = init_device_mesh(device, (ranks,))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.RMSNorm(4)).to(device)
    torch.nn.init.normal_(model[1].weight)
    batch = torch.randn(6, 8, device=device)
    expected, own = gradients(copy.deepcopy(model), batch), batch.chunk(ranks)[rank]
    assert list(torch_native.fuse_model(model).modules) == ["1"]
    sharded = distribute_tensor(batch, mesh, [Shard(0)])

    def reduce_shards():
        return [each.full_tensor() for each in (sharded.sum(0), sharded.mean(1), torch.cat([sharded, sharded], 1))]

    with torch_native.interpret() if device == "cpu" else nullcontext():
        agree("DDP", lambda: gradients(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), own), expected)
        agree("FSDP2", lambda: gradients(fully_shard(copy.deepcopy(model), mesh=mesh), own), expected)
        agree("DTensor", reduce_shards, [batch.sum(0), batch.mean(1), torch.cat([batch, batch], 1)])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    count = 2 if sys.argv[1] == "cpu" else 1
    torch.multiprocessing.spawn(run, (count, *sys.argv[1:]), count)
