"""The GRPO of grpo_lightning.py in a plain torch loop, with RLTracker.

Run it with `python`, or on several ranks with `torchrun --nproc-per-node N`.
"""

import argparse
import copy
import csv
import os
from pathlib import Path

import torch
import torch.distributed as dist
from grpo import clipped_loss, group_advantages
from reverse_task import Transformer, generate, random_prompts, reward, score
from torch.nn.parallel import DistributedDataParallel

from rlmetrics import RLTracker

PROMPTS_PER_DEVICE = 16
GROUP_SIZE = 8
UPDATES_PER_ROLLOUT = 2


def train(
    steps: int, device: torch.device, rank: int, log_dir: Path
) -> list[dict[str, int | float]]:
    torch.manual_seed(rank)  # DDP gives every rank the first one's weights
    policy = Transformer().to(device)
    model = DistributedDataParallel(policy) if dist.is_initialized() else policy
    sampler = copy.deepcopy(policy).to(torch.bfloat16)
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    tracker = RLTracker(pass_threshold=0.99, log_dir=log_dir)
    rows = []

    for step in range(steps):
        with tracker.phase("data"):
            prompts = random_prompts(PROMPTS_PER_DEVICE).to(device)
        with tracker.phase("weight_sync"):
            sampler.load_state_dict(policy.state_dict())
        with tracker.phase("generation"):
            rollout = generate(sampler, prompts.repeat_interleave(GROUP_SIZE, dim=0))
        with tracker.phase("reward"):
            rewards = reward(rollout)
            advantages = group_advantages(rewards, GROUP_SIZE)
        with tracker.phase("logprobs"), torch.no_grad():
            old_logprobs, old_entropy = score(policy, rollout)

        mask = rollout.generation_mask
        tracker.record_tokens(
            prompt_mask=rollout.prompt_mask, generation_mask=mask, truncated=rollout.truncated
        )
        tracker.record_logprobs(
            old_logprobs,
            rollout.sampler_logprobs,
            mask,
            prompt_mask=rollout.prompt_mask,
            token_ids=rollout.generations,
            trainer_entropy=old_entropy,
        )
        tracker.record_rewards(rewards, group_size=GROUP_SIZE)

        for _ in range(UPDATES_PER_ROLLOUT):
            with tracker.phase("training"):
                logprobs, entropy = score(model, rollout)
                optimizer.zero_grad()
                clipped_loss(logprobs, old_logprobs, advantages, mask).backward()
                tracker.record_gradients(policy)  # before clipping
                torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
                optimizer.step()
            tracker.record_policy(
                logprobs=logprobs,
                old_logprobs=old_logprobs,
                advantages=advantages,
                entropy=entropy,
                mask=mask,
            )

        logs = tracker.step()  # on every rank; all get the same values
        rows.append({"step": step, **logs})
        if rank == 0 and (step % 20 == 0 or step == steps - 1):
            print(f"step {step:3}  reward {logs['train/reward']:.2f}", flush=True)

    if rank == 0:
        print(tracker.summary())
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="rollouts to train on")
    parser.add_argument("--log-dir", type=Path, default=Path("logs/grpo_torchrun"))
    args = parser.parse_args()

    torch.set_num_threads(1)  # the model is too small to gain from more
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = int(os.environ.get("RANK", 0))

    rows = train(args.steps, device, rank, args.log_dir)

    if rank == 0:
        args.log_dir.mkdir(parents=True, exist_ok=True)
        with (args.log_dir / "metrics.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, sorted({key for row in rows for key in row}))
            writer.writeheader()
            writer.writerows(rows)
        print(f"Wrote {file.name}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
