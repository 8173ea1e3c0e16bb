"""The Jensen-Shannon divergence between sampler and trainer, on its own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import Data
from rlmetrics._inputs.tokens import TokenBatch, read_tokens
from rlmetrics._signatures import takes_arguments_of
from rlmetrics._state.measurement import Measurement
from rlmetrics._tensors import block_size, blocks, working_dtype
from rlmetrics.functional._gaps import GAP_LIMIT, validity
from rlmetrics.metrics._keys import Key
from rlmetrics.metrics._mismatch.keys import INVALID_LOGPROBS, JS_BOUNDED, JS_ERROR
from rlmetrics.metrics._spec import BuiltinSpec, main_layout, sums
from rlmetrics.metrics._standalone.metric import ScalarMetric


@dataclass(frozen=True)
class JSSpec(BuiltinSpec):
    """The definition of `JSDivergence`. It fills only the fields that its estimator reads."""

    estimator: Literal["logcosh", "bounded"] = "logcosh"

    name = "js"
    layout = main_layout(*sums("selected", "tokens", "js", "weighted_js", "ratio"))
    slice_fields = ()

    def __post_init__(self) -> None:
        _validate.choice("estimator", self.estimator, _ESTIMATORS)

    @cached_property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        return JS_ERROR if self.estimator == "logcosh" else JS_BOUNDED, INVALID_LOGPROBS

    def measure(
        self,
        trainer_logprobs: Data,
        sampler_logprobs: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> Call:
        logprobs = {"trainer_logprobs": trainer_logprobs, "sampler_logprobs": sampler_logprobs}
        return read_tokens(logprobs, mask, sample_mask, cu_seqlens)

    def summarise(self, call: Call) -> Measurement:
        batch = TokenBatch.of(call)
        (trainer, sampler), device = batch.values.values(), batch.samples.device
        dtype = working_dtype(trainer, sampler)
        names, terms_of = _ESTIMATORS[self.estimator]
        per_block = []
        for at in blocks(batch.mask.shape, block_size(device)):
            first, second = trainer[at].to(dtype), sampler[at].to(dtype)
            selected = batch.mask[at].view(torch.uint8).to(dtype)  # bytes convert faster than bools
            valid = validity(first, second).mul_(selected)
            # Where a token is not valid, its terms become 0 or NaN, and the sum skips both.
            terms = [term.mul_(valid).nansum() for term in terms_of(first - second)]
            per_block.append(torch.stack([selected.sum(), valid.sum(), *terms]).double())
        found = {}
        if per_block:
            totals = functools.reduce(torch.add, per_block).unbind()
            found = dict(zip(("selected", "tokens", *names), totals, strict=True))
        return Measurement(device, [self._main_part(found, device)], batch.samples.faults)


def _twice_log_cosh(x: Tensor) -> Tensor:
    """`2 log cosh(x)` as `log(1 + sinh(x)^2)`, in which nothing cancels. It overwrites `x`."""
    return x.sinh_().mul_(x).log1p_()


def _logcosh_terms(gap: Tensor) -> tuple[Tensor, ...]:
    """`log cosh(d/2)`, which beyond the limit grows as `|d|/2`. It overwrites `gap`."""
    half = gap.abs_().mul_(1 / 2)
    limited = half.clamp(max=GAP_LIMIT / 2)
    return (half.sub_(limited).add_(_twice_log_cosh(limited), alpha=1 / 2),)


def _bounded_terms(gap: Tensor) -> tuple[Tensor, ...]:
    """`w g` of `JS_BOUNDED`, by way of `(1 + r) tanh(d/2) = r - 1`, and `r`."""
    d = gap.clamp(-GAP_LIMIT, GAP_LIMIT)
    ratio, twice = d.exp(), _twice_log_cosh(d / 2)
    return twice.addcmul_(twice, ratio).addcmul_(d, d.expm1(), value=-1).mul_(-1 / 4), ratio


_ESTIMATORS = {
    "logcosh": (("js",), _logcosh_terms),
    "bounded": (("weighted_js", "ratio"), _bounded_terms),
}


class JSDivergence(ScalarMetric):
    """Jensen-Shannon divergence between sampler and trainer, from the sampled tokens' log-probs.

    Below, `d = trainer_logprobs - sampler_logprobs`.

    Args:
        estimator: `"logcosh"` is the mean of `log cosh(d/2)`, NeMo RL's `js_divergence_error`. It
            is unbounded, and equals the true divergence for small gaps. `"bounded"` is a
            consistent estimate of the true divergence, in `[0, ln 2]`.

    >>> import torch
    >>> jsd = JSDivergence()
    >>> jsd.update(torch.tensor([[-200.0, 0.0]]), torch.tensor([[-201.0, -1e10]]), [[1, 0]])
    >>> round(float(jsd.compute()), 5)
    0.12011
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(
        self, estimator: Literal["logcosh", "bounded"] = JSSpec.estimator, **kwargs: Any
    ) -> None:
        super().__init__(JSSpec(estimator), estimator, **kwargs)
        self.estimator = estimator

    @takes_arguments_of(JSSpec.measure)
    def update(self, **arguments: Any) -> None:
        """Add the `[batch, length]` log-probs that `mask` selects."""
        super().update(**arguments)
