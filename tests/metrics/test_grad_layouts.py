"""On a layout that hides a part of the gradient, the norm is true or refused on every rank."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

from rlmetrics import GradNorm, RLTracker
from tests.support.ranks import Collectives, on_ranks

OUTERMOST = "Pass the outermost FullyShardedDataParallel"


class Agent(nn.Module):
    """The critic is larger than the policy, so one of two ranks holds no part of the policy."""

    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1))
        self.critic = nn.Linear(3, 40)

    def forward(self, inputs):
        return self.policy(inputs).square().sum() + self.critic(inputs).square().sum()


def true_norm(module):
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    return math.sqrt(sum(gradient.double().square().sum() for gradient in gradients))


def norm_or_refusal(module):
    tracker = RLTracker(prefix="")
    with Collectives() as collectives:
        try:
            tracker.record_gradients(module)
        except ValueError as error:
            return str(error)
    assert collectives.count == 0
    return tracker.step().get("grad_norm")


def _inner_modules(rank, size, use_orig_params):
    def wrap(module, strategy=ShardingStrategy.FULL_SHARD, **settings):
        settings |= {"use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(module, sharding_strategy=strategy, **settings)

    def wrap_layers(agent, *indices):
        for index in indices:
            agent.policy[index] = wrap(agent.policy[index])
        return wrap(agent)

    def wrap_policy(agent):
        agent.policy = wrap(agent.policy)
        return wrap(agent)

    def wrap_the_rest_frozen(agent):
        agent.critic = wrap(agent.critic)
        return wrap_layers(agent, 0, 2)

    layouts = {
        "outer only": wrap,
        "gradients only": lambda agent: wrap(agent, ShardingStrategy.SHARD_GRAD_OP),
        "mixed precision": lambda agent: wrap(agent, mixed_precision=MixedPrecision(torch.float64)),
        "some layers": lambda agent: wrap_layers(agent, 0, 2),
        "every layer": lambda agent: wrap_layers(agent, 0, 1, 2),
        "own wrapper": wrap_policy,
        "the rest frozen": wrap_the_rest_frozen,
        "ignored": lambda agent: wrap(agent, ignored_states=[agent.policy]),
        "unsharded": lambda agent: wrap(agent, ShardingStrategy.NO_SHARD),
    }
    inputs, results = torch.randn(6, 3), {}
    for name, layout in layouts.items():
        plain = Agent()
        plain.policy[1].requires_grad_(name != "the rest frozen")
        agent = copy.deepcopy(plain)
        model = layout(agent)
        for module in (model, plain):
            module(inputs).backward()
        results[name] = {
            "policy": (norm_or_refusal(agent.policy), true_norm(plain.policy)),
            "agent": (norm_or_refusal(agent), true_norm(plain)),
            "wrapper": (norm_or_refusal(model), true_norm(plain)),
        }
    return results


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_module_inside_fsdp1_has_its_true_norm_or_is_refused_on_every_rank(use_orig_params):
    hidden = ["outer only", "gradients only", "mixed precision", "some layers"]
    refused = {(name, "policy") for name in hidden}
    if use_orig_params:
        refused |= {(name, "agent") for name in [*hidden, "every layer", "own wrapper", "ignored"]}
    else:
        refused.add(("unsharded", "policy"))
    for results in on_ranks(2, _inner_modules, use_orig_params):
        for name, parts in results.items():
            for part, (found, expected) in parts.items():
                if (name, part) in refused:
                    assert OUTERMOST in str(found), (name, part)
                else:
                    assert found == pytest.approx(expected, rel=1e-5), (name, part)


def marked(**marks):
    layer = nn.Linear(2, 1, bias=False)
    layer(torch.tensor([3.0, 4.0])).backward()
    vars(layer.weight).update(marks)
    return layer


def _marked_and_gathered(rank, size):
    marks = [
        {"tensor_model_parallel": True},
        {"allreduce": False},
        {"_is_sharded": True},
        {"tensor_model_parallel": False, "allreduce": True, "_is_sharded": False},
    ]
    model = FullyShardedDataParallel(Agent(), use_orig_params=True, device_id=torch.device("cpu"))
    model(torch.ones(1, 3)).backward()
    with model.summon_full_params(model, with_grads=True):
        gathered = norm_or_refusal(model)
    return *(norm_or_refusal(marked(**mark)) for mark in marks), gathered


def test_other_frameworks_shards_and_gathered_gradients_are_refused():
    for tensor, expert, shard, replicated, gathered in on_ranks(2, _marked_and_gathered):
        assert "tensor or expert parallelism" in tensor
        assert expert == tensor
        assert "XLA" in shard
        assert replicated == 5
        assert "summon_full_params" in gathered


def test_one_process_holds_every_shard_but_main_grad_is_refused():
    metric = GradNorm()
    metric.update(marked(tensor_model_parallel=True))
    with pytest.raises(ValueError, match=r"`module`.*`main_grad`.*gradient clipping"):
        metric.update(marked(main_grad=torch.ones(1, 2)))
    assert metric.compute() == 5
