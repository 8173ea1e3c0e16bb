"""Token counts."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._devices import move
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import By, Data
from rlmetrics._inputs.lengths import count_lengths, read_lengths
from rlmetrics._inputs.turns import count_turns
from rlmetrics._state.fields import Array, Max, Min
from rlmetrics._state.layout import FieldTotals
from rlmetrics._state.measurement import DeviceRows, Measurement
from rlmetrics._state.sketch import COUNT, Sketch
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import TableName
from rlmetrics.metrics._keys import Concern, Count, Key, Values, evaluate
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._spec import SKETCH, BuiltinSpec, main_layout, sums
from rlmetrics.metrics._standalone.metric import StandaloneMetric
from rlmetrics.metrics._values import MetricValues

Stage = Literal["generated", "trained"]

_PARTS = ("prompt", "generation", "env")
_OVERLAPS = {
    "prompt_generation": "Pass only the prompt's part of an attention mask as `prompt_mask`.",
    "prompt_env": "Leave the environment's output out of `prompt_mask`.",
    "generation_env": "Leave the environment's output out of `generation_mask`.",
}
_COUNTS = (
    *("samples", *_PARTS, "truncated", "flagged_samples", "slots", "filled_slots"),
    *("turns", "samples_with_turns", *_OVERLAPS),
)


class _LengthSketch(Sketch):
    """A sketch of whole numbers, which finds their buckets by one search."""

    def items(self, values: Tensor) -> Tensor:
        smallest = move(torch.from_numpy(self._smallest), values.device)
        return torch.bucketize(values, smallest, right=True)

    @functools.cached_property
    def _smallest(self) -> Array:
        """The smallest number in or above each bucket after that of 0."""
        low, high = np.zeros(self.size - 1, np.int64), np.full(self.size - 1, 2**53)
        while (high - low > 1).any():
            middle = (low + high) // 2
            is_in = super().items(torch.from_numpy(middle)).numpy() >= np.arange(1, self.size)
            low, high = np.where(is_in, low, middle), np.where(is_in, middle, high)
        return high


def _length_quantile(totals: FieldTotals, percent: int) -> float | None:
    estimate = TokenSpec.sketch.quantile(totals[SKETCH], Fraction(percent, 100), totals["samples"])
    low, high = totals["shortest_generation"], totals["longest_generation"]
    return None if estimate is None else float(min(max(estimate, low), high))


@dataclass(frozen=True)
class TokenSpec(BuiltinSpec):
    """The counts of what was generated: samples, tokens, lengths, padding and turns."""

    name = "tokens"
    layout = main_layout(
        *sums(*_COUNTS),
        *(Max("longest_prompt"), Max("longest_generation"), Max("most_turns")),
        *(Min("shortest_prompt"), Min("shortest_generation")),
    )
    sketch: ClassVar[Sketch] = _LengthSketch(whole=True)  # of the generations' lengths
    slice_fields = (
        *("samples", *_PARTS, "truncated", "flagged_samples", "turns", "samples_with_turns"),
    )
    keys = (
        Key("num_samples", "number of samples", lambda t: Count(t["samples"]), per_slice=True),
        Key("num_prompt_tokens", "prompt tokens", lambda t: Count(t["prompt"])),
        Key("num_gen_tokens", "generated tokens", lambda t: Count(t["generation"]), per_slice=True),
        Key("num_env_tokens", "tokens of tools or the environment", lambda t: Count(t["env"])),
        Key(
            "total_num_tokens",
            "prompt, generated and env tokens, without padding",
            lambda t: Count(t["prompt"] + t["generation"] + t["env"]),
            per_slice=True,
        ),
        Key(
            "mean_prompt_length",
            "prompt tokens per sample",
            lambda t: t["prompt"] / t["samples"],
            per_slice=True,
        ),
        Key("min_prompt_length", "shortest prompt", lambda t: int(t["shortest_prompt"])),
        Key("max_prompt_length", "longest prompt", lambda t: int(t["longest_prompt"])),
        Key(
            "mean_gen_tokens_per_sample",
            "generated tokens per sample",
            lambda t: t["generation"] / t["samples"],
            per_slice=True,
        ),
        Key(
            "min_gen_tokens_per_sample",
            "shortest generation",
            lambda t: int(t["shortest_generation"]),
        ),
        Key(
            "max_gen_tokens_per_sample",
            "longest generation",
            lambda t: int(t["longest_generation"]),
        ),
        Key(
            "p50_gen_tokens_per_sample",
            "median generation, within 1%",
            lambda t: _length_quantile(t, 50),
        ),
        Key(
            "p95_gen_tokens_per_sample",
            "95th percentile of the generations, within 1%",
            lambda t: _length_quantile(t, 95),
        ),
        Key(
            "mean_total_tokens_per_sample",
            "generated and env tokens per sample, without the prompt",
            lambda t: (t["generation"] + t["env"]) / t["samples"],
        ),
        Key(
            "truncation_rate",
            "share of samples with `truncated` set, where it was given",
            lambda t: t["truncated"] / t["flagged_samples"],
            per_slice=True,
        ),
        Key(
            "padding_fraction",
            "share of the given masks' slots that hold no token",
            lambda t: (t["slots"] - t["filled_slots"]) / t["slots"],
        ),
        Key(
            "mean_turns",
            "[turns](dashboards.md#turns) per sample, where a generation mask was given",
            lambda t: t["turns"] / t["samples_with_turns"],
            per_slice=True,
        ),
        Key("max_turns", "most turns in a sample", lambda t: int(t["most_turns"])),
    )

    def measure(self, **arguments: Any) -> Call:
        return _read(**arguments)

    def summarise(self, call: Call) -> Measurement:
        batch, slices = count_lengths(call), call.slices
        samples, keep = batch.samples, batch.samples.keep
        per_sample = {"samples": keep, **batch.lengths}
        totals = {"samples": batch.num_samples, **batch.totals, **batch.overlaps}
        if batch.truncated is not None:
            truncated = batch.truncated & keep
            per_sample |= {"truncated": truncated, "flagged_samples": keep}
            totals |= {"truncated": truncated.sum(), "flagged_samples": batch.num_samples}
        if batch.generation_mask is not None:
            turns = count_turns(batch.generation_mask, samples)
            per_sample |= {"turns": turns, "samples_with_turns": keep}
            totals |= {"turns": turns.sum(), "samples_with_turns": batch.num_samples}
        if batch.slots is not None and batch.filled_slots is not None:
            totals |= {"slots": batch.slots, "filled_slots": batch.filled_slots}
        buckets = self.sketch.counts(batch.lengths["generation"], keep)
        parts = [
            DeviceRows(self.main_table, self.layout, self._main_row(totals, per_sample)[None]),
            DeviceRows(TableName(self.name, SKETCH), COUNT, buckets),
        ]
        if slices:
            parts += self._slice_parts(slices, per_sample)
        return Measurement(samples.device, parts, samples.faults)

    def _main_row(self, totals: dict[str, Tensor], per_sample: dict[str, Tensor]) -> Tensor:
        """The main fields. Where `Layout.pack` converts each, this converts all by one operator."""
        keep, prompt, generation = (per_sample[n] for n in ("samples", "prompt", "generation"))
        zero, one = torch.arange(2, device=keep.device).unbind()
        counts = torch.stack([one, *(totals.get(name, zero) for name in _COUNTS)]).double()
        extremes = self.layout.empty(keep.device)[len(counts) :]
        if len(keep):
            # They are in the order of the fields, and a minimum is stored negated.
            turns = per_sample.get("turns", prompt)
            candidates = torch.stack([prompt, generation, turns, -prompt, -generation])
            extremes = candidates.where(keep, extremes[:, None]).amax(1)
            if "turns" not in per_sample:
                extremes[2].fill_(Max.empty)
        return torch.cat([counts, extremes])

    def concerns(self, totals: FieldTotals, values: Values) -> Iterator[Concern]:
        for pair, remedy in _OVERLAPS.items():
            if tokens := int(totals[pair]):
                first, second = pair.split("_")
                yield Concern(
                    pair,
                    f"`{first}_mask` and `{second}_mask` overlap in {tokens:,} tokens, which are "
                    f"counted twice. {remedy}",
                )


@dataclass(frozen=True)
class TrainedSpec(BuiltinSpec):
    """What one pass trained on. It takes the arguments of `TokenSpec`, and counts apart."""

    name = "trained"
    layout = main_layout(*sums("samples", "tokens"))
    slice_fields = ("samples", "tokens")
    keys = (
        Key(
            "num_trained_samples",
            'samples recorded with `stage="trained"`',
            lambda t: Count(t["samples"]),
            per_slice=True,
        ),
        Key(
            "num_trained_tokens",
            "prompt, generated and env tokens of the trained samples",
            lambda t: Count(t["tokens"]),
            per_slice=True,
        ),
    )

    def measure(self, **arguments: Any) -> Call:
        return _read(**arguments)

    def summarise(self, call: Call) -> Measurement:
        batch = count_lengths(call)
        samples, slices = batch.samples, call.slices
        tokens = functools.reduce(torch.add, batch.lengths.values())
        found = {"samples": batch.num_samples, "tokens": tokens.sum()}
        parts = [self._main_part(found, samples.device)]
        if slices:
            parts += self._slice_parts(slices, {"samples": samples.keep, "tokens": tokens})
        return Measurement(samples.device, parts, samples.faults)


# It needs both stages, and so reads their values.
TRAINED_FRACTION = Key(
    "trained_fraction",
    "`num_trained_tokens / total_num_tokens`; above 1 with reuse",
    lambda values: (
        values["num_trained_tokens"] / values.get("total_num_tokens", 0)
        if "num_trained_tokens" in values
        else None
    ),
)


def trained_fraction(values: Values) -> Values:
    return evaluate([TRAINED_FRACTION], values)


def check_stage(stage: Any) -> str:
    return _validate.choice("stage", stage, get_args(Stage))


def _read(
    *,
    prompt_mask: Data | None = None,
    prompt_lengths: Data | None = None,
    generation_mask: Data | None = None,
    generation_lengths: Data | None = None,
    env_mask: Data | None = None,
    env_lengths: Data | None = None,
    sample_mask: Data | None = None,
    cu_seqlens: Data | None = None,
    truncated: Data | None = None,
    by: By | None = None,
) -> Call:
    parts = {
        "prompt": (prompt_mask, prompt_lengths),
        "generation": (generation_mask, generation_lengths),
    }
    if env_mask is not None or env_lengths is not None:
        parts["env"] = (env_mask, env_lengths)
    return read_lengths(parts, truncated, sample_mask, cu_seqlens).read_by(by)


class TokenTotals(NamedTuple):
    tokens: int
    samples: int


def count_tokens(snapshot: Snapshot) -> TokenTotals:
    if TableName(TokenSpec.name) not in snapshot.tables:
        return TokenTotals(0, 0)
    totals = snapshot.tables[TableName(TokenSpec.name)].totals()
    return TokenTotals(int(sum(totals[part] for part in _PARTS)), int(totals["samples"]))


def count_trained_tokens(snapshot: Snapshot) -> int | None:
    table = snapshot.tables.get(TableName(TrainedSpec.name))
    return None if table is None else int(table.totals()["tokens"])


_STAGES = {"generated": TokenSpec(), "trained": TrainedSpec()}


class TokenCounts(StandaloneMetric):
    """Exact counts of prompt, generated and environment tokens, without padding.

    >>> counts = TokenCounts()
    >>> counts.update(prompt_lengths=[3, 3], generation_mask=[[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> values = counts.compute()
    >>> int(values["num_gen_tokens"]), int(values["total_num_tokens"])
    (5, 11)
    """

    _other_metrics = (TrainedSpec(),)

    def __init__(self, *, max_slices: int = CardinalityLimiter.max_slices, **kwargs: Any) -> None:
        super().__init__(TokenSpec(), max_slices=max_slices, **kwargs)

    def _values(self, found: MetricValues) -> Values:
        values = found.values()
        return values | trained_fraction(values)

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
        by: By | None = None,
        stage: Stage = "generated",
    ) -> None:
        """Count a batch. Give each part as a `[batch, length]` mask or as `[batch]` lengths.

        Prompt and generation are required. `env` is tool or environment output, which
        `generation_mask` must leave out. `truncated` flags the samples that hit the length limit.
        `stage="trained"` counts what one pass trained on, apart from what was generated.
        """
        self._record(
            _STAGES[check_stage(stage)],
            prompt_mask=prompt_mask,
            prompt_lengths=prompt_lengths,
            generation_mask=generation_mask,
            generation_lengths=generation_lengths,
            env_mask=env_mask,
            env_lengths=env_lengths,
            truncated=truncated,
            sample_mask=sample_mask,
            cu_seqlens=cu_seqlens,
            by=by,
        )
