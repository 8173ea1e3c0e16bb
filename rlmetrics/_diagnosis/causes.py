"""Every cause, with its severity and its remedy, and what a rule returns when it sees one."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rlmetrics._diagnosis.result import Cause, Numbers, Severity


@dataclass(frozen=True)
class Seen:
    """A rule's result.

    Attributes:
        text: What the data shows. It must be true of that data.
        explains: About what share of the gap it accounts for, to order findings of one severity.
        advice: Replaces the cause's usual advice.
        is_partial: It holds in some of the tokens only.
        samples_share: If that part is a set of samples, their `Tokens.share_of`.
    """

    cause: Cause
    text: str
    evidence: Numbers = field(default_factory=dict)
    estimate: dict[str, float] = field(default_factory=dict)
    where: dict[str, str | int] = field(default_factory=dict)
    explains: float = 1.0
    advice: str | None = None
    is_partial: bool = False
    samples_share: float = 0.0


class Remedy(NamedTuple):
    least_severity: Severity  # a fault's own; a larger KL may raise it. "ok" is for no fault
    advice: str


_PROCESSED = "vLLM's `logprobs_mode=\"processed_logprobs\"` or llama-server's `post_sampling_probs`"
CAUSES: dict[Cause, Remedy] = {
    "exact": Remedy("ok", ""),
    "noise": Remedy(
        "ok",
        "The gaps cannot tell these apart: coarse quantisation, dropout, old weights everywhere, a "
        "stale prefix cache, a BOS or chat template that differs, a wrong RoPE base. Send the "
        "trainer's own token ids to a freshly started engine at full precision, and then put your "
        "settings back one by one.",
    ),
    "stale": Remedy(
        "ok",
        "A fault without a pattern would look the same, so check once with a lag of 0. Then sync "
        "more often, or correct for the gap with importance weights.",
    ),
    "unknown": Remedy("ok", "Check the mask, temperature, filters and penalties."),
    "temperature": Remedy(
        "error",
        "Divide both sides' logits by the same temperature. By default, engines return log-probs "
        f"from before it; ask for those after it, with {_PROCESSED}. A logit soft cap on one side "
        "looks the same.",
    ),
    "sampling_filter": Remedy(
        "error",
        "Turn the filters off (`top_p=1`, `min_p=0`, `top_k=0`, or -1 in SGLang), or apply them on "
        "both sides. Zero padding inside the mask looks the same.",
    ),
    "hidden_sampling": Remedy(
        "error",
        "Check whether the engine returns log-probs from before its temperature and filters, as "
        "vLLM, llama.cpp and CTranslate2 do by default, and SGLang does for filters. "
        "Sample with `temperature=1`, `top_p=1`, `top_k=0` and "
        f"`min_p=0`, or apply the same in the trainer and use {_PROCESSED}. Also check that "
        "`trainer_entropy` is of the distribution that gave the trainer's log-probs.",
    ),
    "penalty": Remedy(
        "error",
        "Turn the penalties off: `repetition_penalty=1` (llama-server's `repeat_penalty`), "
        "`presence_penalty=0`, `frequency_penalty=0`.",
    ),
    "greedy": Remedy(
        "error",
        "Sample at a temperature above 0 and a top-k other than 1, which is CTranslate2's default "
        "`sampling_topk`; transformers needs `do_sample=True`. Zero padding inside the mask, in "
        "place of the sampler's log-probs, looks the same.",
    ),
    "shifted": Remedy(
        "error",
        "Check where each side is sliced: the first generated token is scored by the logits at the "
        "last prompt position.",
    ),
    "unrelated": Remedy(
        "error",
        "Check that the logits are shifted against the labels, that rows keep their order, that "
        "`mask` leaves out the padding, and that both sides hold the same model.",
    ),
    "padding": Remedy(
        "error",
        "Check that both sides get the attention mask, and position ids that skip the padding.",
    ),
    "packing": Remedy(
        "error",
        "Keep attention within each packed sample: pass `cu_seqlens` or a block-diagonal mask to "
        "the model, and restart the position ids at each sample.",
    ),
    "later_turns": Remedy(
        "error",
        "Train on the very token ids that the sampler saw. Look for history that was tokenised "
        "again, tool headers that the template renders differently, and reasoning that it drops.",
    ),
    "position": Remedy(
        "error",
        "Compare both sides' sliding window and RoPE scaling, and run llama-server with "
        "`--no-context-shift`. Also check that `mask` leaves out the padding.",
    ),
    "some_samples": Remedy(
        "error",
        "Look for a worker on old weights or other settings, and for entries missing from a reply: "
        "llama-server gives none for a token that ends inside a UTF-8 character. Also check that "
        "`mask` leaves out the padding.",
    ),
    "outliers": Remedy(
        "warning",
        "Check expert routing (replay the sampler's choices in the trainer), and look at the worst "
        "tokens for forced or edited ones, padding inside the mask, or swapped rows.",
    ),
    "drift": Remedy(
        "warning",
        "Check that weights and adapters reach the sampler, and that its prefix cache is cleared "
        "after each update (vLLM's `reset_prefix_cache`, SGLang's `flush_cache`).",
    ),
}


def is_fault(cause: Cause) -> bool:
    return CAUSES[cause].least_severity != "ok"
