"""What a diagnosis returns."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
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


_STEPS = ("since_step", "raised_step", "until_step")


@dataclass(frozen=True)
class Finding:
    """One problem that the health checks or the diagnosis found.

    Attributes:
        cause: The problem's name, such as `"reward_collapse"`.
        severity: `"ok"`, `"warning"` or `"error"`.
        seen: What the data shows.
        place: Where it shows, if not everywhere: a slice, a reward `part`, a `phase`, a `turn`, a
            `position` or `positions`.
        estimate: Its size, if it has one, such as `{"temperature": 0.7}`.
        headline: The problem in a few words, if its check or detector has them.
        advice: What to try.
        since_step, raised_step, until_step: The steps at which it began, was detected and cleared,
            or `None`. A finding of the run has the first two.
        by_kl: For a gap that is graded by its KL: its severity below, between and above `kl_bands`.
        message: The headline, what was seen and the advice, as one text.
        where: The place and the steps, as one dict.
    """

    cause: str
    severity: Severity
    seen: str
    place: dict[str, Any] = field(default_factory=dict)
    estimate: dict[str, float] = field(default_factory=dict)
    _: KW_ONLY
    headline: str = ""
    advice: str = ""
    since_step: int | None = None
    raised_step: int | None = None
    until_step: int | None = None
    by_kl: tuple[Severity, ...] = field(default=(), repr=False)
    message: str = field(init=False, repr=False, compare=False)
    where: dict[str, Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # A test's `where` may name a step beside the place.
        place = {name: x for name, x in self.place.items() if name not in _STEPS}
        steps = {name: int(x) for name, x in self.place.items() if name in _STEPS}
        steps |= {name: x for name in _STEPS if (x := getattr(self, name)) is not None}
        headline = self.headline.rstrip(".")
        sentences = (headline and f"{headline}.", self.seen, self.advice)
        vars(self).update(
            steps,
            place=place,
            headline=headline,
            by_kl=tuple(self.by_kl),
            message=" ".join(filter(None, sentences)),
            where=place | steps,
        )

    def __str__(self) -> str:
        cleared = "" if self.until_step is None else f", cleared at step {self.until_step}"
        return f"{self.cause} ({self.severity}{cleared}): {self.message}"


def stored(finding: Finding) -> dict[str, Any]:
    """The arguments that make the finding again, without the empty ones."""
    given = {each.name: getattr(finding, each.name) for each in fields(Finding) if each.init}
    return {name: x for name, x in given.items() if x or x == 0 or name == "seen"}


def band_of(kl: float, kl_bands: Sequence[float]) -> int:
    """The index into a finding's `by_kl`."""
    return sum(kl > band for band in kl_bands)


def slices_of(finding: Finding) -> dict[str, Any]:
    """A finding's place, without the positions, which waver from step to step."""
    return {name: x for name, x in finding.place.items() if name not in ("position", "positions")}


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
        if self.turn > 0:
            about.append(f"turn {self.turn}")
        if self.token_id is not None:
            about.append(f"token {self.token_id}")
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
        unchecked = f"\nNot checked: {needs}." if needs else ""
        return f"{self.cause} ({self.severity}): {self.message}{''.join(further)}{unchecked}"
