"""The four basic classes, beside what a user would write on torchmetrics' aggregators."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import MaxMetric, MeanMetric, SumMetric

import rlmetrics
from benchmarks.measure import medians, show_speedup
from benchmarks.recording import rollout

UPDATES = 16


class HandWritten:
    """A few aggregators that are moved and reset together."""

    def to(self, device: str) -> "HandWritten":
        for part in vars(self).values():
            part.to(device)
        return self

    def reset(self) -> None:
        for part in vars(self).values():
            part.reset()


class PlainJS(HandWritten):
    def __init__(self) -> None:
        self.mean = MeanMetric()

    def update(self, trainer_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor) -> None:
        # The mask selects. As a weight, it would let an infinity in the padding through.
        half = (trainer_logprobs - sampler_logprobs)[mask] / 2
        self.mean.update(torch.logaddexp(half, -half) - math.log(2))

    def compute(self) -> Tensor:
        return self.mean.compute()


class PlainTokenCounts(HandWritten):
    """Five of the 17 keys that `TokenCounts` gives."""

    def __init__(self) -> None:
        self.prompt, self.generated = SumMetric(), SumMetric()
        self.mean, self.longest = MeanMetric(), MaxMetric()

    def update(self, prompt_mask: Tensor, generation_mask: Tensor) -> None:
        prompt, generated = prompt_mask.sum(1), generation_mask.sum(1)
        self.prompt.update(prompt)
        self.generated.update(generated)
        self.mean.update(generated)
        self.longest.update(generated)

    def compute(self) -> dict[str, Tensor]:
        prompt, generated = self.prompt.compute(), self.generated.compute()
        return {
            "num_prompt_tokens": prompt,
            "num_gen_tokens": generated,
            "total_num_tokens": prompt + generated,
            "mean_gen_tokens_per_sample": self.mean.compute(),
            "max_gen_tokens_per_sample": self.longest.compute(),
        }


class PlainStepTime(HandWritten):
    def __init__(self) -> None:
        self.mean = MeanMetric()

    def update(self, seconds: float) -> None:
        self.mean.update(seconds)

    def compute(self) -> Tensor:
        return self.mean.compute()


class PlainThroughput(HandWritten):
    def __init__(self) -> None:
        self.tokens, self.seconds = SumMetric(), SumMetric()

    def update(self, num_tokens: int, seconds: float) -> None:
        self.tokens.update(num_tokens)
        self.seconds.update(seconds)

    def compute(self) -> Tensor:
        return self.tokens.compute() / self.seconds.compute()


class Pair(NamedTuple):
    """Our class and the hand-written one, with the arguments of an update."""

    name: str
    ours: Any
    plain: Any
    arguments: Mapping[str, Any]

    def works(self, device: str) -> list[functools.partial[Any]]:
        """Return the work of each, after checking that they give the same numbers."""
        ours, plain = works = [
            functools.partial(_epoch, metric.to(device), self.arguments)
            for metric in (self.ours, self.plain)
        ]
        found, wanted = ours(), plain()
        if isinstance(wanted, dict):
            found = {key: found[key] for key in wanted}
        # The hand-written divergence loses digits to cancellation in float32.
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0, check_dtype=False)
        return works


def _epoch(metric: Any, arguments: Mapping[str, Any]) -> Any:
    for _ in range(UPDATES):
        metric.update(**arguments)
    result = metric.compute()
    metric.reset()
    return result


def pairs(device: str) -> Iterator[Pair]:
    for shape in ([8, 256], [64, 4096]):
        given = rollout(shape[0], shape[1], device)
        sides = {name: given[name] for name in ("trainer_logprobs", "sampler_logprobs", "mask")}
        masks = {"prompt_mask": given["prompt_mask"], "generation_mask": given["mask"]}
        yield Pair(f"`JSDivergence` on `{shape}`", rlmetrics.JSDivergence(), PlainJS(), sides)
        name = f"`TokenCounts` with masks of `{shape}`"
        yield Pair(name, rlmetrics.TokenCounts(), PlainTokenCounts(), masks)
    yield Pair("`StepTime`", rlmetrics.StepTime(), PlainStepTime(), {"seconds": 1.5})
    amounts = {"num_tokens": 4096, "seconds": 1.5}
    yield Pair("`Throughput`", rlmetrics.Throughput(), PlainThroughput(), amounts)


def beside_hand_written(device: str) -> None:
    for pair in pairs(device):
        work = f"{pair.name}, {UPDATES} updates, against hand-written"
        show_speedup(work, *medians(*pair.works(device), rounds=41))
