"""NeMo RL's `train_data_step<N>.jsonl`, as its `log_batched_dict_as_jsonl` writes it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_NAMES = {
    "trainer_logprobs": "prev_logprobs",
    "sampler_logprobs": "generation_logprobs",
    "mask": "token_loss_mask",
}
_OPTIONAL_NAMES = {"token_ids": "token_ids", "sample_mask": "sample_loss_mask"}
_FILE_NAME = re.compile(r"train_data_step(\d+)\.jsonl(\.gz)?", re.IGNORECASE)


def step_of(path: Path) -> int | None:
    match = _FILE_NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def is_nemo(entries: Mapping[str, Any]) -> bool:
    return "idx" in entries and any(name in entries for name in _NAMES.values())


def unwrapped(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a line's sample, which NeMo RL writes as a batch of one."""
    return {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in entries.items()}


def names_in(entries: Mapping[str, Any]) -> dict[str, str]:
    return _NAMES | {ours: theirs for ours, theirs in _OPTIONAL_NAMES.items() if theirs in entries}


def counts(fields: dict[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    """Cut the padding off a sample's `fields`, and return its token counts and reward."""
    if "mask" not in fields:
        raise ValueError("'token_loss_mask' is null.")
    width = len(fields["mask"])
    length = entries.get("input_lengths", width)
    if not isinstance(length, int | float) or not 0 <= length <= width:
        raise ValueError(f"'input_lengths' must be from 0 to {width:,}, got {length!r:.60}.")
    fields |= {k: v[: int(length)].copy() for k, v in fields.items() if isinstance(v, np.ndarray)}
    mask, found = fields["mask"], dict[str, Any]()
    trainer, sampler = fields.get("trainer_logprobs"), fields.get("sampler_logprobs")
    if trainer is not None and sampler is not None and trainer[mask].any():
        # Under top-p, it writes 0.0 for a token outside the trainer's nucleus. A true 0.0 would
        # be a nucleus of one token, which the sampler does not find unlikely.
        trainer[(trainer == 0) & (sampler < math.log(0.5))] = -math.inf
    if "input_lengths" in entries:
        prompt = int(mask.argmax()) if mask.any() else len(mask)
        found["prompt_lengths"], found["generation_mask"] = prompt, mask[prompt:]
        found["env_lengths"] = int((~mask[prompt:]).sum())
    # Under dynamic sampling, `rewards` are of all that was generated, and do not match the rows.
    reward = entries.get("filtered_rewards", entries.get("rewards"))
    return found | {"rewards": float(reward) if isinstance(reward, int | float) else math.nan}
