"""What the sampler's k likeliest tokens add: a bound on the JSD, and sums for the diagnosis."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._inputs.samples import Samples
from rlmetrics._inputs.top_tokens import TopRows
from rlmetrics._tensors import block_size, blocks
from rlmetrics.functional._gaps import LOGPROB_CEILING, LOGPROB_FLOOR, gap_terms
from rlmetrics.metrics._mismatch.tokens import TokenFacts

# Each test of the draws has the times that it came true, their expectation and their variance.
_DRAWS = tuple(f"top_{t}_{sum}" for t in ("first", "repeat") for sum in ("seen", "due", "variance"))
_COMPARED = ("top_tokens", "top_js", "top_xx", "top_xy", "top_yy", "top_cut", "top_trainer_cut")
TOP_SUMS = (*_COMPARED, *_DRAWS, "top_draws", "top_given", "top_unfit")

_ROUNDING = 0.25  # between a token's own log-prob and its entry in the list
_ID_BITS, _SLOT_BITS = 20, 26
_LEAST_CUT = math.log(1e-6)  # a rarer token may be missing from a list through underflow


class TopTokens(NamedTuple):
    """Each argument, with the numbers of its tokens as `[rows, length]`."""

    ids: tuple[TopRows, Tensor] | None
    sampler: tuple[TopRows, Tensor]
    trainer: tuple[TopRows, Tensor] | None


def top_sums(top: TopTokens, facts: TokenFacts, samples: Samples) -> dict[str, Tensor]:
    """Return those of `TOP_SUMS` that the arguments allow."""
    found: dict[str, Tensor] = {}
    mask, token_ids = facts.mask, facts.token_ids
    k = top.sampler[0].values.shape[1]
    earlier = None if token_ids is None or not top.ids else _Earlier(token_ids, mask, samples)
    for at in blocks(mask.shape, max(1, block_size(mask.device) // k)):
        sampler, is_valid = _logprobs(top.sampler, at)
        is_valid &= mask[at] & (sampler > -math.inf).any(-1)
        terms: dict[str, Tensor] = {}
        sides = [(sampler, facts.sampler[at])]
        if top.trainer:
            trainer, is_scored = _logprobs(top.trainer, at)
            terms |= _compared(trainer, sampler, is_valid & is_scored)
            sides.append((trainer, facts.trainer[at]))
        is_unfit = torch.stack([(listed > LOGPROB_CEILING).any(-1) for listed, _ in sides]).any(0)
        if top.ids and earlier and token_ids is not None:
            ids = top.ids[0].at(top.ids[1][at], -1).long()
            is_drawn = ids == token_ids[at][..., None]
            terms |= _drawn(sampler, is_drawn, earlier.has(ids, at), is_valid)
            is_unfit |= _disagree(sides, is_drawn) & is_valid
        terms |= {"top_given": mask[at].sum(), "top_unfit": (is_unfit & mask[at]).sum()}
        found |= {name: x + found.get(name, 0) for name, x in terms.items()}
    return found


def _logprobs(given: tuple[TopRows, Tensor], at: tuple[slice, slice]) -> tuple[Tensor, Tensor]:
    """With minus infinity for a token that was cut, and whether a position's are all log-probs."""
    values = given[0].at(given[1][at], 1).double()
    is_valid = (values <= LOGPROB_CEILING).all(-1)
    values = values.where(values > LOGPROB_CEILING, values.clamp(max=0))
    return values.where(values > LOGPROB_FLOOR, -math.inf), is_valid


def _disagree(sides: list[tuple[Tensor, Tensor]], is_drawn: Tensor) -> Tensor:
    """A drawn token has its own log-prob in the list, or is too unlikely to be listed."""
    listed, own = sides[0]
    found = ~is_drawn.any(-1) & (own > listed.amin(-1) + _ROUNDING)
    for listed, own in sides:
        found |= (is_drawn & ((listed - own[..., None]).abs() > _ROUNDING)).any(-1)
    return found


def _compared(trainer: Tensor, sampler: Tensor, is_valid: Tensor) -> dict[str, Tensor]:
    trainer_all, sampler_all = _with_rest(trainer), _with_rest(sampler)
    larger = torch.maximum(trainer_all, sampler_all)
    gap = (torch.minimum(trainer_all, sampler_all) - larger).nan_to_num(0).clamp(min=-30)
    js = (larger.exp() * gap_terms(gap).weighted_js).sum(-1).clamp(0, math.log(2))
    in_trainer, in_sampler = trainer > -math.inf, sampler > -math.inf
    # Where a list was filled up, the engine has cut all that the trainer has beyond the list.
    beyond = trainer.where(in_trainer, trainer_all[..., -1:])
    # A temperature scales the differences between a position's log-probs, whatever is cut.
    both = in_trainer & in_sampler
    x, y = (side.where(both, 0) for side in (trainer, sampler))
    count = both.sum(-1, keepdim=True).clamp(min=1)
    x, y = ((side - side.sum(-1, keepdim=True) / count) * both for side in (x, y))
    terms = (
        is_valid,
        js,
        *((a * b).sum(-1) for a, b in ((x, x), (x, y), (y, y))),
        (~in_sampler & (beyond > _LEAST_CUT)).any(-1),
        (~in_trainer & (sampler > _LEAST_CUT)).any(-1),
    )
    return {n: t.double().where(is_valid, 0).sum() for n, t in zip(_COMPARED, terms, strict=True)}


def _with_rest(logprobs: Tensor) -> Tensor:
    """Add one outcome for all other tokens."""
    listed = logprobs.logsumexp(-1, keepdim=True).clamp(max=0)
    return torch.cat([logprobs, (-listed.expm1()).log()], dim=-1)


def _drawn(
    sampler: Tensor, is_drawn: Tensor, is_repeat: Tensor, is_valid: Tensor
) -> dict[str, Tensor]:
    """How often the likeliest token was drawn, and one that is already in its sample."""
    is_first = sampler == sampler.amax(-1, keepdim=True)
    terms = []
    for chosen in (is_first, is_repeat):
        chance = (sampler.exp() * chosen).sum(-1).clamp(max=1)
        terms += [(is_drawn & chosen).any(-1), chance, chance * (1 - chance)]
    found = {n: t.double().where(is_valid, 0).sum() for n, t in zip(_DRAWS, terms, strict=True)}
    return found | {"top_draws": is_valid.sum()}


class _Earlier:
    """An index of the ids that came earlier in each sample, as one sorted key per slot."""

    def __init__(self, token_ids: Tensor, mask: Tensor, samples: Samples) -> None:
        rows, length = mask.shape
        row_numbers = torch.arange(rows, device=mask.device)[:, None].expand(rows, length)
        self._sample = row_numbers if samples.segments is None else samples.segments
        self._slot = torch.arange(length, device=mask.device).expand(rows, length)
        keys = self._key(self._sample, token_ids.long()) + self._slot
        self._keys = keys.where(mask, -1).flatten().sort().values

    @staticmethod
    def _key(sample: Tensor, ids: Tensor) -> Tensor:
        return ((sample << _ID_BITS) + ids % (1 << _ID_BITS)) << _SLOT_BITS

    def has(self, ids: Tensor, at: tuple[slice, slice]) -> Tensor:
        start = self._key(self._sample[at][..., None], ids).contiguous()
        end = start + self._slot[at][..., None]
        return torch.searchsorted(self._keys, end) > torch.searchsorted(self._keys, start)
