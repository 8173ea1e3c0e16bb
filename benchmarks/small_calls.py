"""Many small calls, with the `step()` that ends them: micro-batches, and single episodes."""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import MeanMetric

from benchmarks.measure import medians, operator_calls, show, show_speedup
from benchmarks.peers import mismatch_peer
from benchmarks.recording import rollout, with_hints
from rlmetrics import RLTracker

CALLS, LENGTH, EPISODES = 256, 2048, 2000
Arguments = dict[str, Any]


def each_row(batch: Arguments) -> list[Arguments]:
    return [{name: x[row : row + 1].clone() for name, x in batch.items()} for row in range(CALLS)]


def as_pack(call: Arguments) -> Arguments:
    """The same row, as four packed samples."""
    bounds = torch.arange(0, LENGTH + 1, LENGTH // 4, device=call["mask"].device)
    per_token = {name: x for name, x in call.items() if x.shape == call["mask"].shape}
    return per_token | {"cu_seqlens": bounds}


def make_calls(function: Callable[..., object], calls: list[Arguments]) -> None:
    for arguments in calls:
        function(**arguments)


def a_step(method: str, calls: list[Arguments]) -> Callable[[], None]:
    tracker = RLTracker()

    def work() -> None:
        make_calls(getattr(tracker, method), calls)
        tracker.step()

    return work


def logprobs(device: str) -> None:
    rows = each_row(with_hints(rollout(CALLS, LENGTH, device)))
    for form, calls in (("rows", rows), ("packs of four", [as_pack(row) for row in rows])):
        peer = functools.partial(make_calls, mismatch_peer(), calls)
        ours, theirs = medians(a_step("record_logprobs", calls), peer, rounds=11)
        show_speedup(f"`record_logprobs`, {CALLS} calls of `[1, {LENGTH}]`, {form}", ours, theirs)

    tracker, calls = RLTracker(), each_row(with_hints(rollout(CALLS, LENGTH, "meta")))

    def on_meta() -> None:
        make_calls(tracker.record_logprobs, calls)
        tracker._training.flush()  # all that `step` does before it reads the device

    show("operator calls for each, on a GPU's path", f"{operator_calls(on_meta) / CALLS:.1f}")


def policy(device: str) -> None:
    inputs = with_hints(rollout(CALLS, LENGTH, device))
    batch = {
        "logprobs": inputs["trainer_logprobs"],
        "old_logprobs": inputs["sampler_logprobs"],
        "ref_logprobs": inputs["sampler_logprobs"] * 1.01,
        "entropy": inputs["trainer_entropy"],
        "advantages": torch.randn(CALLS, device=device),
        "mask": inputs["mask"],
    }
    works = (a_step("record_policy", calls) for calls in (each_row(batch), [batch]))
    many, one = medians(*works, rounds=11)
    result = f"{many * 1e3:.3g} ms, and {one * 1e3:.3g} ms in one call: {many / one:.2f}x the time"
    show(f"`record_policy`, {CALLS} calls of `[1, {LENGTH}]`", result)


def python_numbers() -> None:
    forms: dict[str, Callable[[int], Arguments]] = {
        "record_tokens": lambda _: {
            "prompt_lengths": [random.randrange(500)],
            "generation_lengths": [random.randrange(2000)],
            "truncated": [False],
        },
        "record_rewards": lambda index: {"rewards": [random.random()], "group_ids": index // 8},
        "record": lambda _: {"name": "latency", "values": random.random()},
    }
    mean = MeanMetric()

    def peer() -> None:
        mean.reset()
        make_calls(mean.update, [{"value": 0.5}] * EPISODES)
        mean.compute()

    for method, form in forms.items():
        calls = [form(index) | {"by": {"env": f"env {index % 3}"}} for index in range(EPISODES)]
        ours, theirs = medians(a_step(method, calls), peer, rounds=11)
        show_speedup(f"`{method}`, {EPISODES:,} calls of one sample, in 3 slices", ours, theirs)
