"""The callback's whole cost per step, on its own and as a share of a real model's step."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.profilers import SimpleProfiler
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
    show("the callback per step, `[8, 256]`", f"{cost * 1e3:.2f} ms", "under 2 ms", cost < 2e-3)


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


def share_of_a_real_step(device: str, steps: int = 3) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import grpo_hf

    L.seed_everything(0)
    callback, profiler = RLMetricsCallback(group_size=grpo_hf.GROUP_SIZE), SimpleProfiler()
    profiler.describe = lambda: None  # type: ignore[method-assign]
    trainer = L.Trainer(
        accelerator=device, devices=1, callbacks=[callback], profiler=profiler, **QUIET
    )
    module = grpo_hf.GRPO(grpo_hf.MODEL, grpo_hf.MAX_NEW_TOKENS, fault=None)
    trainer.fit(module, grpo_hf.question_loader(steps))
    hooks = profiler.recorded_durations.items()
    cost = sum(sum(times) for hook, times in hooks if "RLMetricsCallback" in hook) / steps
    step = callback.state_dict()["step_seconds"] / steps
    result = f"{cost * 1e3:.0f} ms of {step:.1f} s: {cost / step:.2%}"
    show("the callback in `examples/grpo_hf.py`", result, "under 1%", cost < step / 100)
