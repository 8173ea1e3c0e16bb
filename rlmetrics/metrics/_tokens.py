"""Token counts."""

from typing import Any

from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.lengths import read_lengths
from rlmetrics._kernels.tensors import masked_max, masked_min
from rlmetrics._state import Layout, Totals
from rlmetrics.metrics._base import MergeableMetric
from rlmetrics.metrics._values import Count, Values, extreme_count, ratio

_PARTS = ("prompt", "generation", "env")


class TokenCounts(MergeableMetric):
    """Exact counts of prompt, generated and environment tokens, without padding.

    >>> counts = TokenCounts()
    >>> counts.update(prompt_lengths=[3, 3], generation_mask=[[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> values = counts.compute()
    >>> int(values["num_gen_tokens"]), int(values["total_num_tokens"])
    (5, 11)
    """

    _layout = Layout(
        sums=("samples", *_PARTS, "truncated", "flagged_samples", "slots", "filled_slots"),
        maxima=("longest_prompt", "longest_generation"),
        minima=("shortest_prompt", "shortest_generation"),
        checked=(
            *(f"{part}_{form}" for part in _PARTS for form in ("mask", "lengths")),
            *("truncated", "sample_mask", "cu_seqlens"),
        ),
    )

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def update(
        self,
        *,
        prompt_mask: Data | None = None,
        prompt_lengths: Data | None = None,
        generation_mask: Data | None = None,
        generation_lengths: Data | None = None,
        env_mask: Data | None = None,
        env_lengths: Data | None = None,
        truncated: Data | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Count a batch. Give each part as a `[batch, length]` mask or as `[batch]` lengths.

        Prompt and generation are required. `env` is tool or environment output, which
        `generation_mask` must leave out. `truncated` flags the samples that hit the length limit.
        """
        parts = {
            "prompt": (prompt_mask, prompt_lengths),
            "generation": (generation_mask, generation_lengths),
        }
        if env_mask is not None or env_lengths is not None:
            parts["env"] = (env_mask, env_lengths)
        batch = read_lengths(parts, sample_mask, cu_seqlens)
        samples, keep = batch.samples, batch.samples.keep

        found = dict(batch.totals)
        found["samples"] = batch.num_samples
        for part in ("prompt", "generation"):
            found[f"longest_{part}"] = masked_max(batch.lengths[part], keep)
            found[f"shortest_{part}"] = masked_min(batch.lengths[part], keep)
        if truncated is not None:
            found["truncated"] = (samples.flags("truncated", truncated) & keep).sum()
            found["flagged_samples"] = found["samples"]
        if batch.slots is not None and batch.filled_slots is not None:
            found["slots"], found["filled_slots"] = batch.slots, batch.filled_slots
        self._add(found, samples.device, samples.faults)

    def _values(self, totals: Totals) -> Values:
        samples, prompt, generation, env = (int(totals[name]) for name in ("samples", *_PARTS))
        return {
            "num_samples": Count(samples),
            "num_prompt_tokens": Count(prompt),
            "num_gen_tokens": Count(generation),
            "num_env_tokens": Count(env),
            "total_num_tokens": Count(prompt + generation + env),
            "mean_prompt_length": ratio(prompt, samples),
            "min_prompt_length": extreme_count(totals["shortest_prompt"]),
            "max_prompt_length": extreme_count(totals["longest_prompt"]),
            "mean_gen_tokens_per_sample": ratio(generation, samples),
            "min_gen_tokens_per_sample": extreme_count(totals["shortest_generation"]),
            "max_gen_tokens_per_sample": extreme_count(totals["longest_generation"]),
            "mean_total_tokens_per_sample": ratio(generation + env, samples),
            "truncation_rate": ratio(totals["truncated"], totals["flagged_samples"]),
            "padding_fraction": ratio(totals["slots"] - totals["filled_slots"], totals["slots"]),
        }
