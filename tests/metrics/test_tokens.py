import pytest
import torch

from rlmetrics import TokenCounts
from tests.support.data import computed


def test_padding_is_not_counted():
    found = computed(
        TokenCounts(),
        prompt_mask=torch.tensor([[0, 1, 1], [1, 1, 1]]),
        generation_mask=torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0]]),
        truncated=[True, False],
    )
    assert found == {
        "num_samples": 2,
        "num_prompt_tokens": 5,
        "num_gen_tokens": 5,
        "num_env_tokens": 0,
        "total_num_tokens": 10,
        "mean_prompt_length": 2.5,
        "min_prompt_length": 2,
        "max_prompt_length": 3,
        "mean_gen_tokens_per_sample": 2.5,
        "min_gen_tokens_per_sample": 1,
        "max_gen_tokens_per_sample": 4,
        "mean_total_tokens_per_sample": 2.5,
        "truncation_rate": 0.5,
        "padding_fraction": 4 / 14,
        "p50_gen_tokens_per_sample": 1,
        "p95_gen_tokens_per_sample": 4,
        "mean_turns": 1,
        "max_turns": 1,
    }


def test_env_tokens_are_not_generated_and_not_padding():
    found = computed(
        TokenCounts(),
        prompt_lengths=[2],
        generation_mask=[[1, 1, 0, 0, 1]],
        env_mask=[[0, 0, 1, 1, 0]],
    )
    assert (found["num_gen_tokens"], found["num_env_tokens"], found["total_num_tokens"]) == (
        3,
        2,
        7,
    )
    assert (found["mean_total_tokens_per_sample"], found["padding_fraction"]) == (5, 0)


@pytest.mark.parametrize(
    ("prompt", "generation", "padding"),
    [([1, 1, 0, 0], [0, 0, 1, 0], 1 / 4), ([0, 0, 1, 1], [1, 0, 0, 0], 5 / 8)],
    ids=["masks over one sequence", "separate tensors of one width"],
)
def test_slots_count_once(prompt, generation, padding):
    found = computed(TokenCounts(), prompt_mask=[prompt], generation_mask=[generation])
    assert found["padding_fraction"] == padding


def test_counts_survive_a_cast_and_pass_2_to_the_40():
    counts = TokenCounts().to(torch.bfloat16)
    counts.update(prompt_lengths=[0], generation_lengths=[2048])
    assert computed(counts, prompt_lengths=[0], generation_lengths=[1])["num_gen_tokens"] == 2049
    found = computed(counts, prompt_lengths=torch.tensor([2**45]), generation_lengths=[0])
    assert found["total_num_tokens"] == 2**45 + 2049
    assert not {"truncation_rate", "padding_fraction"} & found.keys()


def test_an_empty_generation_is_a_sample():
    found = computed(TokenCounts(), prompt_lengths=[3], generation_mask=torch.zeros(1, 0))
    assert (found["num_samples"], found["max_gen_tokens_per_sample"]) == (1, 0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "`prompt_mask` and `prompt_lengths`; got neither"),
        ({"prompt_mask": [[1]], "prompt_lengths": [1]}, "got both"),
        ({"prompt_mask": [3]}, "prompt_lengths"),
        ({"prompt_lengths": [1, 2]}, r"`prompt_lengths` has shape \[2\].*\[1, 2\]"),
        ({"prompt_mask": [[1], [1]]}, r"`generation_mask` has shape \[1, 2\].*\[2, 1\]"),
        ({"prompt_lengths": [1], "truncated": [0, 1]}, "truncated"),
    ],
)
def test_bad_calls(inputs, message):
    with pytest.raises(ValueError, match=message):
        TokenCounts().update(generation_mask=[[1, 1]], **inputs)
