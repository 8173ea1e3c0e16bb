"""Statistics of the policy update."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._devices import move
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import By, Data
from rlmetrics._inputs.ragged import Ragged, Rows
from rlmetrics._inputs.rows import to_rows
from rlmetrics._inputs.tokens import TokenBatch, read_tokens
from rlmetrics._signatures import takes_arguments_of
from rlmetrics._state.fields import Max, Min, Moments
from rlmetrics._state.measurement import Measurement
from rlmetrics._tensors import (
    below,
    block_size,
    blocks,
    masked_max,
    masked_min,
    masked_moments,
    working_dtype,
    zero_unless,
)
from rlmetrics.functional._gaps import keep_valid, ratio_and_kl
from rlmetrics.metrics._keys import BAD_LOGPROB, Key
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._spec import BuiltinSpec, main_layout, sums
from rlmetrics.metrics._standalone.metric import StandaloneMetric

ClipLevel = Literal["token", "sequence"]

_PER_TOKEN = ("logprobs", "old_logprobs", "ref_logprobs", "entropy", "advantages")


@dataclass(frozen=True)
class PolicySpec(BuiltinSpec):
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_level: ClipLevel = "token"

    name = "policy"
    layout = main_layout(
        *sums("ratio_tokens", "ratio", "ppo_kl", "clip_tokens", "clipped_low", "clipped_high"),
        *sums("ref_tokens", "ref_kl", "entropy_tokens", "entropy", "invalid"),
        *(Max("largest_ratio"), Max("largest_advantage")),
        *(Min("smallest_ratio"), Min("smallest_advantage")),
        Moments("advantage"),
    )
    slice_fields = (
        *("clip_tokens", "clipped_low", "clipped_high", "ref_tokens", "ref_kl"),
        *("entropy_tokens", "entropy"),
    )
    keys = (
        Key(
            "probs_ratio",
            "the probability ratio `exp(x)`",
            lambda t: t["ratio"] / t["ratio_tokens"],
        ),
        Key("probs_ratio_min", "smallest ratio", lambda t: t["smallest_ratio"]),
        Key("probs_ratio_max", "largest ratio", lambda t: t["largest_ratio"]),
        Key(
            "ppo_kl",
            "KL to the old policy, `exp(x) - 1 - x`",
            lambda t: t["ppo_kl"] / t["ratio_tokens"],
        ),
        Key(
            "clip_fraction",
            "share of tokens clipped on either side",
            lambda t: (t["clipped_low"] + t["clipped_high"]) / t["clip_tokens"],
            per_slice=True,
        ),
        Key(
            "clip_fraction_low",
            "share with a ratio under `1 - clip_low` and a negative advantage",
            lambda t: t["clipped_low"] / t["clip_tokens"],
        ),
        Key(
            "clip_fraction_high",
            "share with a ratio over `1 + clip_high` and a positive advantage",
            lambda t: t["clipped_high"] / t["clip_tokens"],
        ),
        Key(
            "ref_kl",
            "KL to the reference policy, `exp(y) - 1 - y`",
            lambda t: t["ref_kl"] / t["ref_tokens"],
            per_slice=True,
        ),
        Key(
            "entropy",
            "mean entropy in nats, from the argument `entropy` or else from `trainer_entropy`",
            lambda t: t["entropy"] / t["entropy_tokens"],
            per_slice=True,
        ),
        Key("advantage_mean", "mean advantage", lambda t: t["advantage"].mean),
        Key(
            "advantage_std",
            "population standard deviation of the advantages",
            lambda t: t["advantage"].std,
        ),
        Key("advantage_min", "smallest advantage", lambda t: t["smallest_advantage"]),
        Key("advantage_max", "largest advantage", lambda t: t["largest_advantage"]),
        Key(
            "invalid_policy_tokens",
            "tokens with any invalid input; absent if none",
            lambda t: int(t["invalid"]) or None,
            why_invalid=f"tokens have a non-finite advantage or entropy, or {BAD_LOGPROB}",
        ),
    )

    def __post_init__(self) -> None:
        self._set(
            clip_low=_validate.number("clip_low", self.clip_low, above=0, below=1),
            clip_high=_validate.number("clip_high", self.clip_high, above=0),
        )
        _validate.choice("clip_level", self.clip_level, ("token", "sequence"))

    def measure(
        self,
        *,
        logprobs: Data | None = None,
        old_logprobs: Data | None = None,
        ref_logprobs: Data | None = None,
        advantages: Data | None = None,
        entropy: Data | None = None,
        mask: Data | None = None,
        by: By | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> Call:
        inputs = (logprobs, old_logprobs, ref_logprobs, entropy, advantages)
        given = {n: value for n, value in zip(_PER_TOKEN, inputs, strict=True) if value is not None}
        if logprobs is None and (old_logprobs is not None or ref_logprobs is not None):
            raise ValueError("`old_logprobs` and `ref_logprobs` need `logprobs` to compare with.")
        if not given.keys() - {"logprobs"}:
            raise ValueError(
                "There is nothing to record. Pass `advantages`, `entropy`, or `logprobs` with "
                "`old_logprobs` or `ref_logprobs`."
            )
        return _read(given, mask, sample_mask, cu_seqlens).read_by(by)

    def summarise(self, call: Call) -> Measurement:
        (values, selected, samples), slices = TokenBatch.of(call), call.slices
        if "advantages" in call.columns:
            per_token = samples.per_token(call.column("advantages"))
            values["advantages"] = per_token.expand(selected.shape)
        if self.clip_level == "sequence" and values.keys() >= {"old_logprobs", "advantages"}:
            gap, valid = _gap(values["logprobs"], values["old_logprobs"], selected)
            mean_gap = samples.total(gap) / samples.total(valid).clamp(min=1)
            values["clipped_gap"] = samples.per_token(mean_gap).expand(selected.shape)

        parts, per_sample = [], dict[str, Tensor]()
        # In blocks, because the temporaries take about a hundred bytes per token.
        for at in blocks(selected.shape, block_size(samples.device)):
            found, terms = self._block({name: x[at] for name, x in values.items()}, selected[at])
            for name, term in terms.items():
                if slices and name in self.slice_fields:
                    term = samples.total(term, at)
                    per_sample[name] = term + per_sample.get(name, 0)
                found[name] = term.sum(dtype=torch.float64)
            parts.append(self._main_part(found, samples.device))
        parts = parts or [self._main_part({}, samples.device)]
        if per_sample:
            parts += self._slice_parts(slices, per_sample)
        return Measurement(samples.device, parts, samples.faults)

    def _block(
        self, values: dict[str, Tensor], selected: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the fields that are no sums, and the per-token terms of those that are.

        Masks are floats of 0 or 1, since a CPU's kernels on bools are several times slower.
        """
        found: dict[str, Tensor] = {}
        terms: dict[str, Tensor] = {}
        valid: dict[str, Tensor] = {}
        selected = selected.view(torch.uint8).float()
        if "advantages" in values:
            advantage, valid["advantages"] = _finite(values["advantages"], selected)
            flat, mask = advantage.flatten().double(), valid["advantages"].flatten() > 0
            found["advantage"] = masked_moments(flat, mask)
            found["largest_advantage"] = masked_max(flat, mask)
            found["smallest_advantage"] = masked_min(flat, mask)
        if "old_logprobs" in values:
            gap, known = _gap(values["logprobs"], values["old_logprobs"], selected)
            (ratio, kl), valid["old_logprobs"] = ratio_and_kl(gap), known
            terms |= {"ratio_tokens": known, "ratio": ratio.mul_(known), "ppo_kl": kl}
            flat, mask = ratio.double(), known > 0
            found["largest_ratio"] = masked_max(flat, mask)
            found["smallest_ratio"] = masked_min(flat, mask)
            if "advantages" in values:
                clipped = values.get("clipped_gap", gap)
                terms |= self._clipping(clipped, advantage, known * valid["advantages"])
        if "ref_logprobs" in values:
            gap, valid["ref_logprobs"] = _gap(values["ref_logprobs"], values["logprobs"], selected)
            terms |= {"ref_tokens": valid["ref_logprobs"], "ref_kl": ratio_and_kl(gap)[1]}
        if "entropy" in values:
            terms["entropy"], valid["entropy"] = _finite(values["entropy"], selected)
            terms["entropy_tokens"] = valid["entropy"]
        terms["invalid"] = selected - functools.reduce(torch.mul, valid.values())
        return found, terms

    def _clipping(self, gap: Tensor, advantage: Tensor, mask: Tensor) -> dict[str, Tensor]:
        # A clip binds only where the advantage would push the ratio further out.
        is_low = below(gap, math.log1p(-self.clip_low)) * below(advantage, 0)
        is_high = below(-gap, -math.log1p(self.clip_high)) * below(-advantage, 0)
        return {"clip_tokens": mask, "clipped_low": is_low * mask, "clipped_high": is_high * mask}


def _finite(values: Tensor, selected: Tensor) -> tuple[Tensor, Tensor]:
    """Zero the values outside the finite selected ones, and return those ones' mask too."""
    values = values.to(working_dtype(values)) if values.is_floating_point() else values.double()
    valid = below(values.abs(), math.inf).mul_(selected)
    return zero_unless(valid, values), valid


def _gap(first: Tensor, second: Tensor, selected: Tensor) -> tuple[Tensor, Tensor]:
    """The gap is 0 outside the valid tokens, and so is each KL term."""
    first, second, valid = keep_valid(first, second, selected)
    return first.sub_(second), valid


def _read(given: Mapping[str, Any], mask: Any, sample_mask: Any, cu_seqlens: Any) -> Call:
    """Read the inputs. `advantages` may be one per token, or one per sample."""
    if "advantages" not in given:
        return read_tokens(given, mask, sample_mask, cu_seqlens)
    others = {name: value for name, value in given.items() if name != "advantages"}
    rows = to_rows("advantages", given["advantages"], may_miss_rows=True)
    per_token = {**given, "advantages": rows}
    advantages = _flat_or_column(rows)
    if advantages is None:
        return read_tokens(per_token, mask, sample_mask, cu_seqlens)
    if not others and mask is None:
        if cu_seqlens is None:  # nothing tells the lengths, so each sample counts once
            per_token = {"advantages": advantages.reshape(-1, 1)}
        return read_tokens(per_token, mask, sample_mask, cu_seqlens)

    call = read_tokens(others, mask, sample_mask, cu_seqlens, [advantages])
    came_as_one_row = cu_seqlens is not None or call.count == 1
    fills_row = next(iter(call.tokens.values())).shape == (1, *advantages.shape)
    if came_as_one_row and fills_row and len(advantages) != call.count:
        return read_tokens(per_token, mask, sample_mask, cu_seqlens)
    call.read_column("advantages", advantages.flatten())
    return call


def _flat_or_column(rows: Rows) -> Tensor | None:
    """Return values that have the shape `[n]` or `[n, 1]`, and so may be one per sample."""
    if not isinstance(rows, Ragged):
        return rows if rows.ndim == 1 or rows.shape[1:] == (1,) else None
    if rows.longest != 1 or not rows.or_missing(rows.lengths == 1).all():
        return None
    if rows.missing is None:
        return rows.stacked()
    return rows.scatter(move(~rows.missing[:, None], rows.values.device))


class PolicyStats(StandaloneMetric):
    """Probability ratio, clipping, KL to the old and the reference policy, entropy and advantages.

    All are weighted by tokens. Each key appears when its inputs do.

    Args:
        clip_low: The loss clips the ratio below `1 - clip_low`.
        clip_high: The loss clips the ratio above `1 + clip_high`.
        clip_level: `"sequence"` for GSPO, which clips all of a sample's tokens or none, by
            `exp(mean log-ratio)`. It changes the three `clip_fraction` keys.

    >>> stats = PolicyStats()
    >>> stats.update(logprobs=[[-1.0, -1.0]], old_logprobs=[[-1.0, -2.0]], advantages=[1.0])
    >>> float(stats.compute()["clip_fraction"])
    0.5
    """

    def __init__(
        self,
        clip_low: float = PolicySpec.clip_low,
        clip_high: float = PolicySpec.clip_high,
        *,
        clip_level: ClipLevel = PolicySpec.clip_level,
        max_slices: int = CardinalityLimiter.max_slices,
        **kwargs: Any,
    ) -> None:
        metric = PolicySpec(clip_low, clip_high, clip_level)
        # The settings name the state, and the default keeps the name that earlier releases stored.
        settings = metric.clip_low, metric.clip_high, *[clip_level] * (clip_level != "token")
        super().__init__(metric, *settings, max_slices=max_slices, **kwargs)
        self.clip_low, self.clip_high = metric.clip_low, metric.clip_high
        self.clip_level = clip_level

    @takes_arguments_of(PolicySpec.measure)
    def update(self, **arguments: Any) -> None:
        """Add `[batch, length]` values. `advantages` may also be `[batch]` or `[batch, 1]`."""
        super().update(**arguments)
