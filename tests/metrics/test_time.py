import math

import pytest
import torch

from rlmetrics import StepTime, Throughput
from tests.support.data import Clock


def test_step_time_measures_blocks_and_not_what_lies_between():
    clock = Clock()
    step_time = StepTime(clock=clock)
    for seconds in (1, 2):
        with step_time.measure():
            clock.wait(seconds)
        clock.wait(30)
    assert step_time(torch.tensor(6.0)) == 6
    assert step_time.compute() == 3


def test_throughput_is_a_ratio_of_sums():
    throughput = Throughput(num_devices=2)
    assert throughput(100, 1.0) == 50
    assert throughput(torch.tensor(100), 9.0) == pytest.approx(100 / 18)
    assert throughput.compute() == 10


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf, torch.ones(2)])
def test_bad_times_are_refused(seconds):
    with pytest.raises(ValueError, match="seconds"):
        StepTime().update(seconds)


@pytest.mark.parametrize("devices", [0, -1, 1.5, True])
def test_bad_device_counts_are_refused(devices):
    with pytest.raises(ValueError, match="num_devices"):
        Throughput(devices)
