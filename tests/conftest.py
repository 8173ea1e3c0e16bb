"""A process runs either the CUDA tests, if TEST_DEVICE is set, or the others with no GPU in sight.

Once CUDA is initialised, which even a Trainer on the CPU brings about, reports gain
`peak_memory_gib` and are timed by events. That cannot be undone, so the two kinds never mix.
"""

import functools
import gc
import inspect
import os
import re

import pytest
import torch
from click.testing import CliRunner, Result

DEVICE = os.environ.get("TEST_DEVICE")
NO_DEVICE = 77  # the Makefile knows this exit code
SLOW_NAMES = {
    "on_ranks",
    "run_python",
    "run_script",
    "started",
    "subprocess",
    "webdriver",
    "save_tiny_model",
}
SLOW_TESTS = r"examples/|trl|compil|test_(deepspeed|strategies|loggers|page)\.py"

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"
torch.set_num_threads(1)
if DEVICE != "cuda":
    os.environ.setdefault("TEST_HIDDEN_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The compiler would import torch again in each worker, and for each instruction set it tries.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# Before click 8.2, its runner mixes the two streams, or else leaves standard error out of `output`.
if "mix_stderr" in inspect.signature(CliRunner).parameters:
    CliRunner.__init__ = functools.partialmethod(CliRunner.__init__, mix_stderr=False)
    Result.output = property(lambda result: result.stdout + result.stderr)


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "Unused without pytest-timeout")


def pytest_sessionstart(session):
    if DEVICE not in (None, "cuda", "cpu"):
        pytest.exit(f"The device must be cuda or cpu, got {DEVICE!r}.", NO_DEVICE)
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.exit(
            f"No GPU: torch {torch.__version__} finds no CUDA device. Choose another Python with "
            "PYTHON=..., or rehearse with `make test-gpu DEVICE=cpu`.",
            NO_DEVICE,
        )


def pytest_report_header():
    if DEVICE == "cuda":
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        return f"torch {torch.__version__} on {gpus}"


def pytest_itemcollected(item):
    """Mark as slow whatever starts a process, a browser or a compiler, or loads a model."""
    fixtures = getattr(item, "_fixtureinfo", None)
    functions = [each[-1].func for each in fixtures.name2fixturedefs.values()] if fixtures else []
    functions.append(getattr(item, "function", None))
    names = {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}
    if names & SLOW_NAMES or re.search(SLOW_TESTS, item.nodeid):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Keep the libraries' million objects from the garbage collector, which is slow on them."""
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        # Files with slow tests start first, so that the processes of a parallel run end together.
        slow_files = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: item.path not in slow_files)
    if DEVICE:
        config.hook.pytest_deselected(items=[i for i in items if not i.get_closest_marker("cuda")])
        items[:] = [item for item in items if item.get_closest_marker("cuda")]


def pytest_runtest_setup(item):
    for mark in item.iter_markers("cuda"):
        if not DEVICE:
            pytest.skip("runs in a process of its own, as under `make test-gpu`")
        if DEVICE == "cuda" and torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPU(s)")
    if DEVICE == "cpu" and item.get_closest_marker("cuda_only"):
        pytest.skip("needs CUDA itself")


def pytest_runtest_logreport(report):
    # A later test may hang until the process is killed, and pytest's summary with it.
    if DEVICE and report.failed:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
