"""Exact divergences between two distributions over the vocabulary."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._devices import common_device, move
from rlmetrics._tensors import blocks, require_same_shape, working_dtype
from rlmetrics.functional._gaps import LOGPROB_FLOOR

# Logits per block: small enough for a CPU's cache, large enough to keep a GPU busy.
_CPU_BLOCK = 1 << 19
_ACCELERATOR_BLOCK = 1 << 21
_LEAST_ACCELERATOR_TOKENS = 64  # a block takes some fifty launches
# exp() is ten times slower on a CPU where it underflows, and e^-40 adds nothing to any sum.
_NEGLIGIBLE = -40.0
# The JSD's and the KL's coefficients of gap^2 to gap^7. Up to a gap of 1, they leave out 2e-4.
_SERIES = torch.tensor(
    [
        [1 / 8, 1 / 2],
        [1 / 16, 1 / 6],
        [1 / 64, 1 / 24],
        [1 / 384, 1 / 120],
        [1 / 2304, 1 / 720],
        [1 / 11520, 1 / 5040],
    ],
    dtype=torch.float32,
    device="cpu",
)


class LogitTerms(NamedTuple):
    """One value per token. `js` and `kl` are NaN where a row is no distribution."""

    js: Tensor
    kl: Tensor
    top1_agrees: Tensor


def logit_divergence(trainer_logits: Tensor, sampler_logits: Tensor) -> LogitTerms:
    """Jensen-Shannon divergence and KL(sampler, trainer) over the last axis, in nats.

    A logit more than 9984 below its row's largest counts as -inf, so `-1e9` and `finfo.min` mask
    as -inf does. The KL is inf where the trainer rules out a token that the sampler allows. The
    work is done in blocks, so its memory does not grow with the number of tokens. If one side
    is on the CPU and the other on a GPU, each block is copied to the GPU in its turn.

    >>> certain = torch.tensor([0.0, -math.inf])
    >>> logit_divergence(certain, certain.flip(0))
    LogitTerms(js=tensor(0.6931), kl=tensor(inf), top1_agrees=tensor(False))
    """
    require_same_shape(trainer_logits=trainer_logits, sampler_logits=sampler_logits)
    device = trainer_logits.device
    if sampler_logits.device != device:
        device = common_device([trainer_logits, sampler_logits])
    return logit_terms(trainer_logits, sampler_logits, device)


@torch.no_grad()
def logit_terms(trainer_logits: Tensor, sampler_logits: Tensor, device: torch.device) -> LogitTerms:
    """`logit_divergence` of two tensors of one shape, computed on `device`."""
    shape = trainer_logits.shape
    if not shape or not shape[-1]:
        raise ValueError(f"`trainer_logits` has shape {list(shape)}. Pass [..., vocabulary].")
    dtype = working_dtype(trainer_logits, sampler_logits)
    # Indexing, unlike reshape, never copies a slice such as logits[:, :-1].
    trainer, sampler = trainer_logits[None, None], sampler_logits[None, None]
    *outer, rows, length, vocabulary = trainer.shape
    if device.type == "cpu":
        tokens = max(_CPU_BLOCK // vocabulary, 1)
    else:
        tokens = max(_ACCELERATOR_BLOCK // vocabulary, _LEAST_ACCELERATOR_TOKENS)
    results = torch.empty(*outer, rows, length, 3, dtype=dtype, device=device)
    for index in itertools.product(*map(range, outer)):
        for block in blocks((rows, length), tokens):
            at: tuple[int | slice, ...] = (*index, *block)
            results[at] = _block(*(move(side[at], device).to(dtype) for side in (trainer, sampler)))
    js, kl, agrees = results[0, 0].unbind(-1)
    return LogitTerms(js.clamp(0, math.log(2)), kl.clamp(min=0), agrees.bool())


def _block(trainer: Tensor, sampler: Tensor) -> Tensor:
    # Working from the logits' difference keeps a small gap that log_softmax would round away.
    x = (trainer - trainer.amax(-1, keepdim=True)).clamp_(min=LOGPROB_FLOOR)
    y = (sampler - sampler.amax(-1, keepdim=True)).clamp_(min=LOGPROB_FLOOR)
    gap = x - y
    agrees = (x + y).amax(-1, keepdim=True) == 0
    p, q = x.clamp_(min=_NEGLIGIBLE).exp_(), y.clamp_(min=_NEGLIGIBLE).exp_()
    total = q.sum(-1, keepdim=True)
    # The normalisers' ratio comes from their difference, in which the two leading 1s cancel.
    scale = p.sum(-1, keepdim=True) / total
    growth = (p - q).sum(-1, keepdim=True) / total
    gap -= torch.where(scale > 0.5, growth.log1p(), scale.log())
    lowest = gap.amin(-1, keepdim=True)
    # A CPU can look at the values without waiting, and take the shortcut if all gaps are small.
    if gap.is_cpu and float(lowest.amin()) >= -1 and float(gap.amax()) <= 1:
        both = _by_series(gap, q)
    else:
        both = _by_closed_form(gap, p.div_(scale), q)
        both[..., 1:].masked_fill_(lowest < LOGPROB_FLOOR / 2, math.inf)
    return torch.cat([both.div_(total), agrees], dim=-1)


def _by_closed_form(gap: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """JSD and KL from both sides' probabilities and `gap = log(p/q)`. It overwrites all three.

    With `u = tanh(gap/2) = (p - q)/(p + q)`, each entry adds `(p - q) - q gap` to the KL, and
    `(p + q)/2 (log(1 + |u|) - (1 - |u|) |gap|/2)` to the JSD. Neither term is ever negative.
    """
    both = p.add_(q)
    q.mul_(gap)
    half = gap.mul_(0.5)
    u = half.tanh()
    kl = q.addcmul_(both, u, value=-1).sum(-1).neg_()
    js = u.abs_().log1p().addcmul_(u.sub_(1), half.abs_()).mul_(both).sum(-1) / 2
    return torch.stack([js, kl], dim=-1)


def _by_series(gap: Tensor, q: Tensor) -> Tensor:
    """The same terms as `q` times a power series in the gap, which spares tanh and log."""
    q.mul_(gap)
    moments = torch.stack([q.mul_(gap).sum(-1, keepdim=True) for _ in range(len(_SERIES))], dim=-2)
    return (moments * _SERIES).sum(-2)
