"""The torchmetrics classes, one metric per file. `rlmetrics` exports them all."""

from rlmetrics.metrics._critic import CriticStats
from rlmetrics.metrics._gradients.norm import GradNorm
from rlmetrics.metrics._logits import LogitDivergence
from rlmetrics.metrics._mismatch.js_divergence import JSDivergence
from rlmetrics.metrics._mismatch.metric import LogprobMismatch
from rlmetrics.metrics._own_values.metric import MaskedStats
from rlmetrics.metrics._policy import PolicyStats
from rlmetrics.metrics._rewards.metric import RewardStats
from rlmetrics.metrics._time import StepTime, Throughput
from rlmetrics.metrics._tokens import TokenCounts

__all__ = [
    "CriticStats",
    "GradNorm",
    "JSDivergence",
    "LogitDivergence",
    "LogprobMismatch",
    "MaskedStats",
    "PolicyStats",
    "RewardStats",
    "StepTime",
    "Throughput",
    "TokenCounts",
]
