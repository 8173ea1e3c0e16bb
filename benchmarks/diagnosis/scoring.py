"""The trainer's side of a recorded rollout: transformers in float32, right or wrong."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Row:
    """One sample. The tensors have a value per generated token."""

    prompt: list[int]
    tokens: list[int]
    sampler: Tensor
    trainer: Tensor
    entropy: Tensor


def score(
    model: Any,
    rows: list[Row],
    temperatures: tuple[float, ...] = (1.0,),
    *,
    seen: list[list[int]] | None = None,
    pack: int | None = None,
    window: int | None = None,
    lookahead: int = 0,
) -> dict[float, list[Row]]:
    """Score the rows at each temperature.

    Args:
        seen: what the model reads in place of each row's prompt and tokens.
        pack: let this many rows attend to each other.
        window: let a token attend to this many tokens only.
        lookahead: 1 forgets to shift the logits against the tokens.
    """
    seen = seen or [row.prompt + row.tokens for row in rows]
    scored: dict[float, list[Row]] = {temperature: [] for temperature in temperatures}
    size = pack or 4
    for start in range(0, len(rows), size):
        texts = seen[start : start + size]
        states = _hidden_states(model, texts, pack is not None, window)
        group = rows[start : start + size]
        wanted = [
            state[len(state) - len(row.tokens) - 1 + lookahead :][: len(row.tokens)]
            for row, state in zip(group, states, strict=True)
        ]
        all_logits = model.get_output_embeddings()(torch.cat(wanted))
        for row, logits in zip(group, all_logits.split([len(w) for w in wanted]), strict=True):
            for temperature, done in scored.items():
                logprobs = (logits / temperature).log_softmax(-1)
                trainer = logprobs[range(len(row.tokens)), row.tokens]
                entropy = -(logprobs.exp() * logprobs).sum(-1)
                done.append(replace(row, trainer=trainer, entropy=entropy))
    return scored


def _hidden_states(model: Any, texts: list[list[int]], leak: bool, window: int | None) -> Any:
    """Run the texts as one sequence, which spends nothing on padding."""
    positions = torch.cat([torch.arange(len(text)) for text in texts])
    slots = torch.arange(len(positions))
    distance = slots[:, None] - slots
    visible = distance >= 0
    if not leak:
        visible &= distance <= positions[:, None]
    if window:
        visible &= distance < window
    states = model.base_model(
        torch.tensor([[token for text in texts for token in text]]),
        attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
        position_ids=positions[None],
        use_cache=False,
    ).last_hidden_state[0]
    return states.split([len(text) for text in texts])
