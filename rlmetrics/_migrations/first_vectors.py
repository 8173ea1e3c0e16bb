"""Reads the state vectors of release 0.1.0. What is listed here is that format, and never changes.

Such a vector holds arrays, sums, refused calls per argument, maxima, negated minima, and triples
of moments, in that order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rlmetrics._state.fields import Array, Max, Min, Moments, Sum
from rlmetrics._state.layout import FieldTotals, Layout


class _Format(NamedTuple):
    sums: str = ""
    faults: str = ""  # the arguments whose refused calls are counted
    maxima: str = ""
    minima: str = ""
    moments: str = ""
    arrays: tuple[tuple[str, int], ...] = ()

    def layout(self) -> Layout:
        return Layout(
            *(Sum(name, (size,)) for name, size in self.arrays),
            *map(Sum, self.sums.split()),
            *(Sum(f"fault {name}") for name in self.faults.split()),
            *map(Max, self.maxima.split()),
            *map(Min, self.minima.split()),
            *map(Moments, self.moments.split()),
        )


_FORMATS = {
    "tokens": _Format(
        "samples prompt generation env truncated flagged_samples slots filled_slots",
        "prompt_mask prompt_lengths generation_mask generation_lengths env_mask env_lengths "
        "truncated sample_mask cu_seqlens",
        "longest_prompt longest_generation",
        "shortest_prompt shortest_generation",
    ),
    "js": _Format(
        "selected tokens js weighted_js ratio",
        "trainer_logprobs sampler_logprobs mask sample_mask cu_seqlens",
    ),
    "logprobs": _Format(
        "selected sampler_logprob abs_gap js weighted_js policy_kl chi_square ratio ratio_squared "
        "rare unlikely kl_rare kl_mid kl_likely abs_prob_gap pp qq pq gap tokens p q mult_error "
        "pairs prob_gap_in_place prob_gap_if_late prob_gap_if_early sum_s sum_d sum_ss sum_dd "
        "sum_sd lag lag_samples",
        "trainer_logprobs sampler_logprobs mask sample_mask cu_seqlens prompt_mask policy_lag",
        "largest_gap worst_sample largest_lag",
        arrays=(("js_histogram", 660), ("gap_table", 130), ("gaps_by_padding", 260)),
    ),
    "logits": _Format(
        "selected tokens finite_tokens js kl agreements",
        "mask sample_mask cu_seqlens",
        "largest_js largest_kl",
    ),
    "policy": _Format(
        "ratio_tokens ratio ppo_kl clip_tokens clipped_low clipped_high ref_tokens ref_kl "
        "entropy_tokens entropy invalid",
        "logprobs old_logprobs ref_logprobs entropy advantages mask sample_mask cu_seqlens",
        "largest_ratio largest_advantage",
        "smallest_ratio smallest_advantage",
        "advantage",
    ),
    "rewards": _Format(
        "samples flat_groups group_std", "sample_mask", "largest", "smallest", "reward"
    ),
    "gradients": _Format(arrays=(("slots", 96),)),
    "step_time": _Format(faults="seconds", arrays=(("seconds_and_steps", 2),)),
    "throughput": _Format("num_tokens seconds other_ranks", "num_tokens seconds"),
}


def read_first_vector(
    metric: str, vector: Array, pass_k: Sequence[int]
) -> tuple[FieldTotals, list[str]] | None:
    """Return today's fields and the refused arguments, or `None` if this is no such vector."""
    known = _FORMATS.get(metric)
    if known is None:
        return None
    if metric == "rewards":  # it had an entry for every k up to the largest
        size = max(pass_k, default=1)
        known = known._replace(arrays=(("passes_by_k", size), ("groups_by_k", size)))
    layout = known.layout()
    if len(vector) != layout.size or vector[0] < 0:
        return None
    fields: FieldTotals = layout.read(vector) | {"calls": 1}
    if metric == "rewards":
        places = [k - 1 for k in pass_k]
        fields["groups"] = fields["groups_by_k"][0]
        fields["pass_chances"] = fields["passes_by_k"][places]
        fields["large_groups"] = fields["groups_by_k"][places]
    fields["ranks"] = fields.get("other_ranks", 0) + 1
    return fields, [name for name in known.faults.split() if fields[f"fault {name}"]]
