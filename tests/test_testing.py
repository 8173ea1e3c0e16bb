import pytest
import torch
from torch.testing._comparison import default_tolerances

from rlmetrics.testing import assert_close, assert_logprob_parity, tolerances
from tests.support.data import real_rollout
from tests.support.ranks import run_python


def to_10_bits(values):
    """Round float32 to TF32's mantissa."""
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
        torch.complex64,
        torch.int64,
        torch.bool,
    ],
)
def test_the_tolerances_are_torchs(dtype):
    assert tolerances(dtype, tf32=False) == default_tolerances(dtype)
    changed = dtype in (torch.float32, torch.complex64)
    assert tolerances(dtype, tf32=True) == default_tolerances(torch.float16 if changed else dtype)


def test_none_reads_torchs_setting():
    code = """
import torch
from rlmetrics.testing import tolerances
matmul = torch.backends.cuda.matmul
def show(): print(tolerances(torch.float32)[0], end=" ")
show()
torch.set_float32_matmul_precision("high"); show()
matmul.allow_tf32 = False; show()
matmul.fp32_precision = "tf32"; show()
"""
    assert "1.3e-06 0.001 1.3e-06 0.001" in run_python("-W", "ignore", "-c", code)


def test_tf32_rounding_passes_and_a_real_error_does_not():
    inputs, weights = torch.rand(32, 16), torch.rand(16, 8)
    exact, rounded = inputs @ weights, to_10_bits(inputs) @ to_10_bits(weights)
    assert_close(rounded, exact, tf32=True)
    with pytest.raises(AssertionError):
        assert_close(rounded, exact, tf32=False)
    with pytest.raises(AssertionError):
        assert_close(rounded * 1.005, exact, tf32=True)


def test_containers_get_each_tensors_own_tolerance():
    expected = {"half": [torch.ones(2).bfloat16()], "double": torch.ones(2).double(), "loss": 1.0}
    assert_close(expected | {"half": [expected["half"][0] * 1.01]}, expected)
    with pytest.raises(AssertionError, match=r"at \['double'\]"):
        assert_close(expected | {"double": expected["double"] * 1.0001}, expected, tf32=True)
    with pytest.raises(AssertionError, match="keys"):
        assert_close({}, expected)


def test_parity_passes_noise_and_names_a_fault_with_its_worst_token():
    assert assert_logprob_parity(**real_rollout("noise__bf16_sampler")).cause == "noise"
    batch = real_rollout("sampling_filter__top_k_50")
    gaps = (batch["trainer_logprobs"] - batch["sampler_logprobs"]).abs().where(batch["mask"], 0)
    row, position = divmod(int(gaps.argmax()), 32)
    with pytest.raises(AssertionError, match=rf"(?s)sampling_filter.*:\n  \[{row}, {position}\]"):
        assert_logprob_parity(**batch)


def test_parity_fails_on_invalid_tokens_and_on_none():
    with pytest.raises(AssertionError, match=r"(?s)invalid.*\[0, 1\]: trainer -inf"):
        assert_logprob_parity([-1, -torch.inf], [-1, -2])
    with pytest.raises(AssertionError, match="No valid tokens"):
        assert_logprob_parity([-1.0], [-1.0], [0])


def test_parity_warns_when_it_passes_too_few_tokens_to_show_a_fault():
    trainer = -1 - torch.rand(60)
    with pytest.warns(UserWarning, match="too few tokens"):
        assert_logprob_parity(trainer, trainer + 0.05)
