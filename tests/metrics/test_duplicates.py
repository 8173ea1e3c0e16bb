"""The share of samples that are copies of others."""

import numpy as np
import pytest
import torch

from rlmetrics import LogprobMismatch, RLTracker
from rlmetrics.extend import Run
from tests.support.data import computed


def copies(distinct, each, seed=0):
    random = np.random.default_rng(seed)
    rows = [random.integers(50_000, size=random.integers(3, 12)) for _ in range(distinct)]
    return [rows[index] for index in random.permutation(distinct * each) % distinct]


def record(tracker, rows, *, padded=False):
    logprobs = [-torch.rand(len(row)) for row in rows]  # an engine's differ between copies
    if not padded:
        return tracker.record_logprobs(logprobs, logprobs, token_ids=rows)
    mask = torch.arange(12) >= 12 - torch.tensor([len(row) for row in rows])[:, None]
    ids = torch.randint(9, mask.shape).masked_scatter(mask, torch.from_numpy(np.concatenate(rows)))
    tracker.record_logprobs(logprobs, logprobs, mask, token_ids=ids)


@pytest.mark.parametrize(("distinct", "each"), [(40, 1), (20, 8), (511, 2), (3000, 1), (900, 4)])
def test_copies_across_forms_calls_and_workers(distinct, each):
    rows, tracker, worker = copies(distinct, each), RLTracker(prefix=""), RLTracker()
    record(tracker, rows[:11])
    record(tracker, rows[11:30], padded=True)
    record(worker, rows[30:])
    tracker.merge(worker.drain())
    assert tracker.step()["duplicate_sample_fraction"] == pytest.approx(1 - 1 / each, abs=1e-12)


def test_copies_need_the_same_order_and_the_same_step():
    run, logprobs = Run(prefix=""), -torch.rand(4, 3)
    ids = torch.tensor([[1, 2, 3], [3, 2, 1], [2, 1, 3], [1, 2, 3]])
    for _ in range(2):
        run.tracker.record_logprobs(logprobs, logprobs, token_ids=ids)
        run.end_step()
    assert run.take_row()["duplicate_sample_fraction"] == 0.25
    twice = logprobs.repeat(2, 1)
    assert computed(LogprobMismatch(), twice, twice)["duplicate_sample_fraction"] == 0.5


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_samples_without_a_valid_token_are_no_copies():
    sampler = -torch.rand(8, 5)
    trainer = sampler.index_fill(0, torch.arange(3), torch.nan)
    assert computed(LogprobMismatch(), trainer, sampler)["duplicate_sample_fraction"] == 0
