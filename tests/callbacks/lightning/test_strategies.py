"""The callback under Lightning's distributed strategies, with real processes."""

import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rlmetrics import TokenCounts
from rlmetrics.callbacks import RLMetricsCallback
from rlmetrics.testing import assert_close
from tests.support.data import Clock, assert_same, real_rollout, rollout, take, without_times
from tests.support.fitting import Scripted, fit, loader, make_trainer, tokens
from tests.support.ranks import Collectives, on_ranks, run_script

STEPS = 12


class Regression(L.LightningModule):
    """Learns from the same 24 samples per step, however they are spread over the ranks."""

    def __init__(self, data_rank, data_size, clock):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.inputs = torch.randn(STEPS, 24, 4)
        self.rows, self.clock, self.losses = torch.arange(24).chunk(data_size)[data_rank], clock, []
        with torch.device("meta"):
            self.built_on_meta = TokenCounts()

    def configure_model(self):
        if (mesh := self.device_mesh) is not None:
            if mesh["tensor_parallel"].size() > 1:
                plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
                parallelize_module(self.net, mesh["tensor_parallel"], plan)
            if mesh["data_parallel"].size() > 1:
                fully_shard(self.net, mesh=mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)

    def training_step(self, step, batch_idx):
        self.clock.wait(1)
        inputs = self.inputs[step, self.rows].to(self.device)
        loss = (self.net(inputs)[:, 0] - inputs.sum(1)).square().mean()
        self.losses.append(loss.item())
        batch = take(rollout(step), self.rows)
        return {"loss": loss, **{name: values.to(self.device) for name, values in batch.items()}}


def train(rank, size, tensor_size, sharded, accelerator="cpu"):
    clock, data_size = Clock(), size // tensor_size
    strategy = ModelParallelStrategy(data_size, tensor_size) if sharded else "ddp"
    module = Regression(rank // tensor_size, data_size, clock)
    callback = RLMetricsCallback(group_size=4, clock=clock, num_sampler_devices=2)
    settings = {"strategy": strategy if size > 1 else "auto", "accelerator": accelerator}
    trainer = fit(list(range(STEPS)), callback, module=module, devices=size, **settings)
    weights = [p.full_tensor() if hasattr(p, "placements") else p for p in module.parameters()]
    last = {key: value.item() for key, value in trainer.callback_metrics.items()}
    return trainer.logger.rows, last, module.losses, [w.detach().cpu() for w in weights]


def assert_trains_like_one_process(results, rel=1e-6):
    expected_rows, _, expected_losses, expected_weights = train(0, 1, 1, False)
    rows, last, _, weights = results[0]
    assert all(result[1] == last for result in results)
    assert_close(
        torch.tensor([result[2] for result in results]).mean(0), torch.tensor(expected_losses)
    )
    assert_close(weights, expected_weights)
    assert expected_losses[-1] < expected_losses[0] / 5
    for row, expected in zip(rows, expected_rows, strict=True):
        assert_close(*(torch.tensor(r.pop("train/grad_norm")) for r in (row, expected)))
        assert_same(without_times(row), without_times(expected), rel)
        assert row["train/throughput_per_gpu"] == row["train/total_num_tokens"] / (len(results) + 2)


LAYOUTS = {
    "ddp": (2, 1, False),
    "fsdp2": (2, 1, True),
    "tensor": (2, 2, True),
    "both": (4, 2, True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_loss_grad_norm_and_metrics_as_one_process(layout):
    size, *rest = LAYOUTS[layout]
    assert_trains_like_one_process(on_ranks(size, train, *rest))


def count_own_rank(module, count):
    return tokens(count + module.global_rank)


@pytest.mark.timeout(200)
def test_ddp_spawn():
    trainer = fit([10, 20], module=Scripted(count_own_rank), devices=2, strategy="ddp_spawn")
    assert trainer.callback_metrics["train/cumulative_tokens"] == 62


def _count_collectives(rank, size):
    counts = []
    for callback in (L.Callback(), RLMetricsCallback(every_n_steps=2)):
        with Collectives() as collectives:
            trainer = fit(
                [1] * 6,
                callback,
                val=[[5] * (3 - 2 * rank), [7] * (1 + rank)],
                accumulate_grad_batches=2,
                num_sanity_val_steps=1,
                devices=size,
                strategy="ddp",
            )
        counts.append(collectives.count)
    totals = [trainer.callback_metrics[f"val/total_num_tokens/dataloader_idx_{i}"] for i in (0, 1)]
    tester = make_trainer(devices=size, strategy="ddp")
    tester.test(Scripted(), loader([2] * (3 - 2 * rank)), verbose=False)
    return counts[1] - counts[0], [*totals, tester.callback_metrics["test/total_num_tokens"]]


def test_one_collective_per_step_and_loop_with_uneven_validation():
    assert on_ranks(2, _count_collectives) == [(3 + 1, [20, 21, 8])] * 2


def _fault_on_one_rank(rank, size):
    def step(module, index):
        batch = real_rollout("shifted__early" if index >= 2 else "noise__bf16_sampler")
        return batch | {"generation_mask": batch["mask"]} if rank == 1 else None

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        callback = RLMetricsCallback(on_alarm="stop")
        trainer = fit(list(range(6)), callback, module=Scripted(step), devices=size, strategy="ddp")
    return trainer.global_step, sum("rlmetrics" in str(w.message) for w in caught)


def test_all_ranks_stop_at_the_same_step_and_the_first_one_warns():
    assert on_ranks(2, _fault_on_one_rank) == [(5, 1), (5, 0)]  # it has lasted three steps


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_rank_ends_the_job(tmp_path, rank):
    script = tmp_path / "job.py"
    script.write_text(f"""
from tests.support.fitting import Scripted, fit, tokens

def step(module, count):
    if count == 2 and module.global_rank == {rank}:
        raise RuntimeError("the reward server " + "is down")
    return tokens(count)

fit([1, 2, 3], module=Scripted(step), devices=2, strategy="ddp")
""")
    assert "the reward server is down" in run_script(script, fails=True, timeout=120)
