import time

import pytest
import torch
import torch.distributed as dist

from rlmetrics import RLTracker
from tests.support.data import (
    FAMILIES,
    Clock,
    assert_same,
    real_rollout,
    record,
    rollout,
    take,
    without_times,
)
from tests.support.fitting import tokens
from tests.support.ranks import Collectives, on_ranks

ROWS_PER_RANK = {1: [24], 2: [4, 20], 3: [16, 0, 8], 4: [0, 4, 12, 8]}


def _split_one_data_set(rank, size):
    tracker, batch = RLTracker(), rollout()
    with Collectives() as recording:
        # Each family is dealt differently, and each rank has its own order and batch size.
        for index in torch.arange(len(FAMILIES)).roll(rank).tolist():
            mine = torch.arange(24).split(ROWS_PER_RANK[size])[(rank + index // 2) % size]
            for rows in mine.split(4 * (rank + 1)) if len(mine) else ():
                with tracker.phase("generation"):
                    record(tracker, take(batch, rows), [FAMILIES[index]])
    with Collectives() as reporting:
        logs = tracker.step()
        extras = tracker.diagnose().cause, tracker.state_dict(), tracker.summary()
    return logs, extras, (recording.count, reporting.count)


@pytest.mark.parametrize("size", ROWS_PER_RANK)
def test_the_same_numbers_on_any_number_of_ranks(size):
    single = RLTracker()
    record(single, rollout())
    results = on_ranks(size, _split_one_data_set)
    logs, _, collectives = results[0]
    assert results == [results[0]] * size
    assert_same(without_times(logs), without_times(single.step()))
    assert collectives == (0, min(1, size - 1))


def _known_cases(rank, size):
    clock, found = Clock(), {}
    tracker = RLTracker(prefix="", clock=clock)

    tracker.record_logprobs([-9.0 if rank == 0 else -1.0], [-1.0])
    found["largest"] = tracker.step()["logprob_abs_diff_max"]

    if rank < 2:
        tracker.record_tokens(**tokens([10, 1000][rank]))
    found["uneven"] = tracker.step()

    if rank == 0:
        tracker.record_tokens(**tokens(2))
        tracker.record_tokens(**tokens(3))
    found["one rank"] = tracker.step()["total_num_tokens"]

    generation = 9 if rank == 2 else 1
    with tracker.phase("generation"):
        clock.wait(generation)
    with tracker.phase("training"):
        clock.wait(10 - generation)
    found["straggler"] = tracker.step()

    tracker.record_logprobs(
        **take(real_rollout("padding__no_attention_mask"), slice(4 * rank, 4 * rank + 4))
    )
    tracker.step()
    found["cause"] = tracker.diagnose().cause

    tracker.record_tokens(**tokens(-1 if rank == 3 else 1))
    with pytest.raises(ValueError, match="generation_lengths"):
        tracker.step()
    found["after refusal"] = tracker.step()["total_num_tokens"]

    replicated = RLTracker(prefix="", clock=clock, is_replica=rank % 2 == 1)
    replicated.record_tokens(**tokens(100))
    clock.wait(1)
    found["replicas"] = replicated.step()

    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    paired = RLTracker(prefix="", clock=clock, process_group=pair)
    paired.record_tokens(**tokens(rank))
    with paired.phase("generation"):
        clock.wait(rank)
    found["pair"] = paired.step()

    with pytest.raises(ValueError, match="Ranks 0 and 1 built their trackers with different"):
        RLTracker(phases=["a", "b"] if rank else ["b", "a"]).step()
    return found


def test_known_cases_on_four_ranks():
    for rank, found in enumerate(on_ranks(4, _known_cases)):
        assert (found["largest"], found["one rank"], found["after refusal"]) == (8, 5, 3)
        assert found["uneven"]["total_num_tokens"] == 1010
        assert found["uneven"]["token_imbalance"] == 1000 / (1010 / 4)
        assert found["straggler"] == {
            "step_time": 10,
            "time/generation": 9,
            "time/training": 1,
            "time/other": 0,
            "generation_time_imbalance": 3,
            "slowest_generation_rank": 2,
            "cumulative_tokens": 1015,
        }
        assert found["cause"] == "padding"
        keys = ("total_num_tokens", "throughput_per_gpu", "token_imbalance")
        assert [found["replicas"][key] for key in keys] == [200, 50, 1]
        keys = ("total_num_tokens", "slowest_generation_rank")
        assert [found["pair"][key] for key in keys] == [[1, 1], [5, 3]][rank // 2]


def _alternate(rank, size):
    tracker = RLTracker(prefix="")
    tracker.step()
    began, reported = time.perf_counter(), 0
    for step in range(6):
        with tracker.phase("generation"):
            time.sleep(0.4 if step % 2 == rank else 0.01)
        reported += tracker.step()["step_time"]
    return reported, time.perf_counter() - began


def test_times_add_up_to_the_wall_clock_when_the_slow_rank_alternates():
    for reported, wall in on_ranks(2, _alternate):
        assert reported == pytest.approx(wall, rel=0.1)
