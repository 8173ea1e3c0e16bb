import pytest
import torch

from rlmetrics.functional import build_generation_mask


@pytest.mark.parametrize(
    ("ids", "eos", "pad", "mask", "truncated"),
    [
        ([5, 6, 2, 0, 0], 2, 0, [1, 1, 1, 0, 0], False),
        ([5, 2, 2, 2, 2], 2, 2, [1, 1, 0, 0, 0], False),
        ([2, 2, 2], 2, 2, [1, 0, 0], False),
        ([5, 3, 6, 2], [2, 3], None, [1, 1, 0, 0], False),
        ([5, 6, 7], 2, 0, [1, 1, 1], True),
        ([0, 5, 0, 6, 0], 2, 0, [0, 1, 1, 1, 0], True),
        ([0, 0], 2, 0, [0, 0], False),
        ([], 2, 0, [], False),
    ],
)
def test_mask_and_flags(ids, eos, pad, mask, truncated):
    found = build_generation_mask(torch.tensor([ids], dtype=torch.long), eos, pad)
    assert (found[0].tolist(), found[1].tolist()) == ([mask], [truncated])


def test_it_does_not_wait_for_the_device():
    mask, _ = build_generation_mask(torch.ones(2, 3, dtype=torch.long, device="meta"), [1, 2], 0)
    assert mask.is_meta


@pytest.mark.parametrize("eos", [None, [], -1, "2"])
def test_bad_stop_ids_are_refused(eos):
    with pytest.raises(ValueError, match="eos_token_id"):
        build_generation_mask(torch.ones(2, 3, dtype=torch.long), eos)
