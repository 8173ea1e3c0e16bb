"""A user's own detector: what it is handed, and how its result becomes an observation."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from rlmetrics._diagnosis.cause import Observation
from rlmetrics._diagnosis.causes import CAUSES
from rlmetrics._diagnosis.result import Numbers
from rlmetrics._diagnosis.tokens import OPTIONAL_INPUTS, Tokens
from rlmetrics._state.fields import Array

Warn = Callable[[str, str], object]


@dataclass(frozen=True)
class StepTokens:
    """Up to 2,816 valid tokens of a step, ordered by sample and position, for a `Detector`.

    A larger step is sampled in stretches of 32 tokens, and copies of a sample appear once. Each
    array is a read-only NumPy array with one entry per token. Floats have about three digits.

    Attributes:
        gap: The trainer's log-prob minus the sampler's.
        sample: The same number for the tokens of one sample. It is not the row in the batch.
        position: The place among the sample's selected tokens, from 0.
        turn: From 0. Turns after the fourth count as 3.
        token_hash: The token's id modulo 2047, or -1 without `token_ids`.
        trainer_entropy: NaN without `trainer_entropy`.
        policy_lag: Rounded up and at most 6, or -1 without `policy_lag`.
        is_padded: 1 if the prompt is padded and 0 if not, or -1 without `prompt_mask`.
        follows_in_pack: 0 in a pack's first sample and 1 in the others, or -1 without `cu_seqlens`.
        keys: The mismatch's keys over all of the step's tokens, such as `gen_kl_error`.

    >>> def test(tokens: StepTokens) -> str | None:
    ...     late = tokens.gap[tokens.position >= 100]
    ...     if len(late) >= 50 and late.mean() < -0.5:
    ...         return f"Late tokens are {-late.mean():.1f} lower in the trainer."
    """

    trainer_logprobs: Array
    sampler_logprobs: Array
    gap: Array
    sample: Array
    position: Array
    turn: Array
    token_hash: Array
    trainer_entropy: Array
    policy_lag: Array
    is_padded: Array
    follows_in_pack: Array
    keys: Mapping[str, float]


@dataclass(frozen=True)
class Detector:
    """A cause of your own for the gap between sampler and trainer, looked for in every step.

    If the test raises an error or returns another type, rlmetrics warns and training continues.

    Attributes:
        name: The `cause` of its findings.
        test: A function of the step's `StepTokens`. It returns `None`, or a sentence that says what
            it saw, or a dict with that sentence as `"text"` and a finding's `"where"` and
            `"estimate"`. Every rank runs it on the same tokens, so it must not draw at random.
        needs: The arguments without which it is skipped: any of `"token_ids"`,
            `"trainer_entropy"`, `"prompt_mask"`, `"policy_lag"` and `"cu_seqlens"`.
        severity: `"warning"` or `"error"`.
        headline: The fault in a few words. It opens the finding's message.
        advice: What to try. It closes the message.

    >>> import torch, rlmetrics
    >>> def test(tokens):
    ...     gap = abs(tokens.gap[tokens.position == 0]).mean()
    ...     return f"First tokens are {gap:.1f} apart." if gap > 0.3 else None
    >>> first_token = Detector("first_token", test, severity="error", advice="Check the BOS.")
    >>> sampler = -torch.rand(16, 32, generator=torch.Generator().manual_seed(0))
    >>> trainer = sampler - 0.5 * (torch.arange(32) == 0)
    >>> print(rlmetrics.diagnose(trainer, sampler, detectors=[first_token]).findings[0])
    first_token (error): First tokens are 0.5 apart. KL 0.0033 over 512 tokens. Check the BOS.
    """

    name: str
    test: Callable[[StepTokens], str | Mapping[str, Any] | None]
    _: KW_ONLY
    needs: Sequence[str] = ()
    severity: Literal["warning", "error"] = "warning"
    headline: str = ""
    advice: str = ""

    def __post_init__(self) -> None:
        for name in ("name", "headline", "advice"):
            if not isinstance(value := getattr(self, name), str):
                raise TypeError(f"A detector's `{name}` must be a string, not {value!r}.")
        if not self.name.isidentifier():
            raise ValueError(f"A detector's `name` must be like 'first_token', not {self.name!r}.")
        if not callable(self.test):
            raise TypeError(f"A detector's `test` must be a function, not {self.test!r}.")
        if self.severity not in ("warning", "error"):
            raise ValueError(f"`severity` must be 'warning' or 'error', not {self.severity!r}.")
        needs = (self.needs,) if isinstance(self.needs, str) else tuple(self.needs)
        if unknown := [name for name in needs if name not in OPTIONAL_INPUTS]:
            raise ValueError(f"`needs` has {unknown}, but may only have {list(OPTIONAL_INPUTS)}.")
        object.__setattr__(self, "needs", needs)


def check_detectors(value: object) -> tuple[Detector, ...]:
    """Return a user's `detectors` as a tuple, or raise an error that says what is wrong."""
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"`detectors` must be a list of `Detector`s, not {value!r}.")
    named: dict[str, Detector] = {}
    for each in value:
        if not isinstance(each, Detector):
            raise TypeError(f"`detectors` must hold `rlmetrics.extend.Detector`s, not {each!r}.")
        if each.name in CAUSES or each.name in named:
            owner = "another detector" if each.name in named else "a built-in cause"
            raise ValueError(f"`detectors` has {each.name!r}, the name of {owner}. Rename it.")
        named[each.name] = each
    return tuple(named.values())


def run_detectors(
    detectors: Sequence[Detector], tokens: Tokens, keys: Numbers, warn: Warn
) -> Iterator[tuple[Detector, Observation]]:
    """Yield each detector that has its inputs and sees something, with what it saw."""
    for detector in detectors:
        if not len(tokens) or not all(map(tokens.has, detector.needs)):
            continue
        try:
            observation = _observation(detector, detector.test(_step_tokens(tokens, keys)))
        except Exception as error:
            warn(
                f"detector {detector.name}",
                f"the detector {detector.name!r} failed, so its finding is left out. "
                f"{type(error).__name__}: {error}",
            )
        else:
            if observation:
                yield detector, observation


def _step_tokens(tokens: Tokens, keys: Numbers) -> StepTokens:
    facts = tokens.facts
    arrays = {
        "trainer_logprobs": tokens.trainer,
        "sampler_logprobs": tokens.sampler,
        "gap": tokens.gap,
        "sample": np.unique(facts.sample, return_inverse=True)[1],
        "position": facts.position,
        "turn": facts.turn,
        "token_hash": facts.token,
        "trainer_entropy": facts.entropy,
        "policy_lag": facts.lag,
        "is_padded": facts.is_padded,
        "follows_in_pack": facts.follows_in_pack,
    }
    read_only = {name: np.broadcast_to(array, array.shape) for name, array in arrays.items()}
    return StepTokens(**read_only, keys=MappingProxyType(keys))


def _observation(detector: Detector, result: object) -> Observation | None:
    """Check a test's result, and give it the plain types that the run record can hold."""
    if result is None or result is False or result is np.False_:  # as from `condition and text`
        return None
    parts: dict[Any, Any] = dict(result) if isinstance(result, Mapping) else {"text": result}
    text, where, estimate = parts.pop("text", ""), parts.pop("where", {}), parts.pop("estimate", {})
    if parts or not isinstance(text, str) or not text.strip():
        raise TypeError(
            "its test must return None, a sentence, or a dict with 'text' and perhaps 'where' and "
            f"'estimate', not {result!r:.80}."
        )
    if not all(isinstance(place, str | numbers.Integral) for place in where.values()):
        raise TypeError(f"'where' must hold strings or integers, not {where!r:.80}.")
    if not all(map(math.isfinite, estimate.values())):
        raise ValueError(f"'estimate' must hold finite numbers, not {estimate!r:.80}.")
    return Observation(
        detector.name,
        str(text),
        estimate={str(name): float(size) for name, size in estimate.items()},
        where={str(axis): str(x) if isinstance(x, str) else int(x) for axis, x in where.items()},
    )
