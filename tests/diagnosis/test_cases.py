"""Several findings, their places, the worst tokens, and one verdict for any cut of the tokens."""

import warnings

import numpy as np
import pytest
import torch
from torch.distributions import Categorical

from rlmetrics import LogprobMismatch, RLTracker, Snapshot, diagnose
from rlmetrics.callbacks import RLMetricsCallback
from tests.callbacks.lightning.test_training import ours
from tests.diagnosis.test_diagnosis import same, top_p
from tests.support.data import real_rollout, take
from tests.support.fitting import Scripted, fit
from tests.support.ranks import on_ranks


def simulated(rows=16, length=48, *, sampler=same, trainer=same, draw=None, seed=0, words=60):
    """Zipf logits with mild noise. `draw` reshapes what is drawn from, but not what is reported."""
    torch.manual_seed(seed)
    logits = -(1 + 2 * torch.rand(rows, length, 1)) * torch.arange(1, words + 1).log()
    logits = logits.gather(2, torch.rand_like(logits).argsort(2))
    noisy = logits + 0.04 * torch.randn_like(logits)
    reported, scored = Categorical(logits=sampler(noisy)), Categorical(logits=trainer(logits))
    ids = (Categorical(logits=draw(noisy)) if draw else reported).sample()
    return {
        "trainer_logprobs": scored.log_prob(ids),
        "sampler_logprobs": reported.log_prob(ids),
        "mask": torch.ones(rows, length, dtype=torch.bool),
        "token_ids": ids,
        "trainer_entropy": scored.entropy(),
    }


def disturbed(where, size=1.0):
    """Another context: the logits move at random, at the given rows and positions."""

    def change(logits):
        logits = logits.clone()
        logits[where] += size * torch.randn_like(logits[where])
        return logits

    return change


def found_in(batch, **more):
    return {finding.cause: finding for finding in diagnose(**batch, **more).findings}


@pytest.mark.parametrize("temperature", [0.6, 0.9, 1.15])
@pytest.mark.parametrize("lag", [0, 1])
def test_the_temperature_is_measured(temperature, lag):
    found = found_in(simulated(sampler=lambda x: x / temperature), policy_lag=lag)
    assert found.keys() == {"temperature"}
    assert found["temperature"].estimate["temperature"] == pytest.approx(temperature, rel=0.05)
    assert all(word in found["temperature"].message for word in ("soft cap", "logprobs_mode"))


@pytest.mark.parametrize("draw", [lambda x: x / 0.8, top_p, lambda x: x / 1.5])
def test_hidden_sampling_needs_the_entropy(draw):
    batch = simulated(32, draw=draw)
    assert found_in(batch).keys() == {"hidden_sampling"}
    del batch["trainer_entropy"]
    assert "`trainer_entropy`" in diagnose(**batch, kl_bands=(1e-9, 1e-8)).message


def test_a_penalty_and_greedy_decoding():
    batch = simulated()
    ids = batch["token_ids"]
    is_repeat = (ids[:, :, None] == ids[:, None]).tril(-1).any(2)
    batch["sampler_logprobs"] -= 0.7 * is_repeat * (1 - batch["sampler_logprobs"].exp())
    assert found_in(batch).keys() == {"penalty"}
    assert found_in(simulated(sampler=lambda x: x * 1e6)).keys() == {"greedy"}


def test_two_faults_at_once():
    batch = simulated(sampler=top_p)
    batch["trainer_logprobs"] -= 3 * (torch.rand(16, 48) < 0.01)
    diagnosis = diagnose(**batch)
    assert [finding.cause for finding in diagnosis.findings] == ["sampling_filter", "outliers"]
    assert diagnosis.message == diagnosis.findings[0].message and "others agree" not in str(
        diagnosis
    )
    both = found_in(simulated(32, sampler=lambda x: top_p(x / 0.8)))
    assert both.keys() == {"temperature", "sampling_filter"}


def test_a_lag_does_not_excuse_shifted_rows():
    batch = simulated()
    batch["trainer_logprobs"][:4] = batch["trainer_logprobs"][:4].roll(1, 1)
    found = found_in(batch, policy_lag=1, by={"worker": ["w1"] * 4 + ["w2", "w3", "w4"] * 4})
    assert {cause: finding.where for cause, finding in found.items()} == {
        "shifted": {"worker": "w1"}
    }


def test_rows_turns_and_positions_are_placed():
    def places(batch, **more):
        return {cause: finding.where for cause, finding in found_in(batch, **more).items()}

    rows, workers = simulated(trainer=disturbed(np.s_[4:8])), {"worker": torch.arange(16) // 4}
    assert places(rows) == {"some_samples": {}}
    assert places(rows, by=workers, policy_lag=1) == {"some_samples": {"worker": 1}}
    assert places(rows, by=workers, policy_lag=1 + 5 * (torch.arange(16) // 4 == 1)) == {
        "stale": {}
    }
    late = simulated(trainer=disturbed(np.s_[:, 24:]))
    assert places(late) == {"position": {"position": 24}}
    late["mask"][:, 20:24] = False
    assert places(late) == {"later_turns": {"turn": 1}}


def test_packs_under_one_causal_mask():
    batch, metric = simulated(trainer=disturbed(torch.arange(16) % 4 > 0, 4)), LogprobMismatch()
    for rows in torch.arange(16).split(4):
        pack = {name: values.flatten() for name, values in take(batch, rows).items()}
        metric.update(**pack, cu_seqlens=torch.arange(5) * 48)
    assert [finding.cause for finding in metric.diagnose().findings] == ["packing"]


def test_a_padding_fault_with_masks_over_the_whole_sequence():
    batch = real_rollout("padding__no_attention_mask")
    prompt = batch.pop("prompt_mask")
    whole = {n: torch.nn.functional.pad(x, (prompt.shape[1], 0)) for n, x in batch.items()}
    assert (
        diagnose(**whole, prompt_mask=torch.nn.functional.pad(prompt, (0, 32))).cause == "padding"
    )


def test_one_token_answers_in_wide_padding():
    batch = simulated(4096, 1, sampler=lambda x: x / 0.7)
    del batch["trainer_entropy"]
    padded = {name: torch.nn.functional.pad(x, (0, 255)) for name, x in batch.items()}
    assert diagnose(**padded).cause == "temperature"


def large_batch():
    def in_some_rows(logits):
        return torch.where(torch.arange(len(logits))[:, None, None] % 16 == 3, logits / 0.6, logits)

    batch = simulated(1088, 128, sampler=in_some_rows, words=20)
    batch["mask"] = torch.arange(128) < torch.randint(1, 129, (1088, 1))
    return batch | {"sample_ids": torch.arange(1088)}


def verdict(diagnosis):
    worst = [(t.sample, t.token_id, t.trainer_logprob) for t in diagnosis.worst]
    return diagnosis.findings, worst


def _share_of_the_large_batch(rank, size):
    tracker = RLTracker()
    tracker.record_logprobs(**take(large_batch(), torch.arange(1088).split([88, 1000])[rank]))
    tracker.step()
    return verdict(tracker.diagnose())


def test_one_verdict_for_any_cut_and_layout():
    batch = large_batch()
    mask, expected = batch["mask"], verdict(diagnose(**batch))
    assert [finding.cause for finding in expected[0]] == ["temperature"]
    per_token = [name for name in batch if name != "sample_ids"]
    left = batch | {
        n: torch.stack([x.roll(int((~m).sum())) for x, m in zip(batch[n], mask, strict=True)])
        for n in per_token
    }
    ragged = batch | {n: batch[n][mask].split(mask.sum(1).tolist()) for n in per_token}
    bounds = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    packed = batch | {n: batch[n][mask] for n in per_token} | {"cu_seqlens": bounds}
    assert [verdict(diagnose(**form)) for form in (left, ragged, packed)] == [expected] * 3
    for calls in (2, 17):
        tracker, worker = RLTracker(), RLTracker()
        for index, rows in enumerate(torch.randperm(1088).chunk(calls)):
            (worker if index % 2 else tracker).record_logprobs(**take(batch, rows))
            tracker.merge(Snapshot.from_bytes(worker.drain().to_bytes()))
        tracker.step()
        assert verdict(tracker.diagnose()) == expected
    assert on_ranks(2, _share_of_the_large_batch) == [expected] * 2


def test_ten_million_tokens_do_not_turn_a_bias_into_a_fault():
    batch, metric = simulated(64, 128, sampler=lambda x: x / 0.99), LogprobMismatch()
    for _ in range(10):
        many = {name: values.repeat(123, 1) for name, values in batch.items()}
        many["trainer_logprobs"] -= 1e-3 * torch.rand(64 * 123, 128)  # so that no row is a copy
        metric.update(**many)
    found = metric.diagnose()
    assert (found.cause, found.severity) == ("noise", "ok")
    assert found.evidence["compared_tokens"] > 10_000_000


@pytest.mark.parametrize("seed", range(3))
def test_the_worst_tokens_are_those_of_a_sort(seed):
    batch, tracker, worker = simulated(12, 300, seed=seed, words=9), RLTracker(), RLTracker()
    batch["mask"][:, 100:110] = False
    envs = np.array(["math", "code", "web"] * 4)
    tracker.record_logprobs(**take(batch, slice(6)), by={"env": envs[:6]})
    ids = [f"id{row}" for row in range(6, 12)]
    worker.record_logprobs(**take(batch, slice(6, 12)), by={"env": envs[6:]}, sample_ids=ids)
    tracker.merge(worker.drain(), worker="w")
    tracker.step()
    trainer, sampler = batch["trainer_logprobs"], batch["sampler_logprobs"]
    order = ((trainer.double() - sampler).abs() * batch["mask"]).flatten().topk(16).indices
    assert [tuple(vars(token).values()) for token in tracker.diagnose().worst] == [
        (
            f"id{row}" if row >= 6 else row,
            column,
            int(column >= 110),
            *(values[row, column].item() for values in (batch["token_ids"], trainer, sampler)),
            {"env": envs[row]} | ({"worker": "w"} if row >= 6 else {}),
        )
        for row, column in (divmod(index, 300) for index in order.tolist())
    ]


def run(batches, **settings):
    def step(module, index):
        return {("loss_mask" if name == "mask" else name): x for name, x in batches[index].items()}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(
            list(range(len(batches))), RLMetricsCallback(**settings), module=Scripted(step)
        )
    return trainer.logger.column("train/mismatch_severity"), ours(caught)


def test_thin_evidence_and_a_lone_token_stop_nothing():
    few, many = simulated(1, 8), simulated(64, 512, words=5)
    few["sampler_logprobs"][0, 0] -= 0.6
    many["sampler_logprobs"][3, 7] -= 20
    severities, messages = run([few, many, simulated()], on_alarm="stop")
    assert severities == [1, 1, 0] and messages == []


def test_a_lasting_gap_is_warned_of_at_each_severity_and_a_row_has_the_worst():
    louder = [simulated(trainer=disturbed(np.s_[:], size)) for size in (0.17, 0.17, 0.17, 0.4)]
    severities, (first, second) = run(louder)
    assert severities == [1, 1, 1, 2]
    assert "noise (warning) since step 0" in first and "noise (error) since step 0" in second
    assert "BOS" in second and "worst token: sample" in second and ", token " not in second
    assert run(louder[::-1], every_n_steps=4)[0] == [2]


def test_a_declared_lag_raises_no_alarm():
    batch = simulated(trainer=disturbed(np.s_[:], 0.4)) | {"policy_lag": 2}
    assert run([batch] * 4, on_alarm="stop") == ([2] * 4, [])


def test_a_hint_that_does_not_fit_is_bad_input_unless_it_is_opted_out():
    batch = simulated() | {"token_ids": torch.zeros(16, 99)}
    with pytest.raises(ValueError, match="token_ids"):
        run([batch])
    assert run([batch], input_names={"token_ids": None}) == ([0], [])


def test_drift_is_named_with_its_start_and_a_resume_starts_no_alarm():
    def causes(tracker, sizes):
        for size in sizes:
            tracker.record_logprobs(**simulated(trainer=disturbed(np.s_[:], size)), policy_lag=1)
            tracker.step()
            yield tracker.diagnose().findings[0]

    tracker, resumed = RLTracker(), RLTracker()
    found = list(causes(tracker, [0.05] * 10 + [0.15 * step for step in range(1, 11)]))
    assert {finding.cause for finding in found[:15]} == {"stale"}
    assert (found[-1].cause, found[-1].where) == ("drift", {"since_step": 10})
    resumed.load_state_dict(tracker.state_dict())
    assert {finding.cause for finding in causes(resumed, [0.5] * 10)} == {"stale"}
    plateau = causes(RLTracker(), [0.05] * 10 + [0.5] * 10)
    assert "drift" not in {finding.cause for finding in plateau}


@pytest.mark.parametrize("spoil", [torch.neg, torch.zeros_like])
def test_an_impossible_entropy_is_not_taken_for_health(spoil):
    batch = simulated(draw=lambda logits: logits / 0.7)
    found = diagnose(**batch | {"trainer_entropy": spoil(batch["trainer_entropy"])})
    assert (found.cause, found.severity) == ("unknown", "warning")
    assert "Check its sign" in found.message


def test_copies_of_a_few_tokens_stay_thin_evidence():
    one = simulated(1, 32, sampler=disturbed(slice(None)))
    found = diagnose(**{name: value.repeat(8, 1) for name, value in one.items()})
    assert found.evidence["gen_kl_error"] > 0.02
    assert found.severity == "warning"


def test_a_temperature_pooled_over_two_workers_is_not_given_to_one():
    temperatures = torch.tensor([0.5, 0.8, 1, 1]).repeat_interleave(16)[:, None, None]
    batch = simulated(64, sampler=lambda logits: logits / temperatures)
    findings = diagnose(**batch, by={"worker": [f"w{row // 16}" for row in range(64)]}).findings
    assert {"worker": "w0"} in [finding.where for finding in findings]
    for finding in findings:
        if finding.where and finding.estimate:
            true = {"w0": 0.5, "w1": 0.8}[finding.where["worker"]]
            assert finding.estimate["temperature"] == pytest.approx(true, rel=0.1)


WORKERS = {"worker": [f"w{row // 8}" for row in range(32)]}


def in_rows(**changes):
    """Apply each change to the eight rows of one worker."""

    def change(logits):
        logits = logits.clone()
        for worker, reshape in changes.items():
            rows = slice(8 * int(worker[1]), 8 * int(worker[1]) + 8)
            logits[rows] = reshape(logits[rows])
        return logits

    return change


def test_hidden_sampling_on_one_worker_is_placed():
    found = found_in(simulated(32, draw=in_rows(w2=lambda x: top_p(x / 0.7))), by=WORKERS)
    assert {cause: f.where for cause, f in found.items()} == {"hidden_sampling": {"worker": "w2"}}
    everywhere = found_in(simulated(32, draw=lambda x: top_p(x / 0.7)), by=WORKERS)
    assert everywhere["hidden_sampling"].where == {}


@pytest.mark.parametrize("seed", range(4))
def test_two_workers_with_a_fault_each(seed):
    batch = simulated(32, sampler=in_rows(w3=lambda x: x / 0.6), seed=seed)
    batch["trainer_logprobs"][:8] = batch["trainer_logprobs"][:8].roll(1, 1)
    assert {cause: finding.where for cause, finding in found_in(batch, by=WORKERS).items()} == {
        "shifted": {"worker": "w0"},
        "temperature": {"worker": "w3"},
    }


def test_two_workers_on_old_weights():
    batch = simulated(32, trainer=disturbed(np.s_[8:24]))
    findings = diagnose(**batch, by=WORKERS).findings
    assert {finding.cause for finding in findings} == {"some_samples"}
    assert sorted(finding.where["worker"] for finding in findings) == ["w1", "w2"]


@pytest.mark.parametrize("temperature", [0.7, 1.25])
@pytest.mark.parametrize("cause", ["padding", "position"])
def test_a_temperature_beside_a_broken_context(cause, temperature):
    where = np.s_[4:] if cause == "padding" else np.s_[:, 24:]
    batch = simulated(trainer=disturbed(where), sampler=lambda x: x / temperature)
    prompt_mask = torch.ones(16, 5, dtype=torch.bool)
    prompt_mask[4:, 0] = False
    found = found_in(batch, prompt_mask=prompt_mask)
    assert found.keys() == {cause, "temperature"}
    assert found["temperature"].estimate["temperature"] == pytest.approx(temperature, rel=0.05)


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_a_penalty_that_forbids_repeats(temperature):
    torch.manual_seed(0)
    logits = -1.1 * torch.arange(1, 2001).log() + torch.randn(16, 48, 2000)
    is_used, ids, sampler = torch.zeros(16, 2000, dtype=torch.bool), [], []
    for step in logits.unbind(1):
        reported = Categorical(logits=(step / temperature).masked_fill(is_used, -1e4))
        ids.append(reported.sample())
        sampler.append(reported.log_prob(ids[-1]))
        is_used[range(16), ids[-1]] = True
    ids, trainer = torch.stack(ids, 1), Categorical(logits=logits)
    batch = {"trainer_logprobs": trainer.log_prob(ids), "sampler_logprobs": torch.stack(sampler, 1)}
    found = found_in(batch, token_ids=ids, trainer_entropy=trainer.entropy())
    assert "penalty" in found and found.keys() <= {"penalty", "temperature"}


def test_a_filter_on_text_without_repeats_is_no_penalty():
    assert found_in(simulated(sampler=top_p, words=5000)).keys() == {"sampling_filter"}


def test_a_filter_is_not_blamed_on_the_environment_where_it_cuts_most():
    scale = torch.tensor([0.6, 1.0, 3.0]).repeat_interleave(16)[:, None, None]
    batch = simulated(48, sampler=lambda x: top_p(x * scale), trainer=lambda x: x * scale)
    assert found_in(batch, by={"env": torch.arange(48) // 16}).keys() == {"sampling_filter"}


def test_old_weights_on_one_worker_beside_a_filter():
    def top_k(logits):
        return logits.masked_fill(logits < logits.topk(20).values[..., -1:], -1e4)

    batch = simulated(32, sampler=top_k, trainer=disturbed(np.s_[8:16], 0.4))
    assert found_in(batch).keys() == {"sampling_filter", "some_samples"}
