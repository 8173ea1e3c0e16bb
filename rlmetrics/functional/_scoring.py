"""The trainer's side of a rollout, from its logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._devices import move

_BLOCK_LOGITS = 1 << 22


class TokenScores(NamedTuple):
    """Float32 `[batch, length]`. `top_logprobs` is `[batch, length, k]`, or `None`."""

    logprobs: Tensor
    entropy: Tensor
    top_logprobs: Tensor | None


def score_tokens(
    logits: Tensor, token_ids: Any, *, temperature: float = 1.0, top_ids: Any = None
) -> TokenScores:
    """Return the tokens' log-probs, the entropy, and the log-probs of `top_ids`.

    It works in float32, a block of positions at a time, and makes no copy of the logits. The
    log-probs carry gradients if the logits do, and autograd then keeps each block. A negative id is
    padding: it gets a log-prob of 0, and minus infinity among `top_ids`. An id beyond the
    vocabulary gets NaN.

    Args:
        logits: `[batch, length, vocabulary]`, where `logits[:, i]` predicts `token_ids[:, i]`.
        token_ids: `[batch, length]`, or one list per sample, whose longest is `length`.
        temperature: The sampler's. The logits are divided by it.
        top_ids: `[batch, length, k]` or such lists, as `read_replies` gives in `sampler_top_ids`.

    Returns:
        a named tuple of `logprobs` and `entropy`, both `[batch, length]`, and of `top_logprobs`,
        which is `None` without `top_ids`.

    >>> scores = score_tokens(torch.zeros(2, 2, 4), [[1, 3], [2]])
    >>> scores.logprobs.exp().tolist()
    [[0.25, 0.25], [0.25, 1.0]]
    """
    temperature = _validate.number("temperature", temperature, above=0)
    if not isinstance(logits, Tensor) or logits.ndim != 3 or not logits.shape[2]:
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"`logits` must be a tensor of [batch, length, vocabulary], got {found}.")
    ids = _padded("token_ids", token_ids, logits, ndim=2)[..., None]
    if top_ids is not None:
        ids = torch.cat([ids, _padded("top_ids", top_ids, logits, ndim=3)], dim=2)
    is_token, is_beyond = ids >= 0, ids >= logits.shape[2]
    ids = ids.clamp(0, logits.shape[2] - 1)
    positions = max(1, _BLOCK_LOGITS // logits.shape[2])
    height = max(1, positions // max(1, logits.shape[1]))
    rows = []
    for row_logits, row_ids in zip(logits.split(height), ids.split(height), strict=True):
        pieces = zip(row_logits.split(positions, 1), row_ids.split(positions, 1), strict=True)
        rows.append(torch.cat([_score(*piece, temperature) for piece in pieces], dim=1))
    scores = torch.cat(rows)
    scores, entropy = scores[..., :-1].masked_fill(is_beyond, math.nan), scores[..., -1].detach()
    logprobs = scores[..., 0].where(is_token[..., 0], 0)
    top = scores[..., 1:].detach().where(is_token[..., 1:], -math.inf)
    return TokenScores(logprobs, entropy, None if top_ids is None else top)


def _padded(name: str, ids: Any, logits: Tensor, *, ndim: int) -> Tensor:
    """Bring ids into the logits' `[batch, length]`, with -1 after each sample's end."""
    batch, length = logits.shape[:2]
    if isinstance(ids, list | tuple):
        rows = [torch.as_tensor(row, dtype=torch.int64) for row in ids]
        widest = max(rows, key=len, default=torch.zeros(0))
        each = widest.shape[1:] if len(widest) else (1,) * (ndim - 2)
        shape = len(rows), len(widest), *each
        ids = torch.full(shape, -1, device=widest.device)
        for index, row in enumerate(rows):
            if len(row) and row.shape[1:] != each:
                raise ValueError(f"`{name}` must have the same number of entries at each token.")
            ids[index, : len(row)] = row.view(len(row), *each)
    found = torch.as_tensor(ids)
    if found.ndim != ndim or found.shape[:2] != (batch, length):
        raise ValueError(
            f"`{name}` has shape {list(found.shape)}, but `logits` has {list(logits.shape)}. Pass "
            "the logits that predict the generated tokens, as `logits[:, prompt_length - 1 : -1]`."
        )
    return move(found.long(), logits.device)


def _score(logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
    """The log-probs of `ids`, and then the entropy."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropy = torch.special.entr(logprobs.detach().exp()).sum(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, ids), entropy], dim=-1)
