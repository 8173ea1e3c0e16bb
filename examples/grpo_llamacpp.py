"""GRPO against a real inference engine: llama.cpp samples from 8-bit weights, and torch trains.

It needs the [llamacpp] extra, and `llama-server` on the path. The server cannot load new weights,
so each step starts its own, on 127.0.0.1.
"""

import argparse
import contextlib
import csv
import shutil
import signal
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from grpo import clipped_loss, group_advantages
from llama_server import PROGRAM, SLOT_TOKENS, SLOTS, complete, serving, write_gguf
from reverse_task import EOS, MAX_NEW_TOKENS, PAD, SYMBOLS, Rollout, random_prompts, reward
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from rlmetrics import RLTracker
from rlmetrics.functional import build_generation_mask

PROMPTS_PER_STEP = 16
GROUP_SIZE = 8
UPDATES_PER_ROLLOUT = 4
VOCABULARY = [*map(str, range(SYMBOLS)), "</s>", "="]
# Without these, the server samples at temperature 0.8 with three filters. Its log-probs are from
# before all of them, so they agree with the trainer's either way.
PLAIN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def make_policy() -> Any:
    settings: dict[str, Any] = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 64,  # 8-bit weights come in blocks of 32
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": SLOT_TOKENS,
        "eos_token_id": EOS,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10.0},  # suits short sequences
        "initializer_range": 0.08,
    }
    policy: Any = LlamaForCausalLM(LlamaConfig(**settings))
    torch.nn.init.normal_(policy.model.embed_tokens.weight, std=0.3)
    torch.nn.init.normal_(
        policy.lm_head.weight, std=0.15
    )  # sampling settings barely change a flat policy
    return policy


def generate(port: int, prompts: Tensor, settings: Mapping[str, Any]) -> Rollout:
    def sample(prompt: Tensor, seed: int) -> tuple[list[int], list[float]]:
        own = {"n_predict": MAX_NEW_TOKENS, "seed": seed}
        return complete(port, prompt.tolist(), {**settings, **own})

    with ThreadPoolExecutor(SLOTS) as pool:
        replies = list(pool.map(sample, prompts, torch.randint(2**31, (len(prompts),)).tolist()))
    generations = torch.full((len(prompts), MAX_NEW_TOKENS), PAD)
    logprobs = torch.zeros(generations.shape)
    for row, (ids, values) in enumerate(replies):
        generations[row, : len(ids)] = torch.tensor(ids)
        logprobs[row, : len(ids)] = torch.tensor(values)
    mask, truncated = build_generation_mask(generations, EOS)
    # Both sides read the prompts' padding as tokens: so small a Llama learns sooner at one length.
    return Rollout(
        prompts, torch.ones_like(prompts, dtype=torch.bool), generations, mask, truncated, logprobs
    )


def score(policy: Any, rollout: Rollout) -> tuple[Tensor, Tensor]:
    """The policy's log-prob of each generated token, and its entropy there, in one pass."""
    ids = torch.cat([rollout.prompts, rollout.generations[:, :-1]], dim=1)
    logits = policy(ids, logits_to_keep=MAX_NEW_TOKENS, use_cache=False).logits
    distributions = logits.log_softmax(-1)
    logprobs = distributions.gather(2, rollout.generations[..., None])[..., 0]
    return logprobs, -(distributions.exp() * distributions).sum(-1)


def learn(
    policy: Any, optimizer: torch.optim.Optimizer, tracker: RLTracker, rollout: Rollout
) -> None:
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
        trainer_entropy=old_entropy,  # shows whether the tokens were drawn as the log-probs say
    )
    tracker.record_rewards(rewards, group_size=GROUP_SIZE)

    for _ in range(UPDATES_PER_ROLLOUT):
        with tracker.phase("training"):
            logprobs, entropy = score(policy, rollout)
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


def train(
    steps: int, settings: Mapping[str, Any], weights: Path, log_dir: Path
) -> list[dict[str, int | float]]:
    torch.manual_seed(0)
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-4)
    tracker = RLTracker(pass_threshold=0.99, log_dir=log_dir)
    rows, named = [], set()

    for step in range(steps):
        prompts = random_prompts(PROMPTS_PER_STEP).repeat_interleave(GROUP_SIZE, dim=0)
        with contextlib.ExitStack() as stack:
            with tracker.phase("weight_sync"):
                write_gguf(policy, VOCABULARY, weights)
                port = stack.enter_context(serving(weights))
            with tracker.phase("generation"):
                rollout = generate(port, prompts, settings)
        learn(policy, optimizer, tracker, rollout)

        logs = tracker.step()
        rows.append({"step": step, **logs})
        if step % 10 == 0 or step == steps - 1:
            mean, kl = logs["train/reward"], logs["train/gen_kl_error"]
            print(f"step {step:3}  reward {mean:.2f}  KL {kl:.1e}", flush=True)
        diagnosis = tracker.diagnose()
        if diagnosis.severity != "ok" and diagnosis.cause not in named:
            named.add(diagnosis.cause)
            print(f"Warning at step {step}: {diagnosis}", flush=True)

    print(tracker.summary())
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="rollouts to train on")
    parser.add_argument("--log-dir", type=Path, default=Path("logs/grpo_llamacpp"))
    parser.add_argument(
        "--fault",
        choices=["engine-defaults"],
        help="leave the server's temperature and filters on, which its log-probs do not show",
    )
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if shutil.which(PROGRAM) is None:
        parser.error(f"{PROGRAM} is not on the path. docs/engines.md says how to install it.")

    # A `kill` then unwinds as Ctrl-C does, and so stops the server too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.set_num_threads(1)  # the model is too small to gain from more
    with tempfile.TemporaryDirectory() as folder:
        rows = train(
            args.steps,
            {} if args.fault else PLAIN_SAMPLING,
            Path(folder, "policy.gguf"),
            args.log_dir,
        )

    args.log_dir.mkdir(parents=True, exist_ok=True)
    with (args.log_dir / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({key for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {file.name}. To see the run: rlmetrics report {args.log_dir}")


if __name__ == "__main__":
    main()
