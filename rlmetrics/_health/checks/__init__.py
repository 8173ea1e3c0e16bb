"""The built-in checks. Each module holds some checks' definitions, thresholds and tests.

A threshold counts rows, not steps, since a log may have a row every 50 steps. None depends on the
reward's unit or offset. They were set on public runs and on the examples; see docs/accuracy.md.
"""

from rlmetrics._health.checks import (
    duplicates,
    entropy,
    lengths,
    mismatch,
    rewards,
    signal,
    slowdown,
    stability,
)

CHECKS = (
    stability.NONFINITE,
    rewards.REWARD_COLLAPSE,
    rewards.REWARD_HACK,
    duplicates.DUPLICATES,
    lengths.TRUNCATED,
    signal.NO_SIGNAL,
    signal.SOLVED,
    signal.DEAD_PART,
    lengths.LENGTH_BLOWUP,
    lengths.LENGTH_COLLAPSE,
    stability.KL_GRAD_BLOWUP,
    entropy.ENTROPY_EXPLOSION,
    entropy.ENTROPY_COLLAPSE,
    slowdown.SLOWDOWN,
    mismatch.MISMATCH,
)
