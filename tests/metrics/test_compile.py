import pytest
import torch
from torch._dynamo.utils import counters

from rlmetrics import LogprobMismatch, RLTracker
from tests.support import dashboard, reference
from tests.support.data import arguments, assert_same, computed, rollout
from tests.support.ranks import run_script


@pytest.mark.filterwarnings("error:rlmetrics")
def test_one_compilation_serves_every_shape_and_gives_the_eager_values():
    before = counters["stats"]["unique_graphs"]
    shapes = [(1, 1), (1, 300), (2, 256), (3, 171), (8, 64), (5, 999), (64, 8), (7, 13), (40, 4001)]
    for seed, (rows, length) in enumerate([*shapes, (4, 512), (2, 3)]):
        inputs = arguments("logprobs", rollout(seed, rows, length))
        if seed % 2:
            inputs["sampler_logprobs"] = inputs["sampler_logprobs"].bfloat16()
        compiled, eager = LogprobMismatch(compile=True), LogprobMismatch()
        assert_same(computed(compiled, **inputs), computed(eager, **inputs), rel=1e-5)
        assert compiled.diagnose().cause == eager.diagnose().cause

    s = torch.full((2, 131_072), -1.0)
    for gap in (1e-5, 0.013, 0.49, 0.51, 20):
        found = computed(LogprobMismatch(compile=True), s - gap, s)
        expected = reference.divergences(s[0, :1] - gap, s[0, :1])
        assert_same({key: found[key] for key in expected}, expected, rel=1e-5)

    with pytest.warns(UserWarning, match="3 tokens"):
        bad = torch.tensor([[-1, torch.nan], [-torch.inf, 2]])
        assert computed(LogprobMismatch(compile=True), bad, s[:, :2])["gen_kl_error"] == 0
    assert counters["stats"]["unique_graphs"] - before == 1


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_slices_turns_and_groups_equal_numpys():
    step = dashboard.make_step(1)
    settings = {"pass_k": dashboard.PASS_K, "pass_threshold": dashboard.PASS_THRESHOLD}
    tracker = RLTracker(prefix="", compile=True, **settings)
    for batch in step:
        for call in dashboard.calls(batch, "padded"):
            dashboard.record(tracker, *call)
    wanted = dashboard.as_logs(dashboard.expected(step, None))
    assert not dashboard.differences(tracker.step(), wanted)


def test_without_a_compiler_it_warns_once_and_runs_eagerly(tmp_path):
    (script := tmp_path / "job.py").write_text("""
import os, warnings, torch, torch._inductor.config, rlmetrics
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.getcwd()
torch._inductor.config.cpp.cxx = (os.path.abspath("missing"),)
warnings.simplefilter("always", UserWarning)
metric = rlmetrics.LogprobMismatch(compile=True)
for _ in range(3):
    metric.update(torch.full((4, 4), -15.0), torch.full((4, 4), -5.0))
print(f"{metric.compute()['js_divergence_error']:.4f}")
""")
    output = run_script(script)
    assert output.count("failed, so it runs eagerly. ") == 1
    assert "4.3069" in output


def test_recording_inside_the_users_compiled_step():
    tracker, metric = RLTracker(prefix=""), LogprobMismatch()

    @torch.compile(backend="aot_eager")
    def step(logprobs):
        with tracker.phase("training"):
            doubled = 2 * logprobs
        tracker.record_logprobs(doubled, logprobs)
        tracker.record_rewards(logprobs.sum(1))
        metric(doubled, logprobs)
        return tracker.step()

    for length in range(2, 14):
        assert step(-torch.ones(2, length))["compared_tokens"] == 2 * length
    assert metric.compute()["logprob_diff_mean"] == -1
