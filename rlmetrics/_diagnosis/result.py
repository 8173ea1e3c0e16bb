"""What a diagnosis returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["ok", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("ok", "warning", "error")

Numbers = Mapping[str, float]

DEFAULT_KL_BANDS = (5e-3, 2e-2)
# The names of `causes.CAUSES`, for the commands that start without torch.
CAUSE_NAMES = (
    *("exact", "noise", "stale", "unknown", "temperature", "sampling_filter", "hidden_sampling"),
    *("penalty", "greedy", "shifted", "unrelated", "padding", "packing", "later_turns", "position"),
    *("some_samples", "outliers", "drift", "zero_logprobs"),
)


@dataclass(frozen=True)
class Finding:
    """One problem that the health checks or the diagnosis found.

    Attributes:
        cause: The problem's name, such as `"reward_collapse"`.
        severity: `"ok"`, `"warning"` or `"error"`.
        message: What was seen, and what to try.
        where: Its place, if any: a slice, a `turn`, a `position` or `positions`. A finding of the
            run also has `since_step`, at which it began, `raised_step`, at which it was detected,
            and `until_step` once it has cleared.
        estimate: Its size, if it has one, such as `{"temperature": 0.7}`.
    """

    cause: str
    severity: Severity
    message: str
    where: dict[str, Any] = field(default_factory=dict)
    estimate: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        until = self.where.get("until_step")
        cleared = "" if until is None else f", cleared at step {until}"
        return f"{self.cause} ({self.severity}{cleared}): {self.message}"


def alarm_of(finding: Finding) -> str:
    """What makes findings one alarm. A position wavers, so only its order of size counts."""
    where = {key: value for key, value in finding.where.items() if key != "since_step"}
    where |= {"positions": True} if "positions" in where else {}
    if isinstance(position := where.get("position"), int):
        where["position"] = position.bit_length() // 2
    return f"{finding.cause} {finding.severity} {sorted(where.items())}"


@dataclass(frozen=True)
class WorstToken:
    """One of the tokens with the largest gaps.

    Attributes:
        sample: Its id from `sample_ids`, or else its row in the call.
        position: Its column, or its offset in a packed sample.
        token_id: `None` unless `token_ids` was given.
        slices: Its value on each axis of `by`.
    """

    sample: str | int
    position: int
    turn: int
    token_id: int | None
    trainer_logprob: float
    sampler_logprob: float
    slices: dict[str, str | int]

    def __str__(self) -> str:
        about = [f"sample {self.sample!r}", f"position {self.position}"]
        about += [f"turn {self.turn}"] * (self.turn > 0)
        about += [f"token {self.token_id}"] * (self.token_id is not None)
        about += [f"{axis} {value!r}" for axis, value in self.slices.items()]
        logprobs = f"trainer {self.trainer_logprob:.4f}, sampler {self.sampler_logprob:.4f}"
        return f"{', '.join(about)}: {logprobs}"


@dataclass(frozen=True)
class Diagnosis:
    """Why sampler and trainer disagree. `cause`, `severity` and `message` are the first finding's.

    Attributes:
        cause: The name of the cause; a built-in one, or a detector's.
        severity: A named fault is never `"ok"`. `noise`, `stale` and `unknown` are graded by KL.
        evidence: The numbers behind the verdict. Beyond `compared_tokens` and `gen_kl_error`,
            their names depend on the cause, and are meant for reading.
        message: What was seen, and what to check.
        findings: Every cause found: the most severe first, then the one that explains most.
        worst: Up to 16 tokens with the largest gaps, worst first.
        unchecked: Each cause that could not be looked for, and the argument that it needs.
    """

    cause: str
    severity: Severity
    evidence: Mapping[str, float]
    message: str
    findings: tuple[Finding, ...] = ()
    worst: tuple[WorstToken, ...] = ()
    unchecked: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        further = (f"\nAlso {finding}" for finding in self.findings[1:])
        needs = ", ".join(f"{cause} (needs `{need}`)" for cause, need in self.unchecked.items())
        unchecked = f"\nNot checked: {needs}." * bool(needs)
        return f"{self.cause} ({self.severity}): {self.message}{''.join(further)}{unchecked}"
