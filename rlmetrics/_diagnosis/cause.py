"""What defines a cause, and what its test returns. The causes themselves are in `causes/`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from rlmetrics._diagnosis.result import Numbers, Severity

PROCESSED_LOGPROBS = (
    "vLLM's `logprobs_mode=\"processed_logprobs\"` or llama-server's `post_sampling_probs`"
)


@dataclass(frozen=True)
class Observation:
    """What a cause's test saw.

    Attributes:
        text: What the data shows. It must be true of that data.
        explains: About what share of the gap it accounts for, to order findings of one severity.
        advice: Replaces the cause's usual advice.
        is_partial: The cause holds in some of the tokens only.
        samples_share: If those tokens are a set of samples, their `Tokens.share_of`.
    """

    cause: str
    text: str
    evidence: Numbers = field(default_factory=dict)
    estimate: dict[str, float] = field(default_factory=dict)
    where: dict[str, Any] = field(default_factory=dict)
    explains: float = 1.0
    advice: str | None = None
    is_partial: bool = False
    samples_share: float = 0.0


@dataclass(frozen=True)
class Cause:
    """One reason for a gap between sampler and trainer. Its test and thresholds stand beside it.

    Attributes:
        min_severity: A larger KL may raise it. A cause with `"ok"` is no fault.
        headline: The cause in one line, for a reader who has never used the library.
        needs: Each optional argument without which it cannot be found, and what that is for.
        rule, origin: What the gaps look like, and what usually lies behind that. The manual's page
            of causes is generated from these.
    """

    name: str
    _: KW_ONLY
    headline: str
    advice: str
    min_severity: Severity = "error"
    needs: Mapping[str, str] = field(default_factory=dict)
    rule: str = ""
    origin: str = ""

    def observed(self, text: str, evidence: Numbers | None = None, **more: Any) -> Observation:
        return Observation(self.name, text, evidence or {}, **more)
