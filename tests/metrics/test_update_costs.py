"""What a standalone metric's `update` costs on a simulated device, and what it may not lose."""

import pickle

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

from rlmetrics import JSDivergence, TokenCounts
from tests.support.data import METRICS, arguments, assert_same, numbers, rollout
from tests.support.simulated_device import simulated_device

UPDATES = 16


def mask(rows, length):
    return torch.arange(length) < torch.randint(1, length + 1, (rows, 1))


def logprobs(rows, length):
    trainer, sampler = -torch.rand(2, rows, length)
    return {"trainer_logprobs": trainer, "sampler_logprobs": sampler, "mask": mask(rows, length)}


def masks(rows, length):
    return {"prompt_mask": mask(rows, 64), "generation_mask": mask(rows, length)}


def fed(metric, calls):
    for call in calls:
        metric.update(**call)
    return metric


@pytest.mark.parametrize(
    ("make", "inputs"),
    [(JSDivergence, logprobs), (lambda: JSDivergence("bounded"), logprobs), (TokenCounts, masks)],
    ids=["logcosh", "bounded", "tokens"],
)
@pytest.mark.parametrize(("shape", "launches"), [((8, 256), 8), ((17, 4096), 30)])
def test_an_update_takes_few_launches_and_no_wait(make, inputs, shape, launches):
    torch.manual_seed(0)
    calls = [inputs(*shape) for _ in range(UPDATES)]
    expected, metric = numbers(fed(make(), calls).compute()), make()
    with simulated_device() as device:
        calls = device.put(calls)
        device.restart()
        (state,) = fed(metric, calls).metric_state.values()  # which leaves no work for later
        assert state.is_meta and device.waits == 0
        assert device.launches <= launches * UPDATES
        assert_same(numbers(metric.compute()), expected)


def test_a_running_window_of_slices_does_not_wait():
    running = Running(TokenCounts(), window=2)
    call = masks(4, 8) | {"by": {"env": torch.tensor([0, 1, 1, 2])}}
    with simulated_device() as device:
        calls = device.put([call] * 3)
        device.restart()
        fed(running, calls)
        assert device.waits == 0
        assert int(running.compute()["by_env/1/num_samples"]) == 4


@pytest.mark.parametrize("family", METRICS)
def test_many_updates_from_reused_buffers_equal_as_many_merged_states(family):
    metric, expected = METRICS[family](), METRICS[family]()
    buffers = rollout()
    for seed in range(35):
        batch = rollout(seed)
        for name, values in batch.items():
            buffers[name].copy_(values)
        metric.update(**arguments(family, buffers))
        expected.merge_state(fed(METRICS[family](), [arguments(family, batch)]))
    assert_same(numbers(metric.compute()), numbers(expected.compute()))


def test_a_bad_update_among_good_ones_costs_only_itself():
    calls = [{"prompt_lengths": [1], "generation_lengths": [length]} for length in (2, -1, 5)]
    counts = fed(TokenCounts(), calls)
    with pytest.raises(ValueError, match="generation_lengths"):
        counts.compute()
    assert numbers(counts.compute()).items() >= {"num_samples": 2, "num_gen_tokens": 7}.items()


def test_the_stages_are_counted_apart():
    call = {"prompt_lengths": [1], "generation_lengths": [2]}
    found = numbers(fed(TokenCounts(), [call, call | {"stage": "trained"}, call]).compute())
    assert (found["total_num_tokens"], found["num_trained_tokens"]) == (6, 3)


def test_a_collection_shares_every_update_between_equal_metrics():
    calls = [logprobs(2, 4) for _ in range(3)]
    collection = fed(MetricCollection({"a": JSDivergence(), "b": JSDivergence()}), calls)
    assert list(collection.compute_groups.values()) == [["a", "b"]]
    expected = float(fed(JSDivergence(), calls).compute())
    assert numbers(collection.compute()) == pytest.approx({"a": expected, "b": expected})


def test_a_pickle_does_not_grow_with_the_updates():
    one, many = (fed(JSDivergence(), [logprobs(8, 256)] * count) for count in (1, 20))
    assert len(pickle.dumps(many)) < len(pickle.dumps(one)) + 100


def test_updates_inside_a_compiled_module_all_count():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.divergence = JSDivergence()

        def forward(self, sampler):
            self.divergence.update(2 * sampler, sampler)
            return sampler + 1

    model, batches = Model(), -torch.rand(40, 2, 3)
    compiled = torch.compile(model, backend="eager")
    for batch in batches:
        compiled(batch)
    expected = (batches.double() / 2).cosh().log().mean()
    assert float(model.divergence.compute()) == pytest.approx(float(expected), rel=1e-6)
