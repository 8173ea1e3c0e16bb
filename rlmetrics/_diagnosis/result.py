"""What a diagnosis returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Cause = Literal[
    "exact",
    "noise",
    "stale",
    "temperature",
    "sampling_filter",
    "shifted",
    "unrelated",
    "padding",
    "outliers",
    "unknown",
]
Severity = Literal["ok", "warning", "error"]

Numbers = Mapping[str, float]

DEFAULT_KL_BANDS = (5e-3, 2e-2)


class Finding(NamedTuple):
    """What a rule returns when it fits."""

    cause: Cause
    seen: str
    advice: str
    evidence: Numbers


@dataclass(frozen=True)
class Diagnosis:
    """Why sampler and trainer disagree.

    Attributes:
        cause: The name of the cause; see docs/diagnosis.md.
        severity: A named fault is never `"ok"`. `noise`, `stale` and `unknown` are graded by KL.
        evidence: The numbers behind the verdict. Beyond `compared_tokens` and `gen_kl_error`,
            their names depend on the cause, and are meant for reading.
        message: What was seen, and what to check.
    """

    cause: Cause
    severity: Severity
    evidence: Mapping[str, float]
    message: str

    def __str__(self) -> str:
        return f"{self.cause} ({self.severity}): {self.message}"
