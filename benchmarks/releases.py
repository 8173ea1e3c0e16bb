"""Today's costs beside those of earlier releases, which are read from the git history."""

import functools
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

import rlmetrics
from benchmarks.measure import medians, peak_bytes, show
from benchmarks.recording import rollout, with_hints
from rlmetrics.callbacks.verl import compute_metrics

FIRST, SECOND = "1e874f8", "cb4f265"


def released(commit: str, module: str = "rlmetrics") -> ModuleType:
    """Import a module as it was at a commit, beside today's."""

    def forget() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] == "rlmetrics"]
        return {name: sys.modules.pop(name) for name in names}

    command = ["git", "archive", commit, "rlmetrics", "callbacks"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    todays = forget()
    try:
        with tempfile.TemporaryDirectory() as folder:
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
            with mock.patch.object(sys, "path", [folder, *sys.path]):
                return importlib.import_module(module)
    finally:
        forget()
        sys.modules.update(todays)


def step(tracker: Any, batch: dict[str, Any]) -> None:
    mask = batch["mask"]
    tracker.record_tokens(prompt_mask=batch["prompt_mask"], generation_mask=mask)
    tracker.record_logprobs(batch["trainer_logprobs"], batch["sampler_logprobs"], mask)
    tracker.record_rewards(batch["rewards"], group_size=4)
    tracker.step()


def small_step(device: str) -> None:
    batch = rollout(8, 256, device) | {"rewards": torch.rand(8, device=device).round()}
    trackers = rlmetrics.RLTracker(), released(FIRST).RLTracker()
    now, then = medians(*(functools.partial(step, x, batch) for x in trackers), rounds=300)
    result = f"{now * 1e3:.3g} ms, and {then * 1e3:.3g} ms at {FIRST}: {now / then:.2f}x the time"
    show("a step of tokens, log-probs and rewards, `[8, 256]`", result)


def verl_batch(rows: int, length: int) -> SimpleNamespace:
    """What a `DataProto` holds after a step of GRPO with a reference model."""
    given = with_hints(rollout(rows, length))
    mask, trainer = given["mask"].long(), given["trainer_logprobs"]
    scores = torch.zeros(rows, length).scatter_(1, mask.sum(1, keepdim=True) - 1, 1.0)
    scores *= torch.rand(rows, 1).round()
    tensors = {
        "responses": given["token_ids"],
        "attention_mask": torch.cat([given["prompt_mask"].long(), mask], dim=1),
        "response_mask": mask,
        "old_log_probs": trainer,
        "rollout_log_probs": given["sampler_logprobs"],
        "ref_log_prob": 1.02 * trainer,
        "entropys": given["trainer_entropy"],
        "token_level_scores": scores,
        "token_level_rewards": scores.clone(),
        "advantages": torch.randn(rows, 1) * mask,
    }
    others = {"uid": np.arange(rows) // 8, "data_source": np.arange(rows) // 8 % 4}
    return SimpleNamespace(batch=tensors, non_tensor_batch=others)


def verl_adapter() -> None:
    batch, earlier = verl_batch(1024, 8192), released(SECOND, "rlmetrics.callbacks.verl")
    works = [functools.partial(f, batch) for f in (compute_metrics, earlier.compute_metrics)]
    (now, then), sizes = medians(*works, rounds=5), [peak_bytes(x) / 2**20 for x in works]
    result = f"{now:.2f} s and {sizes[0]:.0f} MiB; {then:.2f} s and {sizes[1]:.0f} MiB at {SECOND}"
    show("the verl adapter, `[1024, 8192]`, four data sources", result)
