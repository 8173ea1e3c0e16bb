"""The cost of recording: the mismatch and the logit divergence, beside their peers."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.regression import jensen_shannon_divergence

import rlmetrics
from benchmarks.measure import medians, peak_bytes, show, show_speedup
from benchmarks.peers import mismatch_peer

VOCABULARY = 49_152


def rollout(rows: int, length: int, device: str = "cpu") -> dict[str, Any]:
    """Arguments that turn every mismatch key on. Rows are a quarter full to full."""
    sampler = -(1.2 * torch.randn(rows, length)).square()
    inputs = {
        "trainer_logprobs": sampler + 0.05 * torch.randn(rows, length) * sampler.clamp(min=-1),
        "sampler_logprobs": sampler,
        "mask": torch.arange(length) < torch.randint(length // 4, length + 1, (rows, 1)),
        "prompt_mask": torch.arange(64) >= torch.randint(8, (rows, 1)),
        "policy_lag": torch.zeros(rows),
    }
    return {name: values.to(device) for name, values in inputs.items()}


def with_hints(inputs: dict[str, Any]) -> dict[str, Any]:
    """Add what the diagnosis can also use."""
    sampler = inputs["sampler_logprobs"]
    ids = torch.randint(VOCABULARY, sampler.shape).to(sampler.device)
    return inputs | {"token_ids": ids, "trainer_entropy": 0.72 - sampler / 2}


def mismatch(device: str, mask_dtype: torch.dtype = torch.bool, full: bool = False) -> None:
    peer = mismatch_peer()
    for compiled, (rows, length) in itertools.product((False, True), ((64, 4096), (512, 8192))):
        inputs = with_hints(rollout(rows, length, device))
        inputs["mask"] = (inputs["mask"] | full).to(mask_dtype)
        tracker = rlmetrics.RLTracker(compile=compiled)
        works = (functools.partial(work, **inputs) for work in (tracker.record_logprobs, peer))
        ours, theirs = medians(*works, rounds=41 if rows == 64 else 11)
        mode = "compiled" if compiled else "eager"
        variant = "no padding" if full else f"{str(mask_dtype).removeprefix('torch.')} mask"
        work = f"`record_logprobs`, {mode}, `[{rows}, {length}]`, {variant}"
        show_speedup(work, ours, theirs)


def slices(device: str) -> None:
    inputs = with_hints(rollout(64, 4096, device))

    def step(tracker: rlmetrics.RLTracker, by: Any) -> None:
        tracker.record_logprobs(**inputs, by=by)
        tracker.step()

    axes = {"env": [f"env {row % 20}" for row in range(64)]}, None
    sliced, whole = medians(
        *(functools.partial(step, rlmetrics.RLTracker(), by) for by in axes), rounds=41
    )
    result = (
        f"{sliced * 1e3:.3g} ms, and {whole * 1e3:.3g} ms without: {sliced / whole:.2f}x the time"
    )
    show("`record_logprobs` and `step`, `[64, 4096]`, 20 slices", result)


def scaling(device: str) -> None:
    metrics = [rlmetrics.LogprobMismatch() for _ in range(2)]
    works = (
        functools.partial(metric.update, **rollout(rows, 4096, device))
        for metric, rows in zip(metrics, (64, 640), strict=True)
    )
    small, large = medians(*works, rounds=15)
    before, after = (metric._state.nbytes for metric in metrics)
    result = f"{large / small:.1f}x the time; state of {before:,} and {after:,} bytes"
    show("10x the tokens", result)


def logits(device: str) -> None:
    metric = rlmetrics.LogitDivergence()
    for tokens in (512, 5120):
        sampler = torch.randn(tokens, VOCABULARY, device=device).mul_(3)
        trainer = torch.randn_like(sampler).mul_(0.05).add_(sampler)
        update = functools.partial(metric.update, trainer, sampler)
        if tokens == 512:
            peer = functools.partial(torchmetrics_jsd, trainer, sampler)
            ours, theirs = medians(update, peer, rounds=9)
            show_speedup(f"`LogitDivergence`, 512 x {VOCABULARY:,}, gaps of 0.05", ours, theirs)
            other = torch.randn_like(sampler).mul_(3), sampler
            works = (functools.partial(w, *other) for w in (metric.update, torchmetrics_jsd))
            ours, theirs = medians(*works, rounds=9)
            show_speedup("the same, unrelated logits", ours, theirs)
        extra = peak_bytes(update, device) / 1e6
        show(f"its extra memory, {tokens:,} tokens", f"{extra:.1f} MB")


def torchmetrics_jsd(trainer: Tensor, sampler: Tensor) -> Tensor:
    return jensen_shannon_divergence(trainer.log_softmax(-1), sampler.log_softmax(-1), True)
