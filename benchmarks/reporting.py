"""The cost of ending a step: on two real ranks, and on thousands of simulated ones."""

import os
import statistics
import tempfile
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection

import rlmetrics
from benchmarks.measure import medians, quieten, seconds, show, show_speedup
from benchmarks.recording import rollout

VALUES = 40
QUIET: dict[str, Any] = {
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}


def record_a_step(tracker: rlmetrics.RLTracker, device: str) -> None:
    inputs = rollout(8, 256, device)
    with tracker.phase("generation"):
        tracker.record_tokens(prompt_mask=inputs["prompt_mask"], generation_mask=inputs["mask"])
    tracker.record_logprobs(**inputs)
    tracker.record_rewards(torch.rand(8, device=device), group_size=4)


class ThreeWays(L.LightningModule):
    """Each step reports once in each way. The tracker's report holds more than 40 values."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.layer = torch.nn.Linear(1, 1)
        self.tracker = rlmetrics.RLTracker()
        means: Any = {f"mean_{index}": MeanMetric() for index in range(VALUES)}
        self.means = MetricCollection(means, compute_groups=False)
        self.times: list[list[float]] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())

    def log_each(self) -> object:
        for index in range(VALUES):
            self.log(f"value_{index}", 1.0, sync_dist=True)
        return self.trainer.callback_metrics  # reading them is what syncs

    def training_step(self, batch: Any) -> None:
        record_a_step(self.tracker, self.device.type)
        self.means.reset()
        self.means.update(1.0)
        self.times.append([])
        for report in (self.tracker.step, self.log_each, self.means.compute):
            dist.barrier()
            self.times[-1].append(seconds(report))


def _rank(rank: int, folder: str, device: str) -> None:
    os.environ.update(LOCAL_RANK=str(rank))
    quieten()
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    module = ThreeWays()
    steps: Any = range(120)
    L.Trainer(accelerator=device, devices=2, strategy="ddp", **QUIET).fit(module, DataLoader(steps))
    ours, logged, collected = map(statistics.median, zip(*module.times[2:], strict=True))
    if rank == 0:
        show_speedup("a report on 2 ranks, against `self.log(sync_dist=True)`", ours, logged)
        show_speedup("the same, against a `MetricCollection`", ours, collected)
    dist.destroy_process_group()


def two_ranks(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (folder, device), nprocs=2)


def many_ranks(*, slices: int = 0, own_values: int = 0, ranks: int = 4096) -> None:
    """With slices, every rank has a sample of each, in every family and own value."""
    tracker, layer = rlmetrics.RLTracker(), torch.nn.Linear(4, 4)
    layer(torch.ones(4)).sum().backward()
    step, exchange, rows = tracker._training, tracker._exchange, slices or 8
    by = {"env": [f"env {row}" for row in range(rows)]} if slices else None
    messages = []
    for _ in range(ranks):  # each has other tokens, or the diagnosis would take them for copies
        inputs = rollout(rows, 256)
        masks = {"prompt_mask": inputs["prompt_mask"], "generation_mask": inputs["mask"]}
        tracker.record_tokens(**masks, by=by)
        tracker.record_logprobs(**inputs, by=by)
        tracker.record_rewards(torch.rand(rows), group_size=4, by=by)
        tracker.record_gradients(layer)
        tracker.record_logits(torch.randn(4, 9), torch.randn(4, 9))
        entropy = -inputs["sampler_logprobs"]
        tracker.record_policy(entropy=entropy, advantages=torch.randn(rows), by=by)
        for index in range(own_values):
            tracker.record(f"value_{index}", torch.rand(rows), by=by)
        messages.append(exchange.pack([step.as_peer(step.close())]))
        step.finish()
    size = max(map(len, messages))
    envelopes = np.stack([np.frombuffer(m.ljust(size), dtype=np.uint8) for m in messages])

    def reduce() -> object:
        report = tracker._progress.close(exchange.reduce(envelopes, loops=1)[0], "train")
        return report.values, report.diagnosis

    (median,) = medians(reduce, rounds=15)
    work = f"reducing {ranks:,} ranks, with {slices} slices and {own_values} own values"
    show(work, f"{median * 1e3:.1f} ms, at {size:,} bytes per rank")
