"""Divergence over the whole vocabulary."""

from typing import Any

from rlmetrics._families.logits import LogitFamily
from rlmetrics._families.roster import Roster
from rlmetrics._inputs.convert import By, Data
from rlmetrics.metrics._base import MergeableMetric


class LogitDivergence(MergeableMetric):
    """Exact JSD and KL(sampler, trainer) over the vocabulary, to compare two models or engines.

    A token whose KL is infinite is counted, and left out of the KL's mean and maximum.

    >>> import torch
    >>> divergence = LogitDivergence()
    >>> divergence.update(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log())
    >>> round(float(divergence.compute()["logit_js_mean"]), 5)
    0.10175
    """

    def __init__(self, *, max_slices: int = Roster.max_slices, **kwargs: Any) -> None:
        super().__init__(LogitFamily(), max_slices=max_slices, **kwargs)

    def update(
        self,
        trainer_logits: Data,
        sampler_logits: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
        by: By | None = None,
    ) -> None:
        """Add `[..., vocabulary]` logits or log-probs. `mask` has the shape of the leading axes."""
        self._record(
            trainer_logits=trainer_logits,
            sampler_logits=sampler_logits,
            mask=mask,
            sample_mask=sample_mask,
            cu_seqlens=cu_seqlens,
            by=by,
        )
