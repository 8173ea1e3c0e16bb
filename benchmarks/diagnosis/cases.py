"""A labelled batch, and the arguments of `rlmetrics.diagnose` that it becomes."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.diagnosis.scoring import Row

LAYOUTS = ("padded", "padded", "padded", "turns", "packed")
WORKERS = 4


@dataclass(frozen=True)
class Case:
    causes: tuple[str, ...]
    setting: str
    rows: list[Row]
    temperature: float | None = None
    allowed: tuple[str, ...] = ()  # causes that are fair to name as well, but not asked for
    layouts: tuple[str, ...] = LAYOUTS  # those in which this fault can occur
    pack_size: int | None = None
    one_worker: tuple[int, ...] = ()  # rows that must share a worker


def as_saved(case: Case, tool_gap: tuple[int, int]) -> dict[str, Any]:
    """Draw the layout, lag and workers by chance, so that none of them gives the label away."""
    rows, layout = case.rows, random.choice(case.layouts)
    masks = [torch.ones(len(row.tokens), dtype=torch.bool) for row in rows]
    if layout == "turns":
        for mask in masks:
            mask[slice(*tool_gap)] = False
    columns: dict[str, list[Tensor]] = {
        "trainer_logprobs": [row.trainer for row in rows],
        "sampler_logprobs": [r.sampler * mask for r, mask in zip(rows, masks, strict=True)],
        "mask": masks,
        "token_ids": [torch.tensor(row.tokens) for row in rows],
        "trainer_entropy": [row.entropy for row in rows],
    }
    inputs: dict[str, Any]
    if layout == "packed":
        inputs = {name: torch.cat(values) for name, values in columns.items()}
        inputs["cu_seqlens"] = torch.tensor([0, *map(len, masks)]).cumsum(0)
    else:
        inputs = {name: pad_sequence(values, batch_first=True) for name, values in columns.items()}
    prompts = torch.tensor([len(row.prompt) for row in rows])
    inputs["prompt_mask"] = torch.arange(int(prompts.max()), 0, -1) <= prompts[:, None]
    inputs["policy_lag"] = random.choice((0, 0, 1))

    order = random.sample(range(len(rows)), len(rows))
    order.sort(key=lambda row: row not in case.one_worker)
    names = random.sample([f"w{worker}" for worker in range(WORKERS)], WORKERS)
    workers = [names[order.index(row) * WORKERS // len(rows)] for row in range(len(rows))]
    inputs["by"] = {"worker": workers}
    return {
        "inputs": inputs,
        "causes": list(case.causes),
        "allowed": list(case.allowed),
        "temperature": case.temperature,
        "setting": case.setting,
        "worker": names[0] if case.one_worker else None,
        "pack_size": case.pack_size or random.choice((4, len(rows)))
        if layout == "packed"
        else None,
    }
