"""GRPO on a Hugging Face model, which learns to answer briefly. Needs the `hf` extra.

`--fault` makes a common mistake on purpose, and the first step's warning names it.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import lightning as L
import torch
from grpo import clipped_loss, group_advantages
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from rlmetrics.functional import build_generation_mask

# Each rollout takes a short and a long question, so that some of its rows are padded.
SHORT = ["What is a river?", "Name a fruit.", "Who was Mozart?", "Why do cats purr?"]
LONG = [
    "I am going to the mountains for a week in October. What should I pack for the trip?",
    "My friend has never cooked anything before. Which dish should she try to make first?",
    "We would like to get a pet, but we live in a small flat. Which animal would suit us?",
]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 4
MAX_NEW_TOKENS = 48


class GRPO(L.LightningModule):
    def __init__(self, name: str, max_new_tokens: int, fault: str | None) -> None:
        super().__init__()
        self.max_new_tokens, self.fault = max_new_tokens, fault
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        # Loaded in eval mode and left so: dropout would be a mismatch of its own.
        self.policy: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.policy.parameters(), lr=2e-5)

    def training_step(self, questions: list[str], batch_idx: int) -> dict[str, Tensor]:
        tracker = get_tracker(self)
        prompts = self.encode([question for question in questions for _ in range(GROUP_SIZE)])
        with tracker.phase("generation"):
            generations, sampler_logprobs = self.generate(prompts)
        mask, truncated = build_generation_mask(generations, self.tokenizer.eos_token_id)
        rewards = 1 - mask.sum(1) / self.max_new_tokens
        advantages = group_advantages(rewards, GROUP_SIZE)

        # With one update per rollout, the loss's log-probs are from before the update.
        logprobs, entropy = self.score(prompts, generations)
        tracker.record_policy(advantages=advantages, mask=mask)
        return {
            "loss": clipped_loss(logprobs, logprobs.detach(), advantages, mask),
            "prompt_mask": prompts["attention_mask"],
            "generation_mask": mask,
            "truncated": truncated,
            "trainer_logprobs": logprobs,
            "sampler_logprobs": sampler_logprobs,
            "rewards": rewards,
            "token_ids": generations,
            "trainer_entropy": entropy,
        }

    def encode(self, questions: list[str]) -> Any:
        if self.tokenizer.chat_template:
            chats = [[{"role": "user", "content": question}] for question in questions]
            questions = self.tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=True
            )
        return self.tokenizer(questions, padding=True, return_tensors="pt").to(self.device)

    def generate(self, prompts: Any) -> tuple[Tensor, Tensor]:
        output = self.policy.generate(
            **prompts,
            do_sample=True,
            temperature=0.7 if self.fault == "temperature" else 1.0,
            top_p=0.9 if self.fault == "top-p" else 1.0,
            top_k=0,  # the default of 50 would be a sampling filter
            repetition_penalty=1.0,
            max_new_tokens=self.max_new_tokens,
            eos_token_id=self.tokenizer.eos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
            output_scores=True,
            return_dict_in_generate=True,
        )
        generations = output.sequences[:, prompts["input_ids"].shape[1] :]
        return generations, token_logprobs(torch.stack(output.scores, dim=1), generations)

    def score(self, prompts: Any, generations: Tensor) -> tuple[Tensor, Tensor]:
        """The log-prob of each generated token, and the entropy there."""
        ids = torch.cat([prompts["input_ids"], generations], dim=1)
        attention = torch.cat([prompts["attention_mask"], torch.ones_like(generations)], dim=1)
        if self.fault == "padding":
            attention = torch.ones_like(attention)
        # One position more than the generation is scored, and the first is cut off again.
        length = generations.shape[1] + 1
        logits = self.policy(
            ids,
            attention_mask=attention,
            position_ids=(attention.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=length + 1,
            use_cache=False,
        ).logits
        logprobs = token_logprobs(logits[:, :-1], ids[:, -length:])
        entropy = torch.special.entr(logits[:, :-1].detach().float().softmax(-1)).sum(-1)
        kept = slice(None, -1) if self.fault == "shift" else slice(1, None)
        return logprobs[:, kept], entropy[:, kept]


def token_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]


def question_loader(steps: int) -> DataLoader[list[str]]:
    questions: Any = [[random.choice(SHORT), random.choice(LONG)] for _ in range(steps)]
    return DataLoader(questions, batch_size=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3, help="rollouts to train on")
    parser.add_argument("--max-new-tokens", type=int, default=MAX_NEW_TOKENS)
    parser.add_argument("--fault", choices=["temperature", "top-p", "shift", "padding"])
    parser.add_argument("--log-dir", type=Path, default=Path("logs/grpo_hf"))
    args = parser.parse_args()

    L.seed_everything(0)
    trainer = L.Trainer(
        devices=1,
        max_epochs=1,
        log_every_n_steps=1,
        gradient_clip_val=1.0,
        logger=CSVLogger(args.log_dir, name="", version=""),
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[RLMetricsCallback(group_size=GROUP_SIZE), TQDMProgressBar()],
    )
    module = GRPO(args.model, args.max_new_tokens, args.fault)
    trainer.fit(module, question_loader(args.steps))


if __name__ == "__main__":
    main()
