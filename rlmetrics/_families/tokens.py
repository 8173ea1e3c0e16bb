"""Token counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rlmetrics._families.base import Family, main_layout, sums
from rlmetrics._families.values import Concern, Count, Values, extreme_count, ratio
from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.lengths import read_lengths
from rlmetrics._kernels.tensors import (
    masked_max,
    masked_min,
)
from rlmetrics._state.fields import Max, Min
from rlmetrics._state.layout import Layout, Totals
from rlmetrics._state.measurement import Measurement
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import TableName

_PARTS = ("prompt", "generation", "env")
_OVERLAPS = {
    "prompt_generation": "Pass only the prompt's part of an attention mask as `prompt_mask`.",
    "prompt_env": "Leave the environment's output out of `prompt_mask`.",
    "generation_env": "Leave the environment's output out of `generation_mask`.",
}


@dataclass(frozen=True)
class TokenFamily(Family):
    name = "tokens"
    layout: ClassVar[Layout] = main_layout(
        *sums("samples", *_PARTS, "truncated", "flagged_samples", "slots", "filled_slots"),
        *sums(*_OVERLAPS),
        *(Max("longest_prompt"), Max("longest_generation")),
        *(Min("shortest_prompt"), Min("shortest_generation")),
    )

    def measure(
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
    ) -> Measurement:
        parts = {
            "prompt": (prompt_mask, prompt_lengths),
            "generation": (generation_mask, generation_lengths),
        }
        if env_mask is not None or env_lengths is not None:
            parts["env"] = (env_mask, env_lengths)
        batch = read_lengths(parts, sample_mask, cu_seqlens)
        samples, keep = batch.samples, batch.samples.keep

        found = {**batch.totals, **batch.overlaps, "samples": batch.num_samples}
        for part in ("prompt", "generation"):
            found[f"longest_{part}"] = masked_max(batch.lengths[part], keep)
            found[f"shortest_{part}"] = masked_min(batch.lengths[part], keep)
        if truncated is not None:
            found["truncated"] = (samples.flags("truncated", truncated) & keep).sum()
            found["flagged_samples"] = found["samples"]
        if batch.slots is not None and batch.filled_slots is not None:
            found["slots"], found["filled_slots"] = batch.slots, batch.filled_slots
        return Measurement(samples.device, [self._main_part(found, samples.device)], samples.faults)

    def values(self, totals: Totals) -> Values:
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

    def concerns(self, totals: Totals, values: Values) -> Iterator[Concern]:
        for pair, remedy in _OVERLAPS.items():
            if tokens := int(totals[pair]):
                first, second = pair.split("_")
                yield Concern(
                    pair,
                    f"`{first}_mask` and `{second}_mask` overlap in {tokens:,} tokens, which are "
                    f"counted twice. {remedy}",
                )


class TokenTotals(NamedTuple):
    tokens: int
    samples: int


def count_tokens(snapshot: Snapshot) -> TokenTotals:
    if TableName(TokenFamily.name) not in snapshot.tables:
        return TokenTotals(0, 0)
    totals = snapshot.tables[TableName(TokenFamily.name)].totals()
    return TokenTotals(int(sum(totals[part] for part in _PARTS)), int(totals["samples"]))
