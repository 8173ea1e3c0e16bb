import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rlmetrics import GradNorm, RLTracker
from tests.support.ranks import Collectives, on_ranks


def with_gradient(*values):
    module = nn.ParameterList([torch.zeros(len(values))])
    module[0].grad = torch.tensor(values)
    return module


def true_norm(module):
    return math.sqrt(sum(p.grad.to_dense().double().square().sum() for p in module.parameters()))


def test_root_mean_square_over_updates_without_the_non_finite_ones():
    metric = GradNorm()
    for values in [(3.0, 4.0), (math.inf, 0.0), (1.0, 0.0), (math.nan, 0.0)] * 20:
        metric.update(with_gradient(*values))
    with pytest.warns(UserWarning, match="40 gradient norms"):
        assert metric.compute() == pytest.approx(math.sqrt(13))


def test_long_half_precision_and_sparse_gradients():
    module = nn.ModuleList(
        [nn.Embedding(9, 4, sparse=True), nn.Linear(3001, 1001), nn.Linear(9, 9).half()]
    )
    module[0](torch.tensor([1, 1, 2])).sum().backward()
    for parameter in module[1:].parameters():
        parameter.grad = torch.full_like(parameter, 300.1 if parameter.numel() < 100 else 1.1)
    assert GradNorm()(module) == pytest.approx(true_norm(module), rel=1e-6)


def test_the_loss_scale_is_divided_out_and_no_gradient_is_no_norm():
    assert GradNorm()(with_gradient(3.0, 4.0), loss_scale=torch.tensor([10.0])) == 0.5
    assert GradNorm()(nn.Linear(2, 2)).isnan()


def _every_layout(rank, size):
    plain = nn.Sequential(
        nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3), nn.LayerNorm(3), nn.Linear(3, 1)
    )
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    def split(model, mesh):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def fsdp1(model, strategy, **settings):
        settings |= {"sharding_strategy": strategy, "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(model, **settings)

    def mixed_fsdp1(model):
        model[0] = fsdp1(model[0], ShardingStrategy.NO_SHARD)
        return fsdp1(model, ShardingStrategy.FULL_SHARD)

    layouts = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp2": lambda m: fully_shard(m, mesh=line),
        "hsdp": lambda m: fully_shard(m, mesh=grid),
        "tensor": lambda m: split(m, line),
        "tensor and fsdp2": lambda m: fully_shard(split(m, grid["inner"]), mesh=grid["outer"]),
        "fsdp1": lambda m: fsdp1(m, ShardingStrategy.FULL_SHARD),
        "fsdp1 originals": lambda m: fsdp1(m, ShardingStrategy.FULL_SHARD, use_orig_params=True),
        "fsdp1 unsharded": lambda m: fsdp1(m, ShardingStrategy.NO_SHARD),
        "fsdp1 mixed": mixed_fsdp1,
    }
    inputs, tracker, results = torch.randn(6, 5), RLTracker(prefix=""), {}
    for name, layout in layouts.items():
        model = layout(copy.deepcopy(plain))
        model(inputs).square().sum().backward()
        with Collectives() as collectives:
            tracker.record_gradients(model)
        results[name] = tracker.step()["grad_norm"], collectives.count
    plain(inputs).square().sum().backward()
    return results, true_norm(plain)


def test_each_element_counts_once_on_every_layout():
    for results, expected in on_ranks(4, _every_layout):
        for name, (norm, collectives) in results.items():
            assert (norm, collectives) == (pytest.approx(expected, rel=1e-6), 0), name


def _odd_shards(rank, size):
    mesh, tracker = init_device_mesh("cpu", (2,)), RLTracker(prefix="")
    sharded = fully_shard(nn.Linear(1, 2, bias=False), mesh=mesh)
    sharded(torch.ones(1, 1)).sum().backward()
    for values in [(3.0, 4.0), (100.0, math.inf)]:
        sharded.weight.grad.to_local().fill_(values[rank])
        tracker.record_gradients(sharded)
    overflow = tracker.step()

    partial = nn.ParameterList([DTensor.from_local(torch.zeros(1), mesh)])
    partial[0].grad = DTensor.from_local(torch.tensor([3.0 + rank]), mesh, [Partial()])
    tracker.record_gradients(partial)
    summed = tracker.step()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tracker.record_gradients(with_gradient(3.0 + rank))  # as in two stages of a pipeline
        assert "grad_norm" not in tracker.step()
    assert ["different gradients" in str(each.message) for each in caught] == [[True], []][rank]

    if rank == 0:
        tracker.record_gradients(with_gradient(3.0, 4.0))
    with pytest.raises(TypeError, match=r"DTensor.*to_local"):
        tracker.record_rewards(partial[0])
    return overflow, summed, tracker.step()


def test_an_overflow_in_one_shard_a_partial_sum_unknown_shards_and_a_rank_that_does_not_record():
    for overflow, summed, alone in on_ranks(2, _odd_shards):
        assert (overflow["grad_norm"], overflow["invalid_grad_norms"]) == (5, 1)
        assert (summed["grad_norm"], alone["grad_norm"]) == (7, 5)
