"""How well a critic's values predict the returns."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rlmetrics._families.base import Family, main_layout
from rlmetrics._families.values import Values, mean_and_std
from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.slices import Slices
from rlmetrics._inputs.tokens import read_tokens
from rlmetrics._kernels.tensors import is_finite, masked_moments
from rlmetrics._state.fields import Moments, Sum
from rlmetrics._state.layout import FieldTotals, Layout
from rlmetrics._state.measurement import Measurement

_WHY_INVALID = {"invalid_critic_tokens": "tokens have a value or a return that is NaN or infinite"}


@dataclass(frozen=True)
class CriticFamily(Family):
    name = "critic"
    why_invalid = _WHY_INVALID
    layout: ClassVar[Layout] = main_layout(
        Sum("invalid"), Moments("values"), Moments("returns"), Moments("errors")
    )
    slice_fields = ("values", "returns", "errors")
    slice_keys = ("value_mean", "return_mean", "value_explained_variance")

    def measure(
        self,
        values: Data,
        returns: Data,
        mask: Data | None = None,
        *,
        by: Any = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> Measurement:
        given = {"values": values, "returns": returns}
        tensors, selected, samples = read_tokens(given, mask, sample_mask, cu_seqlens)
        slices = Slices(by, samples)
        terms = {name: tensor.double() for name, tensor in tensors.items()}
        terms["errors"] = terms["returns"] - terms["values"]
        valid = selected & is_finite(terms["errors"])
        found = {name: masked_moments(x.flatten(), valid.flatten()) for name, x in terms.items()}
        parts = [self._main_part(found | {"invalid": (selected ^ valid).sum()}, samples.device)]
        if slices:
            per_sample = {name: samples.moments(x, valid) for name, x in terms.items()}
            parts += self._slice_parts(slices, per_sample)
        return Measurement(samples.device, parts, samples.faults)

    def values(self, totals: FieldTotals) -> Values:
        mean, std = mean_and_std(totals["returns"])
        explained = None
        # The mean of equal returns may be rounded, which leaves them a spread of that size.
        if mean is not None and std is not None and std > 1e-13 * abs(mean):
            explained = 1 - totals["errors"].item(2) / totals["returns"].item(2)
        return {
            "value_mean": mean_and_std(totals["values"])[0],
            "return_mean": mean,
            "value_explained_variance": explained,
            "invalid_critic_tokens": int(totals["invalid"]) or None,
        }
