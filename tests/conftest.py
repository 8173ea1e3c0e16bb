import os

import pytest
import torch

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("cuda"):
        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPU(s)")


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
