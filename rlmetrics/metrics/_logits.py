"""Divergence over the whole vocabulary."""

from typing import Any

from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.logits import read_logits
from rlmetrics._kernels.tensors import is_finite, masked_max, masked_sum
from rlmetrics._state import Layout, Totals
from rlmetrics.metrics._base import MergeableMetric
from rlmetrics.metrics._values import Count, Values, extreme, ratio


class LogitDivergence(MergeableMetric):
    """Exact JSD and KL(sampler, trainer) over the vocabulary, to compare two models or engines.

    A token whose KL is infinite is counted, and left out of the KL's mean and maximum.

    >>> import torch
    >>> divergence = LogitDivergence()
    >>> divergence.update(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log())
    >>> round(float(divergence.compute()["logit_js_mean"]), 5)
    0.10175
    """

    _layout = Layout(
        sums=("selected", "tokens", "finite_tokens", "js", "kl", "agreements"),
        maxima=("largest_js", "largest_kl"),
        checked=("mask", "sample_mask", "cu_seqlens"),
    )

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def update(
        self,
        trainer_logits: Data,
        sampler_logits: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Add `[..., vocabulary]` logits or log-probs. `mask` has the shape of the leading axes."""
        values, selected, samples = read_logits(
            trainer_logits, sampler_logits, mask, sample_mask, cu_seqlens
        )
        js, kl, agrees = values.values()

        valid = selected & is_finite(js)
        finite = valid & is_finite(kl)
        found = {
            "selected": selected.sum(),
            "tokens": valid.sum(),
            "finite_tokens": finite.sum(),
            "js": masked_sum(js, valid),
            "kl": masked_sum(kl, finite),
            "agreements": (agrees & valid).sum(),
            "largest_js": masked_max(js, valid),
            "largest_kl": masked_max(kl, finite),
        }
        self._add(found, samples.device, samples.faults)

    def _values(self, totals: Totals) -> Values:
        tokens, finite = totals["tokens"], totals["finite_tokens"]
        return {
            "logit_js_mean": ratio(totals["js"], tokens),
            "logit_js_max": extreme(totals["largest_js"]),
            "logit_kl_mean": ratio(totals["kl"], finite),
            "logit_kl_max": extreme(totals["largest_kl"]),
            "top1_agreement": ratio(totals["agreements"], tokens),
            "infinite_logit_kl_tokens": Count(tokens - finite) if tokens else None,
            "invalid_logit_tokens": int(totals["selected"] - tokens) or None,
        }
