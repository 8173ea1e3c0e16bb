import math

import pytest
import torch

from rlmetrics import functional
from tests.support import reference

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("level", [-1e-4, -0.7, -21.0, -1000.0])
def test_every_token_is_within_1e5_of_exact_arithmetic(dtype, level):
    gaps = torch.cat(
        [
            torch.logspace(-5, math.log10(20), 60),
            torch.linspace(0.01, 1, 60),
            torch.tensor([29.0, 31, 200]),
        ]
    )
    high, low = torch.full_like(gaps, level).to(dtype), (level - gaps.double()).to(dtype)
    trainer, sampler = torch.cat([high, low]), torch.cat([low, high])
    weighted, weights = functional.bounded_js_terms(trainer, sampler)
    pairs = list(zip(reference.exact(trainer), reference.exact(sampler), strict=True))
    for found, definition in [
        (functional.js_divergence(trainer, sampler), reference.js),
        (functional.gen_kl(trainer, sampler), lambda t, s: reference.k3(t - s)),
        (functional.policy_kl(trainer, sampler), lambda t, s: reference.k3(s - t)),
        (weighted / weights, lambda t, s: reference.bounded_js([t - s])),
    ]:
        expected = [float(definition(t, s)) if t != s else 0.0 for t, s in pairs]
        assert found.tolist() == pytest.approx(expected, rel=1e-5, abs=0)


def test_the_textbook_formula_is_nan_where_ours_is_right():
    t, s = torch.tensor([-110.0, -200.0]), torch.tensor([-110.0, -201.0])
    mixture = torch.log(0.5 * t.exp() + 0.5 * s.exp())
    textbook = sum((x - mixture).exp() - (x - mixture) - 1 for x in (t, s)) / 2
    assert textbook.isnan().all()
    assert functional.js_divergence(t, s).tolist() == pytest.approx([0, 0.12011451], rel=1e-6)


@pytest.mark.parametrize("function", [functional.js_divergence, functional.gen_kl])
def test_gradients_flow(function):
    trainer = torch.tensor([-1.001, -3.0, -0.1], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: function(t, -torch.ones_like(t)), trainer)


def test_validity_is_judged_on_both_sides():
    values = torch.tensor([0, 0.009, -9983, 0.02, -9984, -9999, math.nan, math.inf, -math.inf])
    expected = [True] * 3 + [False] * 6
    assert functional.valid_logprobs(values, -torch.ones(9)).tolist() == expected
    assert functional.valid_logprobs(-torch.ones(9), values).tolist() == expected


def test_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\[2, 3\].*\[2, 1\]"):
        functional.js_divergence(torch.zeros(2, 3), torch.zeros(2, 1))
