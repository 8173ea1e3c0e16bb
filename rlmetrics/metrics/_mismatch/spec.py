"""All statistics of the gap between sampler and trainer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._diagnosis.causes.measured import UNFIT, are_unfit
from rlmetrics._diagnosis.histograms import JS_BINS
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import By, Data
from rlmetrics._inputs.slices import numbered
from rlmetrics._inputs.turns import Turns, number_turns
from rlmetrics._state.fields import LogSum, Max, Moments, Sum
from rlmetrics._state.layout import FieldTotals
from rlmetrics._state.measurement import DeviceRows, Labels, Measurement
from rlmetrics._state.table import TableName
from rlmetrics._tensors import masked_max
from rlmetrics.metrics._keys import Concern, Values
from rlmetrics.metrics._mismatch.evidence import HASHES, TOKEN_SAMPLE, keep_evidence, sample_flags
from rlmetrics.metrics._mismatch.inputs import (
    LogprobBatch,
    checked_logprobs,
    pack_places,
    read_logprobs,
)
from rlmetrics.metrics._mismatch.keys import KEYS
from rlmetrics.metrics._mismatch.sums import (
    DRAW_SUMS,
    ENTROPY,
    SLICED,
    SUMS,
    TURN_SLICES,
    MismatchSums,
    mismatch_sums,
)
from rlmetrics.metrics._mismatch.tokens import Tiles, TokenFacts
from rlmetrics.metrics._mismatch.top_tokens import TOP_SUMS, top_sums
from rlmetrics.metrics._mismatch.worst_tokens import EXCERPTS, IDS, WORST_TOKENS, label_parts
from rlmetrics.metrics._spec import BuiltinSpec, Tables, main_layout, sums

TURNS = "\0turns"  # the axis that the generation mask gives, apart from a user's own "turn"
_ALL_TURNS = Labels(tuple(range(TURN_SLICES)))


@dataclass(frozen=True)
class MismatchSpec(BuiltinSpec):
    tail_ratio: float = 0.01
    compile: bool = False
    ratio_bounds: Sequence[float] = (0.5, 2.0)

    name = "logprobs"
    layout = main_layout(
        *sums(*SUMS, *DRAW_SUMS, "lag", "lag_samples", "samples", "compared_samples"),
        *sums(*ENTROPY, "hashed_samples", "copies", *TOP_SUMS),
        Sum("js_histogram", (JS_BINS,)),
        *(Max("largest_gap"), Max("worst_sample"), Max("largest_lag")),
        Moments("gaps"),
        *(LogSum("sample_ratio"), LogSum("sample_ratio_squared")),
        *(WORST_TOKENS, EXCERPTS, TOKEN_SAMPLE, HASHES),
    )
    slice_fields = (*SLICED, *DRAW_SUMS, "lag", "lag_samples", "samples", *ENTROPY)
    keys = KEYS

    def __post_init__(self) -> None:
        self._set(tail_ratio=_validate.number("tail_ratio", self.tail_ratio, above=0, below=1))
        _validate.flag("compile", self.compile)
        self._set(ratio_bounds=_validate.ratio_bounds(self.ratio_bounds))

    def measure(
        self,
        trainer_logprobs: Data,
        sampler_logprobs: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
        prompt_mask: Data | None = None,
        policy_lag: Data | float | None = None,
        generation_mask: Data | None = None,
        by: By | None = None,
        token_ids: Data | None = None,
        trainer_entropy: Data | None = None,
        sample_ids: Data | None = None,
        sampler_top_ids: Data | None = None,
        sampler_top_logprobs: Data | None = None,
        trainer_top_logprobs: Data | None = None,
    ) -> Call:
        return read_logprobs(locals())

    def summarise(self, call: Call) -> Measurement:
        batch = checked_logprobs(call)
        samples, slices, padded = batch.samples, call.slices, batch.is_padded
        # Without an id, a sample is known by its row in its own call.
        given_ids = call.labels.get("sample_ids", call.joined.row if call.joined else None)
        ids = {} if given_ids is None else {IDS: numbered(given_ids, call.device)}
        per_sample = {"samples": samples.keep}
        if batch.lags is not None:
            per_sample |= {"lag": batch.lags.mean, "lag_samples": batch.lags.known}
        found = {name: values.sum() for name, values in per_sample.items()}
        if batch.lags is not None:
            found["largest_lag"] = masked_max(batch.lags.largest, batch.lags.known)

        parts: list[DeviceRows] = []
        if batch.mask.numel():
            turns = None
            if batch.generation_mask is not None:
                turns = number_turns(batch.generation_mask, samples)
            facts = TokenFacts(
                batch.trainer,
                batch.sampler,
                batch.mask,
                batch.entropy,
                batch.token_ids,
                None if turns is None else turns.per_token,
            )
            lag = None if batch.lags is None else batch.lags.mean.where(batch.lags.known, -1)
            tiles = Tiles(batch.mask, compiled=self.compile)
            flags = sample_flags(padded, lag, pack_places(call))
            added = mismatch_sums(
                facts,
                samples,
                tiles,
                gap_bounds=self._gap_bounds,
                with_draws=bool(slices),
                compile=self.compile,
            )
            found |= added.whole | keep_evidence(facts, samples, tiles, added, flags)
            if batch.top:
                found |= top_sums(batch.top, facts, samples)
            parts += label_parts(found["worst_tokens"], found["excerpts"], slices.axes | ids)
            per_sample |= added.per_sample
            parts.append(self._turns_part(found, added, turns, batch))
        parts.append(self._main_part(found, samples.device))
        if slices:
            parts += self._slice_parts(slices, per_sample)
        return Measurement(samples.device, parts, samples.faults)

    def concerns(self, totals: FieldTotals, values: Values) -> Iterator[Concern]:
        yield from super().concerns(totals, values)
        if are_unfit(totals):
            yield Concern("unfit top tokens", UNFIT)

    def totals(self, tables: Tables) -> FieldTotals:
        return super().totals(tables) | {"tail_ratio": self.tail_ratio}

    @property
    def _gap_bounds(self) -> tuple[float, float]:
        low, high = (math.log(bound) if bound else -math.inf for bound in self.ratio_bounds)
        return low, high

    def _turns_part(
        self,
        found: dict[str, Tensor],
        added: MismatchSums,
        turns: Turns | None,
        batch: LogprobBatch,
    ) -> DeviceRows:
        """A sample counts in each turn that it has. Its lag counts if it has a compared token."""
        name, layout = TableName(self.name, axis=TURNS), self.slice_layout
        device, keep, lags = batch.samples.device, batch.samples.keep, batch.lags
        if lags is not None:
            lags = lags._replace(known=lags.known & (added.per_sample["selected"] > 0))
        if turns is None:
            found = {field: x for field, x in found.items() if field not in ENTROPY}
            if lags is not None:
                lag = (lags.known * lags.mean).sum()
                found = found | {"lag": lag, "lag_samples": lags.known.sum()}
            return DeviceRows(name, layout, layout.pack(found, device)[None], Labels((0,)))
        has_turn = (
            turns.per_sample.maximum(keep.long())
            > torch.arange(TURN_SLICES, device=device)[:, None]
        )
        per_turn = added.per_turn | {"samples": has_turn.sum(1)}
        if lags is not None:
            known, means = has_turn & lags.known, lags.mean
            if lags.per_token is not None:
                lag, counted = lags.per_token
                turn = turns.per_token.clamp(max=TURN_SLICES - 1)
                moments = [
                    batch.samples.moments(lag, counted & (turn == t)) for t in range(TURN_SLICES)
                ]
                counts, means, _ = torch.stack(moments).unbind(-1)
                known = counts > 0
            per_turn |= {"lag": (known * means).sum(1), "lag_samples": known.sum(1)}
        rows = layout.pack(per_turn, device, (TURN_SLICES,))
        return DeviceRows(name, layout, rows, _ALL_TURNS)

    def dense_tables(self) -> dict[TableName, tuple[Labels, int]]:
        return {TableName(self.name, axis=TURNS): (_ALL_TURNS, TURN_SLICES)}
