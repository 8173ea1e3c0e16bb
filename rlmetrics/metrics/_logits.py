"""Divergence over the whole vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlmetrics._devices import common_device
from rlmetrics._inputs.convert import By, Data, to_tensor
from rlmetrics._inputs.slices import Slices, read_axes
from rlmetrics._inputs.tokens import TokenBatch, read_tokens
from rlmetrics._signatures import takes_arguments_of
from rlmetrics._state.fields import Max
from rlmetrics._state.measurement import Measurement
from rlmetrics._tensors import is_finite, masked_max, require_same_shape
from rlmetrics.functional._logits import logit_terms
from rlmetrics.metrics._keys import Count, Key
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._spec import BuiltinSpec, main_layout, sums
from rlmetrics.metrics._standalone.metric import StandaloneMetric


@dataclass(frozen=True)
class LogitSpec(BuiltinSpec):
    name = "logits"
    layout = main_layout(
        *sums("selected", "tokens", "finite_tokens", "js", "kl", "agreements"),
        *(Max("largest_js"), Max("largest_kl")),
    )
    slice_fields = ("tokens", "finite_tokens", "js", "kl", "agreements")
    keys = (
        Key(
            "logit_js_mean",
            "the exact Jensen-Shannon divergence, in nats",
            lambda t: t["js"] / t["tokens"],
            per_slice=True,
        ),
        Key("logit_js_max", "largest Jensen-Shannon divergence", lambda t: t["largest_js"]),
        Key(
            "logit_kl_mean",
            "KL(sampler, trainer), where it is finite",
            lambda t: t["kl"] / t["finite_tokens"],
            per_slice=True,
        ),
        Key("logit_kl_max", "largest finite KL", lambda t: t["largest_kl"]),
        Key(
            "top1_agreement",
            "share of positions at which the two sides share a top token",
            lambda t: t["agreements"] / t["tokens"],
            per_slice=True,
        ),
        Key(
            "infinite_logit_kl_tokens",
            "positions at which the trainer rules out a token that the sampler allows",
            lambda t: Count(t["tokens"] - t["finite_tokens"]) if t["tokens"] else None,
        ),
        Key(
            "invalid_logit_tokens",
            "positions whose logits are no distribution; absent if none",
            lambda t: int(t["selected"] - t["tokens"]) or None,
            why_invalid="tokens have logits that hold NaN or +inf, or are all -inf",
        ),
    )

    def measure(
        self,
        trainer_logits: Data,
        sampler_logits: Data,
        mask: Data | None = None,
        *,
        by: By | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> Measurement:
        values, selected, samples = read_logits(
            trainer_logits, sampler_logits, mask, sample_mask, cu_seqlens
        )
        js, kl, agrees = values.values()

        valid = selected & is_finite(js)
        finite = valid & is_finite(kl)
        terms = {
            "tokens": valid,
            "finite_tokens": finite,
            "js": js.where(valid, 0),
            "kl": kl.where(finite, 0),
            "agreements": agrees & valid,
        }
        found = {name: term.sum(dtype=torch.float64) for name, term in terms.items()} | {
            "selected": selected.sum(),
            "largest_js": masked_max(js, valid),
            "largest_kl": masked_max(kl, finite),
        }
        parts = [self._main_part(found, samples.device)]
        if slices := Slices(read_axes(by, samples.count), samples.device):
            parts += self._slice_parts(slices, {n: samples.total(x) for n, x in terms.items()})
        return Measurement(samples.device, parts, samples.faults)


# Errors name the logits' leading axes this way.
_TOKENS = "trainer_logits[..., 0]"


def read_logits(
    trainer_logits: Any, sampler_logits: Any, mask: Any, sample_mask: Any, cu_seqlens: Any
) -> TokenBatch:
    """Read `[..., vocabulary]` logits. The batch's values are the JSD, the KL and the agreement."""
    trainer = to_tensor("trainer_logits", trainer_logits)
    sampler = to_tensor("sampler_logits", sampler_logits)
    require_same_shape(trainer_logits=trainer, sampler_logits=sampler)
    js, kl, agrees = logit_terms(trainer, sampler, common_device([trainer, sampler]))

    if js.ndim > 2 or (js.ndim == 1 and sample_mask is not None and cu_seqlens is None):
        if mask is not None:
            mask = to_tensor("mask", mask)
            require_same_shape(**{_TOKENS: js, "mask": mask})
            mask = _by_sample(mask)
        js, kl, agrees = map(_by_sample, (js, kl, agrees))
    batch = TokenBatch.of(
        read_tokens({_TOKENS: js, "kl": kl, "agrees": agrees}, mask, sample_mask, cu_seqlens)
    )
    if _TOKENS in batch.samples.faults:  # logits are never ragged, so it is the mask's misfit
        batch.samples.refuse_if("mask", batch.samples.faults.pop(_TOKENS))
    return batch


def _by_sample(values: Tensor) -> Tensor:
    return values[..., None].flatten(1)


class LogitDivergence(StandaloneMetric):
    """Exact JSD and KL(sampler, trainer) over the vocabulary, to compare two models or engines.

    A token whose KL is infinite is counted, and left out of the KL's mean and maximum.

    >>> import torch
    >>> divergence = LogitDivergence()
    >>> divergence.update(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log())
    >>> round(float(divergence.compute()["logit_js_mean"]), 5)
    0.10175
    """

    def __init__(self, *, max_slices: int = CardinalityLimiter.max_slices, **kwargs: Any) -> None:
        super().__init__(LogitSpec(), max_slices=max_slices, **kwargs)

    @takes_arguments_of(LogitSpec.measure)
    def update(self, **arguments: Any) -> None:
        """Add `[..., vocabulary]` logits or log-probs. `mask` has the shape of the leading axes."""
        super().update(**arguments)
