"""TRL's GRPOTrainer with rlmetrics' keys in its logs. Needs the `trl` extra."""

import argparse
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rlmetrics.callbacks.trl import RLMetricsMixin

QUESTIONS = ["What is a river?", "Name a fruit.", "Who was Mozart?", "Why do cats purr?"]
TOPICS = ["nature", "food", "music", "nature"]


class Trainer(RLMetricsMixin, GRPOTrainer):
    pass


def short_words(completions: list[list[dict[str, str]]], **kwargs: Any) -> list[float]:
    """The share of each answer's words that have at most four letters."""
    answers = [chat[-1]["content"].split() for chat in completions]
    return [sum(len(word) <= 4 for word in words) / max(1, len(words)) for words in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="optimizer steps")
    parser.add_argument("--log-dir", default="logs/grpo_trl")
    args = parser.parse_args()

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    config = GRPOConfig(
        output_dir=args.log_dir,
        max_steps=args.steps,
        learning_rate=2e-5,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=24,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    )
    trainer = Trainer(
        model=args.model,
        reward_funcs=short_words,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": chats, "topic": TOPICS}),
        rlmetrics_settings={"pass_threshold": 0.6, "by": ["topic"]},
    )
    trainer.train()
    if trainer.is_world_process_zero():
        print(trainer.rl_tracker.summary())


if __name__ == "__main__":
    main()
