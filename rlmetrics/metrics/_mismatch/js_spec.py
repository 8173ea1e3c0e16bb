"""The Jensen-Shannon divergence between sampler and trainer, on its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from rlmetrics import _validate
from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.tokens import TokenBatch, read_tokens
from rlmetrics._state.measurement import Measurement
from rlmetrics._tensors import block_size, blocks
from rlmetrics.functional._gaps import gap_terms, keep_valid
from rlmetrics.metrics._keys import BAD_LOGPROB, Key
from rlmetrics.metrics._spec import BuiltinSpec, main_layout, sums

_SUMS = ("selected", "tokens", "js", "weighted_js", "ratio")
# The mismatch has the same fields, and these keys too.
JS_ERROR = Key(
    "js_divergence_error", "`log cosh(d/2)`", lambda t: t["js"] / t["tokens"], per_slice=True
)
JS_BOUNDED = Key(
    "js_divergence_bounded",
    "`sum(w g) / sum(w)`, with `w = (1 + r)/2` and `g = (d/2) tanh(d/2) - log cosh(d/2)`",
    lambda t: min(t["weighted_js"] / ((t["tokens"] + t["ratio"]) / 2), math.log(2)),
)
INVALID_LOGPROBS = Key(
    "invalid_logprob_tokens",
    "invalid tokens under the mask",
    lambda t: int(t["selected"] - t["tokens"]),
    why_invalid=f"tokens have {BAD_LOGPROB}",
)


@dataclass(frozen=True)
class JSSpec(BuiltinSpec):
    estimator: Literal["logcosh", "bounded"] = "logcosh"

    name = "js"
    layout = main_layout(*sums(*_SUMS))
    slice_fields = ()

    def __post_init__(self) -> None:
        _validate.choice("estimator", self.estimator, ("logcosh", "bounded"))

    @cached_property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        return JS_ERROR if self.estimator == "logcosh" else JS_BOUNDED, INVALID_LOGPROBS

    def measure(
        self,
        trainer_logprobs: Data,
        sampler_logprobs: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> Measurement:
        logprobs = {"trainer_logprobs": trainer_logprobs, "sampler_logprobs": sampler_logprobs}
        values, selected, samples = TokenBatch.of(
            read_tokens(logprobs, mask, sample_mask, cu_seqlens)
        )
        trainer, sampler = values.values()
        added = torch.zeros(len(_SUMS), dtype=torch.float64, device=samples.device)
        for at in blocks(selected.shape, block_size(samples.device)):
            first, second, valid = keep_valid(trainer[at], sampler[at], selected[at])
            terms = gap_terms(first - second)
            parts = (selected[at], valid, terms.js, terms.weighted_js, terms.ratio * valid)
            added += torch.stack([part.sum(dtype=valid.dtype) for part in parts])
        part = self._main_part(dict(zip(_SUMS, added, strict=True)), samples.device)
        return Measurement(samples.device, [part], samples.faults)
