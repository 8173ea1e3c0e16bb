"""Wrote tests/data/stored/0.3.0 with the code of commit 8a8d1de.

`python -m tests.stored.make_files verl` ran first, in verl's environment, and then the same
without `verl`. Each ran in an empty folder.
"""

import gzip
import io
import json
import shutil
import sys
import warnings
from pathlib import Path

import torch

import rlmetrics
from tests.stored import calls, sick_run
from tests.stored.files import STORED, findings_of, plain
from tests.stored.sick_run import RECOVERY_STEPS, SETTINGS, STEPS, record_step

OUT = STORED / "0.3.0"
SLICED = ["CriticStats", "LogitDivergence", "LogprobMismatch", "MaskedStats", "PolicyStats"]
SLICED += ["RewardStats", "TokenCounts", "Doubt"]
CASES = [f"{x}-plain" for x in (*SLICED, "GradNorm", "JSDivergence", "StepTime", "Throughput")]
CASES += [f"{x}-sliced" for x in SLICED] + [x for x in calls.SETTINGS if x.endswith("custom")]
CASES += ["PolicyStats-sequence", "RewardStats-binary", "RewardStats-shaped"]
CASES += ["RewardStats-threshold"]


def write(name, data):
    (OUT / name).write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)


def neutral(text):
    return text.replace(str(Path.cwd()), "/runs")


def described(health):
    return {
        "severity": health.severity,
        "trend": health.trend,
        "reward": health.reward,
        "findings": findings_of(health),
        "incidents": [[each.cause for each in group] for group in health.incidents],
    }


def metrics():
    def filled(case, *indices):
        metric = calls.make_metric(case)
        if case.startswith("RewardStats") and case not in calls.SETTINGS:
            metric = rlmetrics.RewardStats()
            metric.persistent(True)
        calls.update(metric, "0.3.0", case, *indices)
        return metric

    states = {
        "saved": {case: filled(case, 0, 1).state_dict() for case in CASES},
        "empty": {case: filled(case).state_dict() for case in CASES},
        "refused": {},
    }
    for case, name in {"LogprobMismatch-plain": "mask", "PolicyStats-sliced": "mask"}.items():
        metric, given = filled(case, 0, 1), calls.arguments(case, 2)
        metric.update(**given | {name: torch.full_like(given[name], 7, dtype=torch.int64)})
        states["refused"][case] = {"argument": name, "state": metric.state_dict()}
    shifted = filled("LogprobMismatch-plain")
    ids = [f"sample-{row}" for row in range(16)]
    shifted.update(**sick_run.rollout("shifted__early"), sample_ids=ids)
    states["shifted"] = shifted.state_dict()
    torch.save(states, file := io.BytesIO())
    write("metric_states.pt.gz", file.getvalue())
    return {
        "saved": {case: plain(filled(case, 0, 1).compute()) for case in CASES},
        "continued": {case: plain(filled(case, 0, 1, 2).compute()) for case in CASES},
        "worst": [vars(token) for token in shifted.diagnose().worst[:3]],
    }


def tracker_and_record():
    """The run is resumed once, at step 18."""
    from tests.support.data import Clock

    def make():
        return rlmetrics.RLTracker(
            **SETTINGS, clock=clock, log_dir="run", keep_samples=True, on_bad_input="warn"
        )

    clock = Clock()
    tracker = make()
    for step in range(STEPS):
        if step == 18:
            state, tracker = tracker.state_dict(), make()
            tracker.load_state_dict(state)
        with tracker.phase("generation"):
            clock.wait(2)
        record_step(tracker, step)
        if step == 9:
            tracker.record_rewards([1.0, 0.0, 1.0], group_size=2)  # it is refused
        prompts = [f"Question {row} of step {step}" for row in range(2)]
        answers = [f"Answer {row} of step {step}" for row in range(2)]
        tracker.record_samples(prompts, answers, [1.0, 0.0], by={"env": ["math", "code"]})
        tracker.step()
        if step % 12 == 11:
            with tracker.evaluate("val"):
                tracker.record_rewards([float(row <= step // 12) for row in range(8)])
    write("tracker_state.json", neutral(json.dumps(tracker.state_dict(), indent=1) + "\n").encode())
    shutil.copytree("run", OUT / "record")
    for path in (OUT / "record").rglob("*.jsonl"):
        path.write_text(neutral(path.read_text()))
    found = {"health": described(tracker.health()), "rows": rlmetrics.load_run(OUT / "record")}
    assert rlmetrics.check(OUT / "record") == tracker.health()
    for step in range(STEPS, STEPS + 1 + RECOVERY_STEPS):
        record_step(tracker, step)
        logs = tracker.step(seconds=2)
        if step == STEPS:
            found["next_logs"] = logs
    return found | {"recovered": described(tracker.health())}


def snapshot():
    def make():
        return rlmetrics.RLTracker(metrics=[calls.Doubt()], on_bad_input="warn", clock=lambda: 0.0)

    worker = make()
    methods = {"tokens": "TokenCounts", "logprobs": "LogprobMismatch", "logits": "LogitDivergence"}
    methods |= {"policy": "PolicyStats", "rewards": "RewardStats", "critic": "CriticStats"}
    for method, name in (methods | {"gradients": "GradNorm"}).items():
        getattr(worker, f"record_{method}")(**calls.arguments(f"{name}-sliced", 0))
    worker.record_metric("doubt", **calls.arguments("Doubt-sliced", 0))
    worker.record("surprise", **calls.arguments("MaskedStats-sliced", 0), stats=calls.STATS)
    worker.record_time("reward", 0.5)
    worker.record_rewards([1.0, 0.0, 1.0], group_size=2)  # it is refused
    worker.record_samples(["A worker's question"], ["A worker's answer"], [1.0])
    write("snapshot.bin.gz", data := worker.drain().to_bytes())
    tracker = make()
    tracker.merge(rlmetrics.Snapshot.from_bytes(data), "w0")
    return tracker.step(seconds=10)


def lightning():
    from rlmetrics.callbacks import RLMetricsCallback, get_tracker
    from tests.support.data import Clock
    from tests.support.fitting import Scripted, fit

    def step(module, index):
        clock.wait(2)
        record_step(get_tracker(module), index)

    clock = Clock()
    callback = RLMetricsCallback(**SETTINGS, clock=clock)
    trainer = fit(list(range(STEPS)), callback, module=Scripted(step))
    trainer.save_checkpoint(OUT / "lightning.ckpt", weights_only=False)
    return {"health": described(callback.health())}


def trl():
    from tests.support.tiny_model import save_tiny_model

    trainer = sick_run.trl_trainer(save_tiny_model("model"), 6, is_sick=True)
    trainer.train()
    write("trainer_state.json", neutral(Path("out/checkpoint-6/trainer_state.json").read_text()).encode())
    return {"health": described(trainer.health())}


def verl():
    import tests.callbacks.verl.conftest  # noqa: F401
    from tests.callbacks.verl.fitting import Job, dict_queue

    settings = "trainer.total_training_steps=6", "trainer.test_freq=-1"
    with dict_queue():
        Job(*settings, faults={"temperature": 2, "loss": 4}).fit()
    text = Path("checkpoints/global_step_6/rlmetrics.json").read_text()
    write("rlmetrics.json", neutral(text).encode())


def main():
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["verl"]:
        return verl()
    found = {"metrics": metrics(), "tracker": tracker_and_record(), "snapshot": snapshot()}
    found |= {"lightning": lightning(), "trl": trl()}
    tracker = rlmetrics.RLTracker()
    tracker.load_state_dict(json.loads((OUT / "rlmetrics.json").read_text()))
    found["verl"] = {"health": described(tracker.health())}
    write("expected.json.gz", json.dumps(found).encode())


if __name__ == "__main__":
    main()
