"""The calls that filled the stored metrics. The expected values rest on them, so they stay."""

import functools
from dataclasses import dataclass

import torch

import rlmetrics
from rlmetrics.extend import Key, Max, MetricSpec, StandaloneMetric, Sum, read_batch
from tests.stored.files import STORED

ROWS = range(16)
STATS = ("mean", "sum", "count", "std", "min", "max", "p50", "p95")
# A case is a class and a variant. These are the settings of those that have any.
SETTINGS = {
    "CriticStats-custom": {"max_slices": 2},
    "JSDivergence-bounded": {"estimator": "bounded"},
    "JSDivergence-custom": {"estimator": "bounded"},
    "LogitDivergence-custom": {"max_slices": 2},
    "LogprobMismatch-custom": {"tail_ratio": 0.1, "ratio_bounds": (0.95, 1.05), "max_slices": 2},
    "LogprobMismatch-tail": {"tail_ratio": 0.1},
    "MaskedStats-custom": {"stats": STATS},
    "PolicyStats-clip": {"clip_low": 0.1, "clip_high": 0.28},
    "PolicyStats-custom": {"clip_low": 0.1, "clip_high": 0.28},
    "PolicyStats-sequence": {"clip_level": "sequence"},
    "RewardStats-custom": {"pass_k": (2, 3), "pass_threshold": -0.5},
    "RewardStats-k": {"pass_k": (3, 16)},
    "RewardStats-threshold": {"pass_k": (), "pass_threshold": -0.5},
    "Throughput-custom": {"num_devices": 8},
    "Throughput-devices": {"num_devices": 8},
    "TokenCounts-custom": {"max_slices": 2},
}


@dataclass(frozen=True)
class Doubt(MetricSpec):
    """A user's metric with a cumulative key."""

    cap: float = 20.0

    name = "doubt"
    fields = (Sum("tokens"), Sum("nats"), Max("largest"))
    keys = (
        Key("doubt", "nats per token", lambda t: t["nats"] / t["tokens"], per_slice=True),
        Key("doubt_max", "of the rarest token", lambda t: t["largest"]),
        Key("doubt_tokens", "over the whole run", lambda t: t["tokens"], cumulative=True),
    )

    def measure(self, logprobs, mask=None, **samples):
        batch = read_batch({"logprobs": logprobs}, mask, **samples)
        nats = (-batch.values["logprobs"]).clamp(max=self.cap)
        return self.reduce(batch, tokens=1, nats=nats, largest=nats)


@functools.cache
def batches():
    """Stored, because a seed need not give the same numbers under another torch."""
    return torch.load(STORED / "inputs.pt", weights_only=True)


def make_metric(case):
    """Make an empty metric with the settings that the case was stored under."""
    name, settings = case.partition("-")[0], SETTINGS.get(case, {})
    if name == "RewardStats":
        settings = {"pass_threshold": 0.0} | settings  # the default of those releases
    metric = StandaloneMetric(Doubt()) if name == "Doubt" else getattr(rlmetrics, name)(**settings)
    metric.persistent(True)
    return metric


def update(metric, release, case, *indices):
    for index in indices:
        given = arguments(case, index)
        if release == "0.1.0" and case.startswith("RewardStats") and index == 0:
            given["group_size"] = 16
        metric.update(**given)
        if case == "TokenCounts-sliced":
            metric.update(**given, stage="trained")


def arguments(case, index):
    """Return a case's keyword arguments for one of the three batches.

    A "sliced" or "custom" variant has slices, turns, reward parts and groups that span calls.
    """
    (name, _, variant), batch = case.partition("-"), batches()[index]
    has_slices = variant in ("sliced", "custom")
    mask = batch["generation_mask"].clone()
    if has_slices:
        mask[::2, 3] = False  # a tool's token, which starts a second turn

    def pick(*names):
        return {name: batch[name] for name in names}

    if name == "GradNorm":
        layer = torch.nn.Linear(len(ROWS), 1, bias=False)
        layer(batch["advantages"]).backward()
        return {"module": layer}
    sides = pick("trainer_logprobs", "sampler_logprobs") | {"mask": mask}
    policy = pick("logprobs", "ref_logprobs", "entropy", "advantages")
    critic = {"values": batch["logprobs"], "returns": batch["ref_logprobs"]}
    given = {
        "CriticStats": critic | {"mask": mask},
        "Doubt": pick("logprobs") | {"mask": mask},
        "JSDivergence": sides,
        "LogitDivergence": pick("trainer_logits", "sampler_logits") | {"mask": mask},
        "LogprobMismatch": sides | pick("prompt_mask", "policy_lag"),
        "MaskedStats": {"values": batch["entropy"], "mask": mask},
        "PolicyStats": policy | {"old_logprobs": batch["trainer_logprobs"], "mask": mask},
        "RewardStats": pick("rewards") | {"group_size": 4},
        "StepTime": {"seconds": 1.5 + index},
        "Throughput": {"seconds": 1.5 + index, "num_tokens": int(mask.sum())},
        "TokenCounts": pick("prompt_mask", "env_lengths", "truncated") | {"generation_mask": mask},
    }[name]
    if variant == "binary":
        given["rewards"] = (batch["advantages"] > 0).float()
    if variant == "shaped":
        given["rewards"] = 0.1 + batch["advantages"].abs()
    if not has_slices or name in ("JSDivergence", "StepTime", "Throughput"):
        return given
    if name == "LogprobMismatch":
        given["token_ids"] = batch["sampler_logits"].argmax(-1)
        given["trainer_entropy"] = batch["entropy"]
        given["sample_ids"] = [f"{index}-{row}" for row in ROWS]
    if name == "RewardStats":
        del given["group_size"]
        given["group_ids"] = [f"prompt-{row // 4}" for row in ROWS]
        given["passed"] = batch["advantages"] > 0
        style = [None if row % 3 == 0 else row / 8 for row in ROWS]
        given["parts"] = {"correct": batch["advantages"], "style": style}
    # The third batch brings a value that sorts before the others, and has to be respelt.
    names = ["math", "a/b" if index == 2 else "code", "math", "web"]
    return given | {"by": {"env": [names[row // 4] for row in ROWS]}}
