"""The callback's whole cost per step, and where it goes."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from benchmarks.measure import medians, operator_calls, show
from benchmarks.recording import rollout
from benchmarks.reporting import QUIET
from rlmetrics import RLTracker
from rlmetrics.callbacks import RLMetricsCallback


class ReturnsARollout(L.LightningModule):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.outputs = rollout(8, 256, device)
        mask = self.outputs.pop("mask")
        self.outputs |= {"generation_mask": mask, "truncated": mask[:, -1]}
        self.outputs["rewards"] = torch.rand(8, device=device)
        self.starts: list[float] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch: Any) -> dict[str, torch.Tensor]:
        self.starts.append(time.perf_counter())
        return {"loss": self.layer.weight.sum(), **self.outputs}


def per_step(device: str) -> None:
    steps: Any = range(200)
    times: dict[bool, list[float]] = {False: [], True: []}
    for measured in (False, True) * 7:
        module = ReturnsARollout(device)
        callbacks: list[L.Callback] = [RLMetricsCallback(group_size=4)] if measured else []
        trainer = L.Trainer(accelerator=device, devices=1, callbacks=callbacks, **QUIET)
        trainer.fit(module, DataLoader(steps))
        times[measured] += torch.tensor(module.starts, dtype=torch.float64).diff().tolist()
    cost = statistics.median(times[True]) - statistics.median(times[False])
    show("the callback per step, `[8, 256]`", f"{cost * 1e3:.2f} ms")


def profile(device: str) -> None:
    """Where that cost goes, outside the Trainer."""
    module, tracker = ReturnsARollout(device).to(device), RLTracker()
    module.layer.weight.sum().backward()
    given = module.outputs
    tokens = {name: given[name] for name in ("prompt_mask", "generation_mask", "truncated")}
    logprobs = given["trainer_logprobs"], given["sampler_logprobs"], given["generation_mask"]
    hints = {name: given[name] for name in ("prompt_mask", "policy_lag")}
    parts: dict[str, Callable[[], object]] = {
        "record_tokens": lambda: tracker.record_tokens(**tokens),
        "record_logprobs": lambda: tracker.record_logprobs(*logprobs, **hints),
        "record_rewards": lambda: tracker.record_rewards(given["rewards"], group_size=4),
        "record_gradients": lambda: tracker.record_gradients(module),
        "step": tracker.step,
    }
    for name, median in zip(parts, medians(*parts.values(), rounds=300), strict=True):
        show(f"of which `{name}`", f"{median * 1e3:.2f} ms, {operator_calls(parts[name])} calls")
