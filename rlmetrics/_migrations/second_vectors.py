"""The fields in the second release's state vectors, which did not name them. This never changes."""

from rlmetrics._state.fields import Sum
from rlmetrics._state.layout import Layout
from rlmetrics._state.table import TableName

SECOND_FORMAT = -2.0

# Releases 0.2.0 and 0.3.0 kept this table for the diagnosis of a state that they had loaded from
# 0.1.0, and saved it again. No key reads it, so it is left out.
DROPPED_TABLE = TableName("logprobs", "first release")
_DROPPED_LAYOUT = Layout(Sum("counts and sums", (399,)))

# Each metric's main fields in their order. Those with a star are a slice's fields too.
_FIELDS = {
    "tokens": "calls *samples *prompt *generation *env *truncated *flagged_samples slots "
    "filled_slots *turns *samples_with_turns prompt_generation prompt_env generation_env "
    "longest_prompt longest_generation most_turns shortest_prompt shortest_generation",
    "trained": "calls *samples *tokens",
    "logprobs": "calls *tokens *js *gen_kl *abs_gap *doubt mult_error selected sampler_logprob "
    "weighted_js policy_kl chi_square outside ratio ratio_squared rare unlikely kl_rare kl_mid "
    "kl_likely abs_prob_gap pp qq pq gap p q *excess *excess_squared *entropy *lag *lag_samples "
    "*samples compared_samples js_histogram largest_gap worst_sample largest_lag gaps sample_ratio "
    "sample_ratio_squared worst_tokens excerpts token_sample",
    "js": "calls selected tokens js weighted_js ratio",
    "logits": "calls selected *tokens *finite_tokens *js *kl *agreements largest_js largest_kl",
    "policy": "calls ratio_tokens ratio ppo_kl *clip_tokens *clipped_low *clipped_high *ref_tokens "
    "*ref_kl *entropy_tokens *entropy invalid largest_ratio largest_advantage smallest_ratio "
    "smallest_advantage advantage",
    "rewards": "calls samples *groups *flat_groups group_std judged_groups passing_groups "
    "failing_groups *pass_chances *large_groups largest smallest *reward",
    "critic": "calls invalid *values *returns *errors",
    "gradients": "calls slots",
    "own": "calls *total *invalid *weighted *largest *smallest *moments",
    "step_time": "calls seconds_and_steps",
    "throughput": "calls num_tokens seconds ranks",
}
_OPEN_GROUP = "*passes *largest *smallest *reward"
_UNCHANGED_PARTS = ("sketch", "too many groups")


def second_layout(name: TableName, today: Layout | None) -> Layout | None:
    """Return the layout that a table had then, or `None` if there was no such table."""
    if name == DROPPED_TABLE:
        return _DROPPED_LAYOUT
    metric = name.metric.partition(":")[0]
    if today is None or metric in ("cuts", "worst") or name.part in _UNCHANGED_PARTS:
        return today
    if metric not in _FIELDS or (name.part not in ("", "groups") and metric != "own"):
        return None
    listed = (_OPEN_GROUP if name.part == "groups" else _FIELDS[metric]).split()
    fields = {field.name: field for field in today.fields}
    return Layout(*(fields[n.lstrip("*")] for n in listed if n[0] == "*" or not name.axis))
