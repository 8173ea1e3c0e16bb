"""Programs that ran at release 0.1.0. The fixtures hold what they gave, so they stay as is."""

import functools
import json

import torch
from torch import nn

import rlmetrics
from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.support.data import DATA, Clock, real_rollout
from tests.support.fitting import Scripted, fit

RELEASED = DATA / "released"
SETTINGS = {
    "prefix": "rl/",
    "rename": {"reward": "score", "entropy": None},
    "num_devices": 4,
    "num_sampler_devices": 2,
    "tail_ratio": 0.1,
    "clip_low": 0.1,
    "clip_high": 0.28,
    "pass_k": (3, 16),
    "pass_threshold": 0.5,
    "flops_per_token": 6e3,
    "peak_flops": 1e6,
}
METRICS = {
    "GradNorm": {},
    "JSDivergence": {},
    "JSDivergence-bounded": {"estimator": "bounded"},
    "LogitDivergence": {},
    "LogprobMismatch": {},
    "LogprobMismatch-tail": {"tail_ratio": 0.1},
    "PolicyStats": {},
    "PolicyStats-clip": {"clip_low": 0.1, "clip_high": 0.28},
    "RewardStats": {},
    "RewardStats-k": {"pass_k": (3, 16)},
    "RewardStats-threshold": {"pass_k": (), "pass_threshold": -0.5},
    "StepTime": {},
    "Throughput": {},
    "Throughput-devices": {"num_devices": 8},
    "TokenCounts": {},
}
# The argument that is given token ids, in a call that is refused on the device.
REFUSED = {
    "JSDivergence": "mask",
    "LogitDivergence": "mask",
    "LogprobMismatch": "mask",
    "PolicyStats": "mask",
    "RewardStats": "sample_mask",
    "TokenCounts": "generation_mask",
}


def read_json(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def read_tensors(name):
    return torch.load(RELEASED / f"{name}.pt", weights_only=True)


@functools.cache
def batches():
    """Stored, because a seed need not give the same numbers under another torch."""
    return read_tensors("inputs")


def make_metric(case):
    return getattr(rlmetrics, case.partition("-")[0])(**METRICS[case])


def arguments(case, index):
    """The keyword arguments with which a metric is given one of the batches."""
    name, batch = case.partition("-")[0], batches()[index]

    def pick(*names):
        return {name: batch[name] for name in names}

    if name == "GradNorm":
        layer = nn.Linear(len(batch["advantages"]), 1, bias=False)
        layer(batch["advantages"]).backward()
        return {"module": layer}
    mask, seconds = {"mask": batch["generation_mask"]}, {"seconds": 1.5 + index}
    logprobs = pick("trainer_logprobs", "sampler_logprobs") | mask
    policy = pick("logprobs", "ref_logprobs", "entropy", "advantages") | mask
    return {
        "JSDivergence": logprobs,
        "LogitDivergence": pick("trainer_logits", "sampler_logits") | mask,
        "LogprobMismatch": logprobs | pick("prompt_mask", "policy_lag"),
        "PolicyStats": policy | {"old_logprobs": batch["trainer_logprobs"]},
        "RewardStats": pick("rewards") | {"group_size": 16 if index == 0 else 4},
        "StepTime": seconds,
        "Throughput": seconds | {"num_tokens": int(batch["generation_mask"].sum())},
        "TokenCounts": pick("prompt_mask", "generation_mask", "env_lengths", "truncated"),
    }[name]


def updated(case, *indices):
    metric = make_metric(case)
    for index in indices:
        metric.update(**arguments(case, index))
    return metric


def holder(metrics):
    """A model with metrics two levels down, beside a weight."""
    return nn.ModuleDict({"layer": nn.Linear(2, 1), "metrics": nn.ModuleDict(metrics)})


def mismatch_of(name):
    rollout, metric = real_rollout(name), rlmetrics.LogprobMismatch()
    metric.update(**rollout)
    return metric


def typed(values):
    """Give each value beside the name of its type, which JSON would blur."""
    if isinstance(values, torch.Tensor):
        values = {"": values}
    return {
        key: [f"{value.dtype}{list(value.shape)}", value.item()]
        if isinstance(value, torch.Tensor)
        else [type(value).__name__, value]
        for key, value in values.items()
    }


def track_step(tracker, clock, index):
    for phase, seconds in {"generation": 4 + index, "reward": 0.5, "training": 2}.items():
        with tracker.phase(phase):
            clock.wait(seconds)
    with tracker.paused():
        clock.wait(30)
    clock.wait(0.25)
    tracker.record_tokens(**arguments("TokenCounts", index))
    tracker.record_logprobs(**arguments("LogprobMismatch", index))
    tracker.record_logits(**arguments("LogitDivergence", index))
    tracker.record_policy(**arguments("PolicyStats", index))
    tracker.record_rewards(**arguments("RewardStats", index))
    tracker.record_gradients(**arguments("GradNorm", index))
    return tracker.step()


def track(**settings):
    clock = Clock()
    tracker = rlmetrics.RLTracker(clock=clock, **settings)
    return tracker, [track_step(tracker, clock, index) for index in range(3)]


def fit_lightning(*, max_epochs=1, ckpt_path=None, **settings):
    clock = Clock()

    def step(module, index):
        tracker, batch = get_tracker(module), batches()[index]
        with tracker.phase("generation"):
            clock.wait(4 + index)
        clock.wait(2)
        tracker.record_logits(**arguments("LogitDivergence", index))
        tracker.record_policy(**arguments("PolicyStats", index))
        names = ("trainer_logprobs", "sampler_logprobs", "policy_lag", "rewards")
        return arguments("TokenCounts", index) | {name: batch[name] for name in names}

    return fit(
        [0, 1, 2],
        RLMetricsCallback(clock=clock, group_size=4, diagnose=False, **settings),
        module=Scripted(step),
        val=[[1, 2]],
        max_epochs=max_epochs,
        ckpt_path=ckpt_path,
    )


def standalone(case):
    metric = make_metric(case)
    return [metric(**arguments(case, 0)), metric(**arguments(case, 1)), metric.compute()]


# Each gives a list of rows.
LOGS = {
    "tracker": lambda: track()[1],
    "tracker-settings": lambda: track(**SETTINGS)[1],
    "lightning": lambda: fit_lightning().logger.rows,
    "lightning-every-2": lambda: fit_lightning(every_n_steps=2, **SETTINGS).logger.rows,
    **{case: functools.partial(standalone, case) for case in METRICS},
}


def trl_trainer(model, max_steps):
    """It saves to `out/checkpoint-2`. Each step takes one second."""
    import trl
    from datasets import Dataset

    from rlmetrics.callbacks.trl import RLMetricsMixin

    class Trainer(RLMetricsMixin, trl.GRPOTrainer):
        pass

    clock = Clock()

    def length(completion_ids, **kwargs):
        clock.wait(1)
        return [float(len(ids)) for ids in completion_ids]

    config = trl.GRPOConfig(
        "out",
        max_steps=max_steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        logging_steps=1,
        save_steps=2,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
    )
    return Trainer(
        model=model,
        reward_funcs=[length],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["a", "b c", "d e f", "g h i a"] * 2}),
        rlmetrics_settings={"clock": clock},
    )
