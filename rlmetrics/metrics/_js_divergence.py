"""The Jensen-Shannon divergence between sampler and trainer, on its own."""

import math
from typing import Any, Literal

import torch

from rlmetrics import _checks
from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.tokens import read_tokens
from rlmetrics._kernels.gaps import gap_terms, keep_valid
from rlmetrics._kernels.tensors import block_size, blocks
from rlmetrics._state import Layout, Totals
from rlmetrics.metrics._base import ScalarMetric
from rlmetrics.metrics._values import Values, ratio

_SUMS = ("selected", "tokens", "js", "weighted_js", "ratio")


def js_values(totals: Totals) -> Values:
    """Both estimates, from the totals of `JSDivergence` or `LogprobMismatch`."""
    bounded = ratio(totals["weighted_js"], (totals["tokens"] + totals["ratio"]) / 2)
    return {
        "js_divergence_error": ratio(totals["js"], totals["tokens"]),
        "js_divergence_bounded": bounded and min(bounded, math.log(2)),
        "invalid_logprob_tokens": int(totals["selected"] - totals["tokens"]),
    }


class JSDivergence(ScalarMetric):
    """Jensen-Shannon divergence between sampler and trainer, from the sampled tokens' log-probs.

    Below, `d = trainer_logprobs - sampler_logprobs`.

    Args:
        estimator: `"logcosh"` is the mean of `log cosh(d/2)`, NeMo RL's `js_divergence_error`. It
            is unbounded, and equals the true divergence for small gaps. `"bounded"` is a
            consistent estimate of the true divergence, in `[0, ln 2]`.

    >>> jsd = JSDivergence()
    >>> jsd.update(torch.tensor([[-200.0, 0.0]]), torch.tensor([[-201.0, -1e10]]), [[1, 0]])
    >>> round(float(jsd.compute()), 5)
    0.12011
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    _layout = Layout(
        sums=_SUMS,
        checked=("trainer_logprobs", "sampler_logprobs", "mask", "sample_mask", "cu_seqlens"),
    )

    def __init__(self, estimator: Literal["logcosh", "bounded"] = "logcosh", **kwargs: Any) -> None:
        super().__init__(_checks.choice("estimator", estimator, ("logcosh", "bounded")), **kwargs)
        self.estimator = estimator

    def update(
        self,
        trainer_logprobs: Data,
        sampler_logprobs: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Add the `[batch, length]` log-probs that `mask` selects."""
        logprobs = {"trainer_logprobs": trainer_logprobs, "sampler_logprobs": sampler_logprobs}
        values, selected, samples = read_tokens(logprobs, mask, sample_mask, cu_seqlens)
        trainer, sampler = values.values()
        sums = torch.zeros(len(_SUMS), dtype=torch.float64, device=samples.device)
        for at in blocks(selected.shape, block_size(samples.device)):
            first, second, valid = keep_valid(trainer[at], sampler[at], selected[at])
            terms = gap_terms(first - second)
            parts = (selected[at], valid, terms.js, terms.weighted_js, terms.ratio * valid)
            sums += torch.stack([part.sum(dtype=valid.dtype) for part in parts])
        self._add(dict(zip(_SUMS, sums, strict=True)), samples.device, samples.faults)

    def _values(self, totals: Totals) -> Values:
        values = js_values(totals)
        del values[
            "js_divergence_bounded" if self.estimator == "logcosh" else "js_divergence_error"
        ]
        return values
