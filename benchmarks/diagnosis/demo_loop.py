"""The demo's GRPO, with four sampler workers that can lag behind or stop loading weights."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

# The examples are scripts, not a package.
sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))

from grpo import clipped_loss, group_advantages
from reverse_task import (
    MAX_NEW_TOKENS,
    Rollout,
    Transformer,
    generate,
    random_prompts,
    reward,
    score,
)

WORKERS = ("w0", "w1", "w2", "w3")
STUCK_WORKER = "w1"
UPDATES_PER_ROLLOUT = 2

Fault = Literal["stuck-worker", "no-sync"]


@dataclass(frozen=True)
class Settings:
    steps: int
    seed: int = 0
    batch: int = 128  # a power of two from 8 up, so that each worker gets whole groups
    lag: int | tuple[int, int, int, int] = 0  # in rollouts: for all workers, or for each
    learning_rate: float = 1e-3
    scoring: Literal["float32", "bfloat16"] = "float32"


@torch.no_grad()
def score_in_bfloat16(policy: Transformer, rollout: Rollout) -> tuple[Tensor, Tensor]:
    """Score as `logit - logsumexp` in bfloat16, which rounds log-probs near 0 coarsely."""
    outputs: list[Tensor] = []
    hook = policy.head.register_forward_hook(lambda _, __, output: outputs.append(output))
    with hook, torch.autocast("cpu", torch.bfloat16):
        _, entropy = score(policy, rollout)
    logits = outputs[0][:, -MAX_NEW_TOKENS:]
    chosen = logits.gather(2, rollout.generations[..., None])[..., 0]
    return chosen - logits.logsumexp(-1), entropy


def generate_on_workers(samplers: list[Transformer], prompts: Tensor) -> Rollout:
    """Each worker answers an equal share of the prompts, in order."""
    if all(sampler is samplers[0] for sampler in samplers):
        return generate(samplers[0], prompts)  # one call is faster
    parts = map(generate, samplers, prompts.chunk(len(samplers)))
    return Rollout(*(torch.cat(field) for field in zip(*parts, strict=True)))


def train(
    settings: Settings, fault: Fault | None = None, fault_step: int | None = None
) -> Iterator[tuple[dict[str, Any], float]]:
    """Yield each step's arguments for `record_logprobs`, and its mean reward.

    From `fault_step` on, the workers that `fault` stops keep the weights of the step before, and
    still report their usual lag. The loop seeds torch's global generator and draws from it.
    """
    if (fault is None) != (fault_step is None):
        raise ValueError("Pass both `fault` and `fault_step`, or neither.")
    stopped = {None: (), "stuck-worker": (STUCK_WORKER,), "no-sync": WORKERS}[fault]
    lags = (settings.lag,) * len(WORKERS) if isinstance(settings.lag, int) else settings.lag
    share = settings.batch // len(WORKERS)
    group_size = min(8, share)

    torch.manual_seed(settings.seed)
    policy = Transformer()
    optimizer = torch.optim.Adam(policy.parameters(), lr=settings.learning_rate, fused=True)
    published: list[Transformer] = []  # newest first
    samplers: dict[str, Transformer] = {}

    for step in range(settings.steps):
        published = [copy.deepcopy(policy).to(torch.bfloat16), *published[: max(lags)]]
        declared = [min(lag, step) for lag in lags]
        broken = fault_step is not None and step >= max(fault_step, 1)
        for worker, lag in zip(WORKERS, declared, strict=True):
            if not (broken and worker in stopped):
                samplers[worker] = published[lag]

        prompts = random_prompts(settings.batch // group_size).repeat_interleave(group_size, dim=0)
        rollout = generate_on_workers(list(samplers.values()), prompts)
        rewards = reward(rollout)
        advantages = group_advantages(rewards, group_size)
        mask = rollout.generation_mask

        logprobs, entropy = score(policy, rollout)
        old_logprobs = logprobs.detach()
        # Rounding changes only what is recorded: the updates always use float32.
        scored, entropy = (
            score_in_bfloat16(policy, rollout)
            if settings.scoring == "bfloat16"
            else (old_logprobs, entropy.detach())
        )
        for update in range(UPDATES_PER_ROLLOUT):
            if update > 0:
                logprobs, _ = score(policy, rollout)
            clipped_loss(logprobs, old_logprobs, advantages, mask).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        arguments = {
            "trainer_logprobs": scored,
            "sampler_logprobs": rollout.sampler_logprobs,
            "mask": mask,
            "prompt_mask": rollout.prompt_mask,
            "policy_lag": torch.tensor(declared).repeat_interleave(share),
            "token_ids": rollout.generations,
            "trainer_entropy": entropy,
            "by": {"worker": [worker for worker in WORKERS for _ in range(share)]},
        }
        yield arguments, rewards.mean().item()
