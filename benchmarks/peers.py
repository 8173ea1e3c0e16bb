"""What a user runs today to get the mismatch keys."""

import ast
import importlib.metadata
import math
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def _from_verl(path: str, names: set[str], scope: dict[str, Any]) -> dict[str, Any]:
    """Run definitions from the installed verl. Importing it would need Ray and much else."""
    file = importlib.metadata.distribution("verl").locate_file(path)
    module = ast.parse(file.read_text())
    module.body = [
        node
        for node in module.body
        if (isinstance(node, ast.FunctionDef) and node.name in names)
        or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names)
    ]
    scope = {"torch": torch, **vars(typing), **scope}
    exec(compile(module, str(file), "exec"), scope)
    return scope


def verl_metrics() -> Callable[[Tensor, Tensor, Tensor], dict[str, float]]:
    helpers = _from_verl("verl/utils/torch_functional.py", {"masked_mean", "masked_sum"}, {})
    function: Callable[..., dict[str, float]] = _from_verl(
        "verl/trainer/ppo/rollout_corr_helper.py",
        {"compute_offpolicy_metrics", "SAFETY_BOUND"},
        {"verl_F": SimpleNamespace(**helpers)},
    )["compute_offpolicy_metrics"]
    return function


def nemo_metrics(trainer: Tensor, sampler: Tensor, mask: Tensor) -> dict[str, float]:
    """NeMo RL's five keys in plain PyTorch, sharing what they can."""
    tokens = mask.sum()

    def mean(values: Tensor) -> float:
        return ((values * mask).sum() / tokens).item()

    def k3(x: Tensor) -> Tensor:
        return x.exp() - 1 - x

    gap = trainer - sampler
    ratio = gap.exp()
    mixture = torch.logaddexp(trainer, sampler) - math.log(2)
    return {
        "token_mult_prob_error": mean(gap.abs().exp()),
        "gen_kl_error": mean(ratio - 1 - gap),
        "policy_kl_error": mean(k3(-gap)),
        "js_divergence_error": mean(k3(trainer - mixture) + k3(sampler - mixture)) / 2,
        "sampling_importance_ratio": mean(ratio),
    }


def has_verl() -> bool:
    return any(importlib.metadata.distributions(name="verl"))


def mismatch_peer() -> Callable[..., None]:
    verl = verl_metrics()

    def both(trainer_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, **_: Any) -> None:
        verl(trainer_logprobs, sampler_logprobs, mask)
        nemo_metrics(trainer_logprobs, sampler_logprobs, mask)

    return both
