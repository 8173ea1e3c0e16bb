"""All statistics of the gap between sampler and trainer, and its diagnosis."""

from collections.abc import Sequence
from typing import Any, TypedDict

from typing_extensions import Unpack

from rlmetrics import _validate
from rlmetrics._diagnosis.detector import Detector, check_detectors
from rlmetrics._diagnosis.result import DEFAULT_KL_BANDS, Diagnosis
from rlmetrics._diagnosis.verdict import diagnose_evidence
from rlmetrics._inputs.convert import By, Data
from rlmetrics._signatures import shows_keywords, takes_arguments_of
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._mismatch.plot import plot_mismatch
from rlmetrics.metrics._mismatch.spec import MismatchSpec
from rlmetrics.metrics._standalone.metric import StandaloneMetric


class LogprobMismatch(StandaloneMetric):
    """How far the trainer's log-probs of the sampled tokens are from the sampler's, and why.

    Args:
        tail_ratio: The share of the worst tokens that `js_tail_mean` covers.
        compile: Fuse the per-token maths with `torch.compile`.
        ratio_bounds: `ratio_outside_fraction` counts the importance ratios outside these.

    >>> import torch
    >>> mismatch = LogprobMismatch()
    >>> mismatch.update(torch.tensor([[0.5]]).log(), torch.tensor([[0.625]]).log())
    >>> round(float(mismatch.compute()["sampling_importance_ratio"]), 5)
    0.8
    """

    def __init__(
        self,
        tail_ratio: float = MismatchSpec.tail_ratio,
        compile: bool = MismatchSpec.compile,
        *,
        ratio_bounds: Sequence[float] = MismatchSpec.ratio_bounds,
        max_slices: int = CardinalityLimiter.max_slices,
        **kwargs: Any,
    ) -> None:
        metric = MismatchSpec(tail_ratio, compile, ratio_bounds)
        # With the default bounds, the state keeps the name that it had before they existed.
        bounds = () if metric.ratio_bounds == MismatchSpec.ratio_bounds else metric.ratio_bounds
        super().__init__(metric, metric.tail_ratio, *bounds, max_slices=max_slices, **kwargs)
        self.tail_ratio, self.ratio_bounds = metric.tail_ratio, metric.ratio_bounds

    @takes_arguments_of(MismatchSpec.measure)
    def update(self, **arguments: Any) -> None:
        """Add the `[batch, length]` log-probs that `mask` selects.

        Args:
            trainer_logprobs: Scored before any update on this rollout.
            prompt_mask: `[batch, prompt length]`. It lets the diagnosis compare padded rows with
                unpadded ones.
            policy_lag: Updates by which the sampler's weights are behind: for all, per sample
                or per token. `None` or NaN is an unknown lag.
            generation_mask: Its runs of ones are the turns. By default, those of `mask` are.
            token_ids: The sampled tokens. They let the diagnosis find penalties.
            trainer_entropy: Per token, of the distribution that gave `trainer_logprobs`. It lets
                the diagnosis find hidden sampling, and measure a temperature.
            sample_ids: A string or integer per sample, which names it among the worst tokens.
            sampler_top_ids, sampler_top_logprobs, trainer_top_logprobs: `[batch, length, k]`: the
                engine's k likeliest tokens, and both sides' log-probs of them. Minus infinity is a
                token that was cut. `read_replies` and `score_tokens` give them.
        """
        super().update(**arguments)

    def diagnose(
        self, kl_bands: Sequence[float] = DEFAULT_KL_BANDS, *, detectors: Sequence[Detector] = ()
    ) -> Diagnosis:
        """Name the cause of the gap. Like `compute`, it syncs, so call it on every rank."""
        bands, own = _validate.kl_bands(kl_bands), check_detectors(detectors)
        evidence = self._synced_values().evidence()
        assert evidence is not None
        return diagnose_evidence(evidence, bands, detectors=own)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw the gap's histogram and the KL by sampler probability, on two axes.

        Given results of `compute` as `val`, plot those instead. Returns the figure and its axes.
        """
        if val is not None:
            return super().plot(val, ax)
        return plot_mismatch(*self._synced_values().whole[self._metric.name], ax)


class LogprobKeywords(TypedDict, total=False):
    """The keywords of `MismatchSpec.measure`, for the functions that add keywords of their own."""

    sample_mask: Data | None
    cu_seqlens: Data | None
    prompt_mask: Data | None
    policy_lag: Data | float | None
    generation_mask: Data | None
    by: By | None
    token_ids: Data | None
    trainer_entropy: Data | None
    sample_ids: Data | None
    sampler_top_ids: Data | None
    sampler_top_logprobs: Data | None
    trainer_top_logprobs: Data | None


@shows_keywords
def diagnose(
    trainer_logprobs: Data,
    sampler_logprobs: Data,
    mask: Data | None = None,
    *,
    kl_bands: Sequence[float] = DEFAULT_KL_BANDS,
    detectors: Sequence[Detector] = (),
    **keywords: Unpack[LogprobKeywords],
) -> Diagnosis:
    """Say why these log-probs disagree. It looks at this rank's batch alone.

    The arguments are those of `LogprobMismatch.update`. About 500 tokens are enough.

    >>> import torch
    >>> sampler = -torch.rand(16, 32, generator=torch.Generator().manual_seed(0))
    >>> diagnose(sampler.roll(1, dims=1), sampler).cause
    'shifted'
    """
    mismatch = LogprobMismatch(sync_on_compute=False)
    mismatch.update(trainer_logprobs, sampler_logprobs, mask, **keywords)
    return mismatch.diagnose(kl_bands, detectors=detectors)
