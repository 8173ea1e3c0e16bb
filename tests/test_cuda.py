"""What only a GPU can show. Skipped without one."""

import contextlib

import pytest
import torch

from rlmetrics import RLTracker, StepTime
from tests.callbacks.test_strategies import LAYOUTS, assert_trains_like_one_process, train
from tests.support.data import assert_same, record, rollout, without_times
from tests.support.ranks import Collectives, on_ranks

pytestmark = pytest.mark.cuda(1)


def on_gpu(batch):
    return {name: values.cuda() for name, values in batch.items()}


def logs_on_cpu(batch):
    tracker = RLTracker()
    record(tracker, batch)
    return without_times(tracker.step())


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("shape", [(24, 40), (300, 4001)])
def test_recording_never_waits_and_gives_the_cpus_values(compile, shape):
    batch, tracker = rollout(0, *shape), RLTracker(compile=compile)
    inputs = on_gpu(batch) | {"env_lengths": batch["env_lengths"]}
    layer = torch.nn.Linear(2, 1, bias=False).cuda()
    layer(torch.tensor([3.0, 4.0]).cuda()).backward()
    record(tracker, inputs)  # compiling may wait
    tracker.step()
    with no_waiting(), tracker.phase("training"):
        record(tracker, inputs)
        tracker.record_gradients(layer)
    logs = tracker.step()
    assert logs["train/peak_memory_gib"] == torch.cuda.max_memory_allocated() / 2**30
    expected = logs_on_cpu(batch) | {"train/grad_norm": 5.0, "train/invalid_grad_norms": 0}
    expected["train/cumulative_tokens"] *= 2
    assert_same(without_times(logs), expected, rel=1e-4)


def test_queued_work_is_billed_to_the_phase_that_queued_it():
    torch.cuda.init()
    tracker, step_time = RLTracker(), StepTime()
    with step_time.measure():
        with no_waiting():
            with tracker.phase("generation"):
                torch.cuda._sleep(1_000_000_000)
            with tracker.phase("training"):
                pass
        logs = tracker.step()
    assert logs["train/time/generation"] > 0.2 > 10 * logs["train/time/training"]
    assert step_time.compute() == pytest.approx(logs["train/step_time"], rel=0.1)


def _report(rank, size):
    tracker = RLTracker()
    if rank == 0:
        record(tracker, on_gpu(rollout()))
    with Collectives() as collectives:
        return tracker.step(), collectives.count


@pytest.mark.cuda(2)
def test_one_nccl_collective_with_an_empty_rank():
    (logs, collectives), other = on_ranks(2, _report, backend="nccl")
    assert (logs, 1) == other and collectives == 1
    assert_same(without_times(logs), logs_on_cpu(rollout()), rel=1e-4)


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=pytest.mark.cuda(LAYOUTS[name][0])) for name in LAYOUTS]
)
def test_strategies_over_nccl(layout):
    size, *rest = LAYOUTS[layout]
    assert_trains_like_one_process(on_ranks(size, train, *rest, "cuda", backend="nccl"), rel=1e-4)
