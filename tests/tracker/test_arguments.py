"""Arguments that are declared once behave like written ones wherever they are taken."""

import inspect

import pytest
import torch

from rlmetrics import LogprobMismatch, RLTracker, diagnose
from rlmetrics.extend import Run
from rlmetrics.testing import assert_logprob_parity

LOGPROBS = -torch.rand(2, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([LOGPROBS] * 2, {"maks": None}, "unexpected keyword argument 'maks'"),
        ([LOGPROBS], {}, "missing a required argument: 'sampler_logprobs'"),
        ([LOGPROBS] * 4, {}, "too many positional arguments"),
        ([LOGPROBS] * 3, {"mask": None}, "multiple values for argument 'mask'"),
    ],
)
def test_a_miswritten_call_raises_even_where_bad_input_only_warns(args, kwargs, message):
    for method in (RLTracker(on_bad_input="warn").record_logprobs, LogprobMismatch().update):
        with pytest.raises(TypeError, match=f"{method.__name__}.*{message}"):
            method(*args, **kwargs)


@pytest.mark.parametrize("takes_settings", [RLTracker, Run])
def test_a_misspelt_setting_is_refused(takes_settings):
    with pytest.raises(TypeError, match="prefx"):
        takes_settings(prefx="")


@pytest.mark.parametrize("function", [diagnose, assert_logprob_parity])
def test_the_functions_take_the_arguments_of_update(function):
    shown = inspect.signature(function).parameters.keys() - {"kl_bands", "detectors"}
    assert shown == set(inspect.signature(LogprobMismatch.update).parameters) - {"self"}
    with pytest.raises(TypeError, match="maks"):
        function(LOGPROBS, LOGPROBS, maks=None)
