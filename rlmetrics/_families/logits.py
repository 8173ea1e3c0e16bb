"""Divergence over the whole vocabulary."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from rlmetrics._families.base import Family, main_layout, sums
from rlmetrics._families.values import Count, Values, extreme, ratio
from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.logits import read_logits
from rlmetrics._inputs.slices import Slices
from rlmetrics._kernels.tensors import is_finite, masked_max
from rlmetrics._state.fields import Max
from rlmetrics._state.layout import FieldTotals, Layout
from rlmetrics._state.measurement import Measurement

_WHY_INVALID = {"invalid_logit_tokens": "tokens have logits that hold NaN or +inf, or are all -inf"}


@dataclass(frozen=True)
class LogitFamily(Family):
    name = "logits"
    why_invalid = _WHY_INVALID
    layout: ClassVar[Layout] = main_layout(
        *sums("selected", "tokens", "finite_tokens", "js", "kl", "agreements"),
        *(Max("largest_js"), Max("largest_kl")),
    )
    slice_fields = ("tokens", "finite_tokens", "js", "kl", "agreements")
    slice_keys = ("logit_js_mean", "logit_kl_mean", "top1_agreement")

    def measure(
        self,
        trainer_logits: Data,
        sampler_logits: Data,
        mask: Data | None = None,
        *,
        by: Any = None,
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
        if slices := Slices(by, samples):
            parts += self._slice_parts(slices, {n: samples.total(x) for n, x in terms.items()})
        return Measurement(samples.device, parts, samples.faults)

    def values(self, totals: FieldTotals) -> Values:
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
