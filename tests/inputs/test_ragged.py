"""Ragged rows give the padded tensors' results, at a cost that follows their tokens."""

import random

import numpy as np
import pytest
import torch

from rlmetrics import JSDivergence, LogprobMismatch, PolicyStats, RewardStats, TokenCounts
from rlmetrics._inputs import rows as row_reader
from rlmetrics._inputs.lengths import count_lengths, read_lengths
from rlmetrics._inputs.tokens import RightPadded
from rlmetrics.testing import assert_logprob_parity
from tests.metrics.test_quiet import NoBlockingCopies
from tests.support.data import METRICS, assert_same, computed
from tests.support.operators import Operators

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*counted as `invalid")


def jagged(rows, device="cpu"):
    offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows).to(device), offsets.to(device))


def with_holes(rows, device="cpu"):
    """A jagged view whose rows lie between values that must never be read."""
    values = torch.cat([torch.cat([row.new_full((2,), 7), row]) for row in rows])
    lengths = torch.tensor([len(row) for row in rows])
    offsets = torch.cat([(lengths + 2).cumsum(0) - lengths, torch.tensor([len(values)])])
    return torch.nested.nested_tensor_from_jagged(
        *(x.to(device) for x in (values, offsets, lengths))
    )


def lists(rows):
    return [row.tolist() for row in rows]


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


FORMS = {
    "lists": lists,
    "tensors": list,
    "arrays": lambda rows: [row.numpy() for row in rows],
    "jagged": jagged,
    "jagged with holes": with_holes,
}


@pytest.fixture(params=["host", "device"])
def lengths_known_to(request, monkeypatch):
    """With "device", jagged tensors take a GPU's path, but on values that can be checked."""
    if request.param == "device":
        monkeypatch.setattr(row_reader, "_costs_no_wait", lambda _: False)
    return request.param


def logprobs(lengths):
    return list((-3 * torch.rand(sum(lengths), dtype=torch.float64)).split(lengths))


def flags(lengths, share=0.7):
    return list((torch.rand(sum(lengths)) < share).long().split(lengths))


def calls(lengths, prompts):
    """Each family's per-token arguments as rows, and its other arguments."""
    pair = {"trainer_logprobs": logprobs(lengths), "sampler_logprobs": logprobs(lengths)}
    policy = {name: logprobs(lengths) for name in ("logprobs", "old_logprobs", "entropy")}
    mask = {"mask": flags(lengths)}
    parts = {"prompt_mask": flags(prompts), "generation_mask": mask["mask"]}
    return [
        ("js", pair | mask, {}),
        ("logprobs", pair | mask | {"prompt_mask": flags(prompts, 1)}, {}),
        ("policy", policy | mask, {"advantages": torch.randn(len(lengths))}),
        ("policy", policy | mask | {"advantages": logprobs(lengths)}, {}),
        ("tokens", parts | {"env_mask": [1 - row for row in mask["mask"]]}, {}),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_forms_gives_the_padded_result(seed, lengths_known_to):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    count = choose.randint(0, 6)
    lengths, prompts = (
        choose.sample([*choose.choices([0, 1, 3, 9], k=count), 9], count + 1) for _ in range(2)
    )
    keep = {"sample_mask": [1, *choose.choices([0, 1, 1], k=count)]} if seed % 2 else {}
    forms = [*FORMS.values(), *[padded] * (seed % 3)]
    for family, rows, more in calls(lengths, prompts):
        whole = {name: padded(value) for name, value in rows.items()}
        variants = [(rows, whole)]
        if family != "tokens":
            ends = torch.tensor([choose.randint(0, length) for length in lengths])
            whole = whole | {"mask": torch.arange(9) < ends[:, None]}
            variants.append((rows | {"mask": RightPadded(ends)}, whole))
        for given, whole in variants:
            given = {
                name: choose.choice(forms)(value) if isinstance(value, list) else value
                for name, value in given.items()
            }
            expected = computed(METRICS[family](), **whole, **more, **keep)
            found = computed(METRICS[family](), **given, **more, **keep)
            assert_same(without_tiny(found), without_tiny(expected), 1e-7)


def without_tiny(values):
    """Drop an absent scalar, and round what is zero but for the order of a sum."""
    return {key: x if abs(x) > 1e-12 else 0 for key, x in values.items() if not np.isnan(x)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("row", ["packed", "none"])
def test_rows_beside_offsets_are_joined(form, row, lengths_known_to):
    lengths, offsets = [3, 0, 5], [0, 3, 3, 8]
    for family, rows, more in calls(lengths, lengths):
        if family == "logprobs":
            del rows["prompt_mask"]
        joined = {name: torch.cat(value) for name, value in rows.items()}
        given = {name: FORMS[form](value) for name, value in rows.items()}
        if row == "packed":
            given |= dict([next(iter(joined.items()))])
        found = computed(METRICS[family](), **given, **more, cu_seqlens=offsets)
        expected = computed(METRICS[family](), **joined, **more, cu_seqlens=offsets)
        assert_same(found, expected)


@pytest.mark.parametrize("form", FORMS)
def test_one_long_row_does_not_widen_the_others(form, lengths_known_to):
    lengths = [4] * 400 + [4096]
    cases = calls(lengths, lengths)
    cases.append(("logprobs", cases[0][1] | {"mask": None}, {"mask": RightPadded(lengths)}))
    for family, rows, more in cases:
        given = {name: FORMS[form](value) for name, value in rows.items() if value is not None}
        metric = METRICS[family]()
        with Operators() as seen:
            metric.update(**given, **more)
        # The mismatch stacks its 18 terms. Padding would take 288 slots per token.
        assert seen.largest <= 25 * sum(lengths), family
        assert seen.calls < 1000 and (family != "js" or seen.calls < len(lengths)), family


@pytest.mark.parametrize("form", [jagged, with_holes])
@pytest.mark.parametrize("beside", [None, lists, "padded", "ends", "offsets"])
def test_jagged_tensors_never_wait_for_the_device(form, beside):
    lengths = [3, 0, 5]
    for family, rows, more in calls(lengths, lengths):
        given = {name: form(value, "meta") for name, value in rows.items()}
        name = "mask" if "mask" in rows else "generation_mask"
        if beside is lists:
            given[name] = lists(rows[name])
        elif beside == "padded":
            given[name] = padded(rows[name]).to("meta")
        elif beside == "ends" and name == "mask":
            given[name] = RightPadded(torch.tensor(lengths).to("meta"))
        elif beside == "offsets":
            given["cu_seqlens"] = torch.tensor([0, 3, 3, 8]).to("meta")
        metric = METRICS[family]()
        with NoBlockingCopies():
            metric.update(**given, **more)
        assert metric._state.is_meta


@pytest.mark.parametrize(
    ("trainer", "sampler", "mask"),
    [
        (jagged(logprobs([2, 3])), jagged(logprobs([3, 2])), None),
        (jagged(logprobs([2, 3])), lists(logprobs([2, 4])), None),
        (jagged(logprobs([2, 3])), jagged(logprobs([2, 3])), jagged(flags([3, 2]))),
        (jagged(logprobs([2, 3])), jagged(logprobs([2, 3])), RightPadded([3, 3])),
        (torch.zeros(2, 4), jagged(logprobs([2, 3])), None),
        (torch.zeros(2, 2), jagged(logprobs([2, 3])), torch.ones(2, 2)),
    ],
)
def test_jagged_rows_that_do_not_fit_are_refused(trainer, sampler, mask, lengths_known_to):
    with pytest.raises(ValueError, match=r"`(trainer|sampler)_logprobs` ha[sd] "):
        computed(JSDivergence(), trainer, sampler, mask)


def test_parity_names_the_row_and_position_of_a_ragged_token():
    with pytest.raises(AssertionError, match=r"position\]:\n  \[2, 1\]: trainer -9"):
        assert_logprob_parity([[-1, -1, -1], [], [-1, -9]], [[-1, -1, -1], [], [-1, -1]])


TRAINER = [[-1.0, -2.0], [-1.0, -2.0, -3.0], [-4.0]]
SAMPLER = [[-1.5, -2.0], None, [-4.0]]
ROWS = [torch.tensor(row) for row in TRAINER]
MASK = padded([torch.ones(len(row)) for row in TRAINER])


@pytest.mark.parametrize(
    ("trainer", "more"),
    [
        (TRAINER, {}),
        (jagged(ROWS), {}),
        (padded(ROWS), {"mask": MASK}),
        (padded(ROWS), {"mask": [[1, 1], [1, 1, 1], [1]]}),
        (padded(ROWS), {"mask": RightPadded([2, 3, 1])}),
        (torch.cat(ROWS), {"cu_seqlens": [0, 2, 5, 6]}),
        (TRAINER, {"cu_seqlens": [0, 2, 5, 6]}),
        ([TRAINER[0], None, TRAINER[2]], {"mask": RightPadded([2, 3, 1])}),
        ([TRAINER[0], None, TRAINER[2]], {"cu_seqlens": [0, 2, 5, 6]}),
    ],
)
@pytest.mark.parametrize("swap", [False, True])
def test_the_tokens_of_a_missing_row_are_invalid(trainer, more, swap, lengths_known_to):
    for sampler, counts in ((SAMPLER, (3, 3)), ([None] * 3, (0, 6))):
        sides = (sampler, trainer) if swap else (trainer, sampler)
        found = computed(LogprobMismatch(), *sides, **more)
        assert (found["compared_tokens"], found["invalid_logprob_tokens"]) == counts


def test_a_missing_row_beside_a_padded_tensor_needs_a_mask_unless_no_row_is_padded():
    found = computed(LogprobMismatch(), -torch.ones(2, 3), [[-1, -1, -1], None])
    assert found["invalid_logprob_tokens"] == 3
    with pytest.raises(ValueError, match=r"`sampler_logprobs\[1\]` is None.*Pass `mask`"):
        LogprobMismatch().update(padded(ROWS), SAMPLER)


def test_a_missing_advantage_is_invalid_and_a_missing_mask_row_is_refused():
    found = computed(PolicyStats(), entropy=TRAINER, advantages=[[1.0], None, [4.0]])
    assert (found["advantage_mean"], found["invalid_policy_tokens"]) == (2, 3)
    with pytest.raises(TypeError, match=r"`mask\[1\]`"):
        JSDivergence().update(TRAINER, TRAINER, [[1, 1], None, [1]])


def column(kind, items):
    if kind == "datasets":
        return pytest.importorskip("datasets").Dataset.from_dict({"x": items})["x"]
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    index = range(len(items) + 5, 5, -1)
    return {
        "pandas": lambda: pd.Series([np.nan if x is None else x for x in items], index=index),
        "pandas on arrow": lambda: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(items)), index),
        "arrow": lambda: pa.array(items[:1] + items)[1:],
        "chunked": lambda: pa.chunked_array([pa.array(items)[:1], pa.array(items)[1:]]),
    }[kind]()


@pytest.mark.parametrize("kind", ["pandas", "pandas on arrow", "arrow", "chunked", "datasets"])
def test_columns_of_tables(kind):
    sampler = [[None, -2.0], None, [-4.5]]
    mask = [[True, True], [True, False, True], [True]]
    pair = {"trainer_logprobs": TRAINER, "sampler_logprobs": sampler}
    for metric, given in [
        (LogprobMismatch, pair | {"mask": mask, "policy_lag": [0, 1, 5]}),
        (PolicyStats, {"entropy": TRAINER, "advantages": [1.0, None, 3.0]}),
        (RewardStats, {"rewards": [1.0, None, 3.0], "sample_mask": [False, True, True]}),
        (TokenCounts, {"prompt_lengths": [1, 2, 3], "generation_mask": mask}),
    ]:
        columns = {name: column(kind, items) for name, items in given.items()}
        assert_same(computed(metric(), **columns), computed(metric(), **given))
    found = computed(LogprobMismatch(), **pair, mask=column(kind, MASK.tolist()))
    assert_same(found, computed(LogprobMismatch(), **pair))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_unsigned_lengths_masks_and_offsets(dtype, wrap):
    def unsigned(items):
        return wrap(np.array(items, dtype=dtype))

    given = {"prompt_lengths": [2, 1], "generation_mask": [0, 1] * 150, "cu_seqlens": [0, 4, 200]}
    found = computed(TokenCounts(), **{name: unsigned(items) for name, items in given.items()})
    assert found == computed(TokenCounts(), **given)
    rows = [unsigned([1, 0]), unsigned([1])]
    found = computed(TokenCounts(), prompt_mask=rows, generation_mask=unsigned([[1], [0]]))
    assert (found["num_prompt_tokens"], found["num_gen_tokens"]) == (2, 1)
    with pytest.raises(ValueError, match="cu_seqlens"):
        computed(JSDivergence(), torch.zeros(4), torch.zeros(4), cu_seqlens=unsigned([0, 3, 2]))


def overlaps(cu_seqlens=None, sample_mask=None, **masks):
    parts = {part: (mask, None) for part, mask in masks.items()}
    found = count_lengths(read_lengths(parts, None, sample_mask, cu_seqlens)).overlaps
    return {pair: int(count) for pair, count in found.items() if count}


@pytest.mark.parametrize("form", [padded, *FORMS.values()])
@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"prompt": "1111 111", "generation": "0011 001"}, {"prompt_generation": 3}),
        ({"prompt": "11 1", "generation": "1111 111", "env": "0110 000"}, {"generation_env": 2}),
        ({"prompt": "1100 110", "generation": "0001 001", "env": "0110 000"}, {"prompt_env": 1}),
        ({"prompt": "1000 110", "generation": "0101 001", "env": "0010 000"}, {}),
        ({"prompt": "1111 011", "generation": "1111 110"}, {}),
        ({"prompt": "1111 011", "generation": "1001 110", "env": "0110 000"}, {}),
        ({"prompt": "111 011", "generation": "0111 010"}, {}),
    ],
    ids=[
        "attention mask as the prompt's",
        "env inside the generation",
        "env inside the prompt",
        "parts of one sequence",
        "separate tensors of one width",
        "the same with env tokens",
        "different widths",
    ],
)
def test_overlaps(masks, expected, form, lengths_known_to):
    def read(text):
        return form([torch.tensor(list(map(int, row))) for row in text.split()])

    assert overlaps(**{part: read(text) for part, text in masks.items()}) == expected


def test_overlaps_in_a_packed_row_leave_out_fillers_and_padding():
    masks = {"prompt": [1, 1, 1, 1, 1], "generation": [1, 1, 0, 1, 1]}
    assert overlaps([0, 2, 4], [1, 0], **masks) == {"prompt_generation": 2}
