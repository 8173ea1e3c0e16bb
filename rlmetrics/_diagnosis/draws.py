"""Terms that show whether tokens were drawn from the distribution that is reported for them."""

from torch import Tensor

from rlmetrics._tensors import below, zero_unless

DRAW_SUMS = ("excess", "excess_squared", "entropy")
LARGEST_WEIGHING_GAP = 3.0
_NO_ENTROPY = 64.0  # more than any vocabulary gives


def draw_terms(trainer: Tensor, gap: Tensor, valid: Tensor, entropy: Tensor) -> list[Tensor]:
    """The terms of `DRAW_SUMS`, from what `keep_valid` returned.

    A token drawn from a distribution has, on average, a log-prob of minus its entropy. Weighting
    the excess by the ratio turns draws from the sampler into draws from the trainer.
    """
    is_known = below(entropy.abs(), _NO_ENTROPY).mul_(valid)
    entropy = zero_unless(is_known, entropy).clamp_(min=0)
    excess = gap.clamp(max=LARGEST_WEIGHING_GAP).exp_().mul_(is_known.mul_(trainer + entropy))
    return [excess, excess * excess, entropy]
