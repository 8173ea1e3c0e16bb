"""Both sides' log-probs, with the generation mask and the lag that may come beside them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.masks import has_padded_prompt, read_prompt_mask
from rlmetrics._inputs.ragged import Ragged, Rows
from rlmetrics._inputs.rows import to_rows
from rlmetrics._inputs.samples import Samples
from rlmetrics._inputs.tokens import read_tokens
from rlmetrics._inputs.top_tokens import TOP_ARGUMENTS, TopRows, read_top
from rlmetrics._inputs.turns import OneTurn
from rlmetrics.metrics._mismatch.top_tokens import TopTokens


class Lags(NamedTuple):
    """One entry per sample. `mean` is 0 and `largest` is -inf where the lag is not known.

    `per_token` has the lags and which of them count, if they came that way.
    """

    known: Tensor
    mean: Tensor
    largest: Tensor
    per_token: tuple[Tensor, Tensor] | None = None


class LogprobBatch(NamedTuple):
    """A call's log-probs and what came beside them, once their values are checked."""

    trainer: Tensor
    sampler: Tensor
    mask: Tensor
    generation_mask: Tensor | None  # `None` if every sample is one turn
    lags: Lags | None
    token_ids: Tensor | None
    entropy: Tensor | None
    samples: Samples
    top: TopTokens | None
    is_padded: Tensor | None  # for each sample, whether its prompt is


def read_logprobs(arguments: Mapping[str, Any]) -> Call:
    """Read the arguments of `MismatchSpec.measure`."""
    given = {name: arguments[name] for name in ("trainer_logprobs", "sampler_logprobs")}
    given |= {n: arguments[n] for n in ("token_ids", "trainer_entropy") if arguments[n] is not None}
    tops = _read_tops(arguments)
    given |= {name: rows.numbers for name, rows in tops.items()}
    mask, generation_mask = arguments["mask"], arguments["generation_mask"]
    has_turns = not isinstance(generation_mask, OneTurn)
    if has_turns and generation_mask is not None:
        if mask is None:
            mask = generation_mask
        elif generation_mask is not mask:
            given["generation_mask"] = generation_mask
    lag, prompt_mask = _lag_rows(arguments["policy_lag"]), arguments["prompt_mask"]
    if isinstance(lag, Ragged) or (lag is not None and lag.ndim > 1):
        given["policy_lag"], lag = lag, None
    call = read_tokens(
        given, mask, arguments["sample_mask"], arguments["cu_seqlens"], [lag, prompt_mask]
    )

    call.options["has_turns"] = has_turns and mask is not None
    if lag is not None:
        fills_row = (1, *lag.shape) == call.tokens["trainer_logprobs"].shape
        if (call.is_pack or call.count == 1) and fills_row and len(lag) != call.count:
            call.tokens["policy_lag"] = move(lag[None], call.device)
        else:
            call.read_column("policy_lag", lag.expand(call.count) if lag.ndim == 0 else lag)
    if tops:
        call.unjoined["top"] = tops
    call.read_by(arguments["by"])
    if prompt_mask is not None:
        read_prompt_mask(prompt_mask, call)
    call.read_labels("sample_ids", arguments["sample_ids"])
    return call


def checked_logprobs(call: Call) -> LogprobBatch:
    """Check the values of a call from `read_logprobs`."""
    samples, values, mask = call.samples, call.tokens, call.mask()
    generated = call.mask("generation_mask") if "generation_mask" in values else None
    is_padded, lag = has_padded_prompt(call), None
    if "policy_lag" in values:
        lag = values["policy_lag"].double()
        samples.refuse_tokens("policy_lag", _is_bad_lag(lag) & mask)
    elif "policy_lag" in call.columns:
        lag = call.column("policy_lag").double()
        samples.require("policy_lag", ~_is_bad_lag(lag))
    samples.drop_refused()

    selected = samples.select(mask)
    if generated is not None:
        generated = samples.select(generated)
    elif call.options["has_turns"]:
        generated = selected
    lags = None if lag is None else _lags(lag, selected, samples)
    tops = call.unjoined.get("top", {})
    top_ids, sampled, scored = ((tops[n], values[n]) if n in tops else None for n in TOP_ARGUMENTS)
    return LogprobBatch(
        values["trainer_logprobs"],
        values["sampler_logprobs"],
        selected,
        generated,
        lags,
        values.get("token_ids"),
        values.get("trainer_entropy"),
        samples,
        TopTokens(top_ids, sampled, scored) if sampled else None,
        is_padded,
    )


def pack_places(call: Call) -> Tensor | None:
    """For each sample of a pack: 1 if it is the first, 2 if it follows, and 0 if it is alone."""
    if call.is_pack and call.joined:
        return (call.joined.row + 1).clamp_(max=2) * (call.joined.size > 1)
    if call.is_pack and call.count > 1:
        return torch.arange(1, call.count + 1, device=call.device).clamp_(max=2)
    return None


def _read_tops(arguments: Mapping[str, Any]) -> dict[str, TopRows]:
    tops = {n: read_top(n, arguments[n]) for n in TOP_ARGUMENTS if arguments[n] is not None}
    if tops and "sampler_top_logprobs" not in tops:
        raise ValueError(f"`{next(iter(tops))}` needs `sampler_top_logprobs` beside it.")
    sizes = {name: rows.values.shape[1] for name, rows in tops.items() if len(rows.values)}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"The likeliest tokens must have one k, but they have {sizes}.")
    return tops


def _lag_rows(policy_lag: Any) -> Rows | None:
    if policy_lag is None:
        return None
    rows = to_rows("policy_lag", policy_lag, may_miss_rows=True)
    if isinstance(rows, Ragged) and not len(rows.lengths):
        return to_tensor("policy_lag", [])
    return rows


def _lags(lag: Tensor, selected: Tensor, samples: Samples) -> Lags:
    """`lag` has one entry per sample, or one per token."""
    if lag.ndim == 1:
        known = samples.keep & (lag == lag)
        return Lags(known, lag.where(known, 0), lag.where(known, -math.inf))
    known = selected & (lag == lag)
    count, mean, _ = samples.moments(lag, known).unbind(-1)
    return Lags(count > 0, mean, samples.largest(lag, known), (lag, known))


def _is_bad_lag(lag: Tensor) -> Tensor:
    """NaN is no fault: it is an unknown lag."""
    return torch.logical_or(lag < 0, lag == math.inf)
