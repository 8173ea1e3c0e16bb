import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlmetrics import LogitDivergence
from rlmetrics.functional import logit_divergence
from tests.support import reference
from tests.support.data import computed

INF = math.inf


@pytest.mark.parametrize("gap", [1e-3, 0.1, 0.3, 5, 100])
@pytest.mark.parametrize("spread", [0.1, 3, 10])
@pytest.mark.parametrize("offset", [0, 40])
def test_each_token_matches_mpmath(gap, spread, offset):
    sampler = spread * torch.randn(4, 200)
    trainer = sampler + gap * torch.randn(4, 200) + offset
    js, kl, agrees = logit_divergence(trainer, sampler)
    for row in range(4):
        expected = reference.logit_divergences(trainer[row], sampler[row])
        assert (js[row].item(), kl[row].item()) == pytest.approx(expected, rel=1e-3, abs=0)
    assert agrees.tolist() == (trainer.argmax(1) == sampler.argmax(1)).tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_real_vocabulary_with_a_mask_matches_float64(dtype):
    sampler = 3 * torch.randn(2, 4, 49_152)
    trainer, sampler = (sampler + 1e-3 * torch.randn_like(sampler)).to(dtype), sampler.to(dtype)
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]]).bool()
    p, q = (x[:, :-1][mask].double().softmax(-1) for x in (trainer, sampler))
    js = (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(-1) / 2
    kl = (q * (q / p).log()).sum(-1)
    trainer[0, 2] = torch.nan
    found = computed(LogitDivergence(), trainer[:, :-1], sampler[:, :-1], mask)
    expected = {"js_mean": js.mean(), "js_max": js.max(), "kl_mean": kl.mean(), "kl_max": kl.max()}
    for key, value in expected.items():
        assert found[f"logit_{key}"] == pytest.approx(float(value), rel=1e-3, abs=0)


@pytest.mark.parametrize("minus_inf", [-INF, -1e9, torch.finfo(torch.float32).min])
def test_infinite_kl_is_counted_and_not_averaged(minus_inf):
    first, second, even = torch.tensor([[0, minus_inf], [minus_inf, 0], [0, 0]])
    assert computed(LogitDivergence(), first, first)["logit_js_mean"] == 0
    apart = computed(LogitDivergence(), first, second)
    assert apart["logit_js_mean"] == pytest.approx(math.log(2))
    assert "logit_kl_mean" not in apart

    found = computed(LogitDivergence(), torch.stack([first, even]), torch.stack([even, first]))
    assert found["infinite_logit_kl_tokens"] == 1
    assert found["logit_kl_mean"] == found["logit_kl_max"] == pytest.approx(math.log(2))
    assert found["logit_js_mean"] == pytest.approx(reference.logit_divergences(first, even)[0])


def test_rows_that_are_no_distribution_are_counted():
    trainer = torch.tensor([[0, 1], [math.nan, 0], [INF, 0], [-INF, -INF]])
    with pytest.warns(UserWarning, match="invalid_logit_tokens"):
        found = computed(LogitDivergence(), trainer, torch.tensor([[0.0, 1]] * 4))
    assert (found["invalid_logit_tokens"], found["logit_js_mean"]) == (3, 0)


def test_no_temporary_grows_with_the_tokens():
    class LargestNewTensor(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.size = max(self.size, result.numel())
            return result

    sizes = []
    for rows in (4, 20):
        logits = torch.randn(rows, 9, 20_000, dtype=torch.bfloat16)[:, :-1]
        with LargestNewTensor() as largest:
            LogitDivergence().update(logits, logits)
        sizes.append(largest.size)
    assert sizes[0] == sizes[1]


def test_different_vocabularies_are_refused():
    with pytest.raises(ValueError, match=r"\[2, 5\].*\[2, 6\]"):
        LogitDivergence().update(torch.zeros(2, 5), torch.zeros(2, 6))


@pytest.mark.parametrize("gap", [1e-3, 0.99, -0.99, 1.01])
def test_the_series_and_the_closed_form_agree_with_mpmath(gap):
    sampler = torch.tensor([[0.0, -6.0]])
    trainer = sampler + torch.tensor([0, gap])
    expected = reference.logit_divergences(trainer, sampler)
    # A row with a large gap sends the whole block down the closed form, the only path on a GPU.
    for extra in (torch.zeros(0, 2), torch.tensor([[0.0, 9.0]])):
        js, kl, _ = logit_divergence(torch.cat([trainer, extra]), torch.cat([sampler, -extra]))
        assert (js[0].item(), kl[0].item()) == pytest.approx(expected, rel=1e-3, abs=0)
