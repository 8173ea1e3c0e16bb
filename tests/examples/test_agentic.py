"""Runs the agentic example, and checks its logs against NumPy on the ranks' raw samples."""

import csv
import math
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.ranks import ROOT, on_ranks, run_script

EXAMPLES = ROOT / "examples"
ENVS = ("largest", "reverse", "lookup")
STEPS = 4
NOTHING_ON_RANK_1, NOTHING_ANYWHERE = 2, 3  # steps in which dynamic sampling is made to drop more


def read_rows(folder):
    with open(folder / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    return [{k.removeprefix("train/"): float(v) for k, v in row.items() if v} for row in rows]


def run_and_keep_samples(rank, size, folder):
    """Run the example's main(), and return this rank's arrays of each step, and its warnings."""
    sys.path.insert(0, str(EXAMPLES))
    import grpo_agentic as example

    generate, grade, clipped_loss = example.generate, example.grade, example.clipped_loss
    steps = []

    def kept_generate(sampler, problems):
        rollout = generate(sampler, problems)
        steps.append({**rollout._asdict(), "losses": []})
        return rollout

    def flattened_grade(problems, rollout):
        # An untrained policy gives few groups of equal rewards, so make some.
        grades = grade(problems, rollout)
        is_flat = torch.tensor([problem.symbols[0] == 0 for problem in problems])
        is_flat |= len(steps) - 1 == NOTHING_ANYWHERE
        return grades._replace(rewards=grades.rewards.masked_fill(is_flat, 0.3))

    def kept_loss(*args):
        loss = clipped_loss(*args)
        steps[-1]["losses"].append(loss.item())
        return loss

    class Module(example.AgenticGRPO):
        def advantages(self, rewards, group_ids):
            advantages, has_variance = super().advantages(rewards, group_ids)
            is_emptied = len(steps) - 1 == NOTHING_ON_RANK_1 and rank == 1
            return advantages, has_variance & (not is_emptied)

        def training_step(self, seed):
            outputs = super().training_step(seed)
            steps[-1] |= outputs | outputs["reward_parts"] | {"rank": [rank] * len(outputs["env"])}
            del steps[-1]["reward_parts"]
            return outputs

    flags = ["--steps", str(STEPS), "--devices", str(size), "--log-dir", str(folder)]
    with (
        mock.patch.multiple(
            example,
            AgenticGRPO=Module,
            generate=kept_generate,
            grade=flattened_grade,
            clipped_loss=kept_loss,
        ),
        mock.patch("sys.argv", ["grpo_agentic.py", *flags]),
        mock.patch("torch.cuda.is_available", return_value=False),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        example.main()
    ours = [str(warning.message) for warning in caught if "rlmetrics" in str(warning.message)]
    return [{name: as_array(value) for name, value in step.items()} for step in steps], ours


def as_array(value):
    return np.asarray(value.tolist() if isinstance(value, torch.Tensor) else value)


def turn_numbers(mask):
    starts = mask & ~np.pad(mask, ((0, 0), (1, 0)))[:, :-1]
    return starts.cumsum(1) - 1


def groups_of(samples, name):
    return [samples[name][samples["group_ids"] == group] for group in set(samples["group_ids"])]


def mismatch_keys(samples, mask):
    d = (samples["trainer_logprobs"] - samples["sampler_logprobs"])[mask]
    return {
        "compared_tokens": len(d),
        "logprob_abs_diff_mean": np.abs(d).mean(),
        "gen_kl_error": (np.expm1(d) - d).mean(),
        "js_divergence_error": np.log(np.cosh(d / 2)).mean(),
    }


def slice_keys(samples):
    """The keys that the whole step and each environment have alike."""
    mask = samples["generation_mask"]
    keys = {
        "num_samples": len(mask),
        "num_gen_tokens": mask.sum(),
        "total_num_tokens": samples["lengths"].sum(),
        "truncation_rate": samples["truncated"].mean(),
        "mean_turns": (turn_numbers(mask).max(1) + 1).mean(),
        "reward": samples["rewards"].mean(),
        "reward_std": samples["rewards"].std(),
        "zero_variance_group_fraction": np.mean(
            [np.ptp(group) == 0 for group in groups_of(samples, "rewards")]
        ),
        "tool_calls": samples["env_mask"].any(1).mean(),
        **mismatch_keys(samples, mask),
    }
    for part in ("format", "call", "correct"):
        applying = samples[part][~np.isnan(samples[part])]
        keys[f"reward_part/{part}"] = applying.mean() if len(applying) else None
    for k in (1, 8):
        keys[f"pass_at_{k}"] = np.mean(
            [
                1 - math.comb(int((~group).sum()), k) / math.comb(len(group), k)
                for group in groups_of(samples, "passed")
            ]
        )
    return keys


def training_keys(samples, losses, step):
    ids = samples["group_ids"]
    kept = np.array([np.ptp(samples["rewards"][ids == group]) > 0 for group in ids])
    if step == NOTHING_ON_RANK_1:
        kept &= samples["rank"] == 0
    assert not kept.all() and kept.any() == (step != NOTHING_ANYWHERE)
    updates = losses.shape[1]
    weights = [samples["generation_mask"][kept & (samples["rank"] == r)].sum() for r in (0, 1)]
    return {
        "num_trained_samples": updates * kept.sum(),
        "num_trained_tokens": updates * samples["lengths"][kept].sum(),
        "trained_fraction": updates * samples["lengths"][kept].sum() / samples["lengths"].sum(),
        "pg_loss": np.average(losses.mean(1), weights=weights) if kept.any() else None,
    }


def prefixed(prefix, keys):
    return {f"{prefix}/{key}": value for key, value in keys.items()}


def test_the_logs_of_two_ranks_match_their_raw_samples(tmp_path):
    (first, warned), (second, also_warned) = on_ranks(2, run_and_keep_samples, tmp_path)
    assert warned + also_warned == []
    rows = read_rows(tmp_path)
    assert [row["step"] for row in rows] == list(range(STEPS))

    for step, (row, *ranks) in enumerate(zip(rows, first, second, strict=True)):
        ids = [rank["group_ids"] for rank in ranks]
        assert len(set(ids[0]) & set(ids[1])) > 24 and (np.diff(ids[0]) != 0).mean() > 0.8
        losses = np.stack([rank.pop("losses") for rank in ranks])
        samples = {name: np.concatenate([rank[name] for rank in ranks]) for name in ranks[0]}
        mask = samples["generation_mask"]
        samples["lengths"] = samples["prompt_mask"].sum(1) + (mask | samples["env_mask"]).sum(1)
        latencies = np.sort(samples["tool_seconds"][samples["env_mask"].any(1)])

        expected = slice_keys(samples) | training_keys(samples, losses, step)
        expected |= {
            "max_turns": 2,
            "num_env_tokens": samples["env_mask"].sum(),
            "tool_latency_max": latencies[-1],
            "refused_calls": None,
        }
        for env in ENVS:
            in_env = {name: array[samples["env"] == env] for name, array in samples.items()}
            expected |= prefixed(f"by_env/{env}", slice_keys(in_env))
        for turn in (0, 1):
            in_turn = mask & (turn_numbers(mask) == turn)
            expected |= prefixed(f"by_turn/{turn}", mismatch_keys(samples, in_turn))
        absent = {key for key, value in expected.items() if value is None}
        assert expected.keys() - row.keys() == absent
        present = {key: expected[key] for key in expected.keys() - absent}
        assert {key: row[key] for key in present} == pytest.approx(present, rel=1e-4)

        for key, q, ordered in [
            ("tool_latency_p50", 0.5, latencies),
            ("tool_latency_p95", 0.95, latencies),
            ("p50_gen_tokens_per_sample", 0.5, np.sort(mask.sum(1))),
        ]:
            assert row[key] == pytest.approx(ordered[math.ceil(q * len(ordered)) - 1], rel=0.01)

    assert rows[0]["pass_at_8"] > rows[0]["pass_at_1"] > 0


def test_every_environment_learns_without_a_false_alarm(tmp_path):
    script = [EXAMPLES / "grpo_agentic.py", "--steps", 80, "--log-dir", tmp_path]
    output = run_script(*script)
    rows = read_rows(tmp_path)

    def mean(key, rows):
        return np.mean([row[key] for row in rows if key in row])

    for env in ENVS:
        key = f"by_env/{env}/reward"
        assert mean(key, rows[-10:]) > mean(key, rows[:5]) + 0.3, env
    assert mean("by_env/lookup/mean_turns", rows[-10:]) > 1.8
    assert "rlmetrics: 80 steps" in output and "disagree" not in output
