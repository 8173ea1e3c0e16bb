"""Seeded steps of a job with slices, turns and groups, and their keys in float64 NumPy.

A step is a list of batches. The reference sees only its samples, one by one, so it cannot depend
on how they were cut into calls and ranks, or on the form of the inputs.
"""

import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch

import rlmetrics

FORMS = ("padded", "packed", "ragged")
STATS = ("mean", "sum", "count", "std", "min", "max", "p1", "p50", "p99.9")
PASS_THRESHOLD = 0.0
PASS_K = (1, 2, 4)
ENVS = ("math", "code", "chat", "web", "sql", None)
SLICED = {
    "tokens": "num_samples total_num_tokens num_gen_tokens mean_prompt_length "
    "mean_gen_tokens_per_sample truncation_rate mean_turns num_trained_samples num_trained_tokens",
    "rewards": "reward reward_std reward_part/format reward_part/correct "
    "zero_variance_group_fraction pass_at_1 pass_at_2 pass_at_4",
    "logprobs": "compared_tokens js_divergence_error gen_kl_error logprob_abs_diff_mean "
    "policy_lag_mean",
    "policy": "entropy clip_fraction ref_kl",
}


def _sample(rng, index, groups):
    length = int(rng.integers(1, 30))

    def normal(scale=1.0):
        return (scale * rng.normal(size=length)).astype(np.float32)

    def spoiled(values, share=0.05):
        bad = rng.choice([np.nan, np.inf, -np.inf], length)
        return np.where(rng.random(length) < share, bad, values).astype(np.float32)

    generation = np.cumsum(rng.random(length) < rng.choice([0, 0.1, 0.5])) % 2 == (index % 5 == 4)
    sampler = -4 - np.abs(normal())
    sizes = 10 ** rng.uniform(-9, 12, length) * rng.choice([-1, 0, 1, 1], length)
    returns = normal() + 100
    return SimpleNamespace(
        kept=bool(rng.random() < 0.85),
        trained=bool(rng.random() < 0.5),
        labels={"env": ENVS[rng.integers(len(ENVS))], "level": int(rng.choice([-1, 2, 10, 2**40]))},
        group=int(rng.integers(groups)) * (2**40 + 1) - 7,
        prompt=int(rng.integers(1, 50)),
        truncated=bool(rng.random() < 0.3),
        generation=generation,
        mask=generation & (rng.random(length) < 0.8),
        sampler=sampler,
        trainer=spoiled(sampler + normal(0.5), 0.03),
        old=sampler + normal(0.3),
        ref=sampler + normal(0.3),
        entropy=np.abs(normal()),
        advantage=float(np.float32(rng.normal())),
        returns=returns,
        value=returns + normal(0.5),
        wide=spoiled(sizes),
        latency=rng.choice([None, math.nan, 0.0, *rng.lognormal(size=7).astype("f4").tolist()]),
        reward=float(rng.choice([0, 0, 0, 1, 1, 0.125, np.nan])),
        parts={"format": rng.choice([None, math.nan, 0.0, 0.5]), "correct": float(rng.integers(2))},
        passed=bool(rng.random() < 0.4),
        token_lags=np.where(rng.random(length) < 0.2, np.nan, rng.integers(0, 4, length)),
        lag=rng.choice([None, math.nan, 0, 1, 5]),
    )


def make_step(seed, batches=6):
    """Each batch has its own way to give labels, groups, lags and passes."""
    rng, step = np.random.default_rng(seed), []
    for index in range(batches):
        group_size = int(rng.integers(2, 5)) if rng.random() < 0.3 else None
        size = (group_size or 1) * int(rng.integers(1, 4 if group_size else 14))
        batch = SimpleNamespace(
            samples=[_sample(rng, row, groups=9) for row in range(size)],
            style=int(rng.integers(3)),
            group_size=group_size,
            text_ids=seed % 2 == 0,
            lag=rng.choice(["token", "sample", "call", "none"]),
            has_passed=seed % 3 > 0,
            has_sample_mask=rng.random() < 0.7,
            worker=rng.choice(["w0", "w1", "w2", None]),
            loss=rng.choice([None, math.nan, *rng.normal(size=6).astype("f4").tolist()]),
            weight=int(rng.integers(0, 9)),
        )
        for row, sample in enumerate(batch.samples):
            sample.labels["worker"] = batch.worker
            sample.kept |= not batch.has_sample_mask
            if group_size:
                sample.group = (index, row // group_size)
            if not batch.has_passed:
                sample.passed = sample.reward > PASS_THRESHOLD
            if batch.lag != "token":
                sample.token_lags = None
            if batch.lag in ("call", "none"):
                sample.lag = 2 if batch.lag == "call" else None
        step.append(batch)
    return step


def calls(batch, form):
    """Return `(method, name of an own value, arguments)` for all that is recorded of a batch."""
    samples = batch.samples

    def column(name):
        return [getattr(sample, name) for sample in samples]

    def tokens(name):
        rows = [torch.tensor(row) for row in column(name)]
        if form == "padded":
            padding = 0 if rows[0].dtype == torch.bool else math.nan
            return torch.nn.utils.rnn.pad_sequence(rows, True, padding)
        if form == "packed":
            return torch.cat(rows)
        return rows if batch.style else [row.tolist() for row in rows]

    envs, levels = ([sample.labels[axis] for sample in samples] for axis in ("env", "level"))
    by = {
        "env": envs if batch.style == 0 else np.array(envs),
        "level": (list, np.array, torch.tensor)[batch.style](levels),
        "worker": batch.worker,
    }
    per_sample = {"by": dict(reversed(by.items())) if batch.style == 1 else by}
    if batch.has_sample_mask:
        per_sample["sample_mask"] = torch.tensor(column("kept"))
    per_token = dict(per_sample)
    if form == "packed":
        per_token["cu_seqlens"] = torch.tensor(np.cumsum([0, *map(len, column("mask"))]))
    masked = per_token | {"mask": tokens("mask")}

    counts = per_token | {
        "prompt_lengths": column("prompt"),
        "generation_mask": tokens("generation"),
        "truncated": column("truncated"),
    }
    trained = counts | {
        "stage": "trained",
        "sample_mask": [sample.kept and sample.trained for sample in samples],
    }
    rewards = per_sample | {
        "rewards": torch.tensor(column("reward")),
        "parts": {part: [parts[part] for parts in column("parts")] for part in samples[0].parts},
        "passed": column("passed") if batch.has_passed else None,
    }
    if batch.group_size:
        rewards["group_size"] = batch.group_size
    elif batch.text_ids:
        rewards["group_ids"] = [f"prompt {group}" for group in column("group")]
    else:
        rewards["group_ids"] = (list, np.array, torch.tensor)[batch.style](column("group"))
    lags = {"sample": column("lag"), "call": 2, "none": None}
    logprobs = masked | {
        "trainer_logprobs": tokens("trainer"),
        "sampler_logprobs": tokens("sampler"),
        "generation_mask": tokens("generation"),
        "policy_lag": tokens("token_lags") if batch.lag == "token" else lags[batch.lag],
    }
    policy = masked | {
        "logprobs": tokens("sampler"),
        "old_logprobs": tokens("old"),
        "ref_logprobs": tokens("ref"),
        "entropy": tokens("entropy"),
        "advantages": torch.tensor(column("advantage"))[:, None],
    }
    as_tensor = batch.style == 2 and batch.loss is not None
    loss = {
        "values": torch.tensor(batch.loss) if as_tensor else batch.loss,
        "weight": torch.tensor(batch.weight) if batch.style else batch.weight,
        "by": {"worker": batch.worker},
    }
    found = [
        ("tokens", None, counts),
        ("tokens", None, trained),
        ("tokens", None, trained),
        ("rewards", None, rewards),
        ("logprobs", None, logprobs),
        ("policy", None, policy),
        ("critic", None, masked | {"values": tokens("value"), "returns": tokens("returns")}),
        ("own", "wide", masked | {"values": tokens("wide")}),
        ("own", "latency", per_sample | {"values": column("latency")}),
        ("own", "loss", loss),
    ]
    return found[:: -1 if batch.style == 1 else 1]


def record(tracker, method, name, arguments):
    if method == "own":
        tracker.record(name, stats=("mean",) if name == "loss" else STATS, **arguments)
    else:
        getattr(tracker, f"record_{method}")(**arguments)


def standalone_metrics(**settings):
    return {
        "tokens": rlmetrics.TokenCounts(**settings),
        "rewards": rlmetrics.RewardStats(PASS_K, PASS_THRESHOLD, **settings),
        "logprobs": rlmetrics.LogprobMismatch(**settings),
        "policy": rlmetrics.PolicyStats(**settings),
        "critic": rlmetrics.CriticStats(**settings),
        "wide": rlmetrics.MaskedStats(STATS, **settings),
        "latency": rlmetrics.MaskedStats(STATS, **settings),
        "loss": rlmetrics.MaskedStats(**settings),
    }


def _mean(values):
    return float(np.mean(values)) if len(values) else None


def _quantile(values, percent):
    rank = -(-round(percent * 10) * len(values) // 1000)
    return float(np.sort(values)[rank - 1]) if len(values) else None


def _selected(samples, name):
    rows = [getattr(sample, name)[sample.mask] for sample in samples]
    return np.concatenate([[], *rows]).astype(np.float64)


def _turn_of_each_token(generation):
    return np.cumsum(np.diff(generation.astype(int), prepend=0) == 1) - 1


def _turns(sample):
    return int(_turn_of_each_token(sample.generation)[-1]) + 1


def _tokens(samples):
    lengths = [int(sample.generation.sum()) for sample in samples]
    total = sum(lengths) + sum(sample.prompt for sample in samples)
    trained = [s.prompt + int(s.generation.sum()) for s in samples if s.trained] * 2
    return {
        "num_samples": len(samples),
        "total_num_tokens": total,
        "num_gen_tokens": sum(lengths),
        "mean_prompt_length": _mean([sample.prompt for sample in samples]),
        "mean_gen_tokens_per_sample": _mean(lengths),
        "p50_gen_tokens_per_sample": _quantile(lengths, 50),
        "p95_gen_tokens_per_sample": _quantile(lengths, 95),
        "truncation_rate": _mean([sample.truncated for sample in samples]),
        "mean_turns": _mean([_turns(sample) for sample in samples]),
        "max_turns": max(map(_turns, samples)),
        "num_trained_samples": len(trained),
        "num_trained_tokens": sum(trained),
        "trained_fraction": sum(trained) / total,
    }


def _rewards(samples):
    valid, groups = [s for s in samples if math.isfinite(s.reward)], defaultdict(list)
    for sample in valid:
        groups[sample.group].append(sample)
    rewards = [sample.reward for sample in valid]
    spreads = [np.std([sample.reward for sample in group]) for group in groups.values()]
    passes = [(len(group), sum(sample.passed for sample in group)) for group in groups.values()]
    values = {
        "reward": _mean(rewards),
        "reward_std": float(np.std(rewards)) if rewards else None,
        "zero_variance_group_fraction": _mean([spread == 0 for spread in spreads]),
        "group_reward_std": _mean(spreads),
        "all_pass_group_fraction": _mean([c == n for n, c in passes]),
        "all_fail_group_fraction": _mean([c == 0 for _, c in passes]),
    }
    for k in PASS_K:
        chances = [1 - math.comb(n - c, k) / math.comb(n, k) for n, c in passes if n >= k]
        values[f"pass_at_{k}"] = _mean(chances)
    for part in ("format", "correct"):
        given = np.array([sample.parts[part] for sample in samples], dtype=float)
        values[f"reward_part/{part}"] = _mean(given[np.isfinite(given)])
    return values


def _in_turns(sample, turns):
    return sample.generation & np.isin(_turn_of_each_token(sample.generation), turns)


def _gaps(sample, turns=None):
    gaps = sample.trainer.astype(np.float64) - sample.sampler
    return gaps[sample.mask & (turns is None or _in_turns(sample, turns)) & np.isfinite(gaps)]


def _divergences(d):
    return {
        "compared_tokens": len(d),
        "js_divergence_error": _mean(np.log(np.cosh(d / 2))),
        "gen_kl_error": _mean(np.expm1(d) - d),
        "logprob_abs_diff_mean": _mean(np.abs(d)),
    }


def _known_lags(sample, turns=None):
    per_token = sample.token_lags is not None
    mask = sample.mask & (turns is None or _in_turns(sample, turns))
    lags = sample.token_lags[mask] if per_token else np.array([sample.lag], dtype=float)
    return lags[np.isfinite(lags)]


def _mean_lag(samples, turns=None):
    known = [_known_lags(sample, turns) for sample in samples]
    return _mean([lags.mean() for lags in known if len(lags)])


def sequence_ess(sums):
    ratios = np.exp(np.array(sums) - max(sums))
    return float(ratios.mean() ** 2 / (ratios**2).mean())


def _logprobs(samples):
    rows = [_gaps(sample) for sample in samples]
    d = np.concatenate(rows)
    lags = [lags for lags in map(_known_lags, samples) if len(lags)]
    values = _divergences(d) | {
        "policy_lag_mean": _mean_lag(samples),
        "policy_lag_max": max((row.max() for row in lags), default=None),
        "logprob_diff_std": float(d.std()) if len(d) else None,
        "ratio_outside_fraction": _mean(np.abs(d) > math.log(2)),
        "seq_ess_fraction": sequence_ess([r.sum() for r in rows if len(r)]) if len(d) else None,
    }
    if max(map(_turns, samples)) > 1:
        for name, turns in {"0": [0], "1": [1], "2": [2], "3_plus": range(3, 99)}.items():
            # Every sample has a first turn, even an empty one.
            if members := [s for s in samples if name == "0" or _in_turns(s, turns).any()]:
                found = _divergences(np.concatenate([_gaps(sample, turns) for sample in members]))
                found["policy_lag_mean"] = _mean_lag([s for s in members if s.mask.any()], turns)
                values |= {f"by_turn/{name}/{key}": value for key, value in found.items()}
    return values


def _policy(samples):
    logprobs = _selected(samples, "sampler")
    ratio, y = np.exp(logprobs - _selected(samples, "old")), _selected(samples, "ref") - logprobs
    advantages = np.repeat([s.advantage for s in samples], [s.mask.sum() for s in samples])
    clipped = (ratio < 0.8) & (advantages < 0) | (ratio > 1.2) & (advantages > 0)
    return {
        "entropy": _mean(_selected(samples, "entropy")),
        "clip_fraction": _mean(clipped),
        "ref_kl": _mean(np.expm1(y) - y),
    }


def _critic(samples):
    values, returns = _selected(samples, "value"), _selected(samples, "returns")
    explained = 1 - np.var(returns - values) / np.var(returns) if len(returns) > 1 else None
    return {
        "value_mean": _mean(values),
        "return_mean": _mean(returns),
        "value_explained_variance": explained,
    }


def _own(given):
    given = np.array(given, dtype=np.float64)
    values = given[np.isfinite(given)]
    found = dict.fromkeys(STATS) | {"invalid": len(given) - len(values) or None}
    if len(given):
        found |= {"count": len(values), "sum": 0}
    if len(values):
        found |= {s: float(getattr(np, s)(values)) for s in ("mean", "sum", "std", "min", "max")}
        found |= {s: _quantile(values, float(s[1:])) for s in STATS if s.startswith("p")}
    return found


def _weighted_loss(batches):
    given = [batch for batch in batches if batch.loss is not None and batch.weight]
    valid = [batch for batch in given if math.isfinite(batch.loss)]
    weight = sum(batch.weight for batch in valid)
    return {
        "mean": sum(batch.loss * batch.weight for batch in valid) / weight if weight else None,
        "invalid": len(given) - len(valid) or None,
    }


_FAMILIES = {
    "tokens": _tokens,
    "rewards": _rewards,
    "logprobs": _logprobs,
    "policy": _policy,
    "critic": _critic,
    "wide": lambda samples: _own(_selected(samples, "wide")),
    "latency": lambda samples: _own([s.latency for s in samples if s.latency is not None]),
}


def kept_samples(step):
    return [sample for batch in step for sample in batch.samples if sample.kept]


def expected(step, admitted=None):
    """Each standalone metric's keys, with `None` for those that must be absent.

    Args:
        admitted: For some axes, the labels that keep their names. The rest are pooled.
    """

    def slice_of(axis, label):
        is_named = axis not in (admitted or {}) or label in admitted[axis]
        return f"by_{axis}/{label if is_named else 'other'}/"

    samples, slices, workers = kept_samples(step), defaultdict(list), defaultdict(list)
    for sample in samples:
        for axis, label in sample.labels.items():
            if label is not None:
                slices[slice_of(axis, label)].append(sample)
    found = {}
    for family, reference in _FAMILIES.items():
        found[family] = reference(samples)
        if "count" in found[family] and found[family]["count"] is None:
            found[family] |= {"count": 0, "sum": 0}  # the name was recorded, with no values
        for prefix, members in slices.items():
            values = reference(members)
            keys = SLICED[family].split() if family in SLICED else values
            if family == "tokens" and not values["num_trained_samples"]:
                keys = [key for key in keys if "trained" not in key]
            found[family] |= {prefix + key: values[key] for key in keys}
    for batch in step:
        workers[""].append(batch)
        if batch.worker is not None:
            workers[slice_of("worker", batch.worker)].append(batch)
    found["loss"] = {
        prefix + key: value
        for prefix, batches in workers.items()
        for key, value in _weighted_loss(batches).items()
    }
    return found


def as_logs(families):
    """Name the standalone metrics' keys as a tracker with no prefix does."""
    logs = {}
    for family, values in families.items():
        for key, value in values.items():
            if family in ("wide", "latency", "loss"):
                prefix, slash, stat = key.rpartition("/")
                key = prefix + slash + family + ("" if stat == "mean" else f"_{stat}")
            logs[key] = value
    return logs


def differences(found, wanted):
    """The wanted keys that are wrong, and any sliced key that nobody wanted."""
    wrong = {}
    for key in {*wanted, *(key for key in found if key.startswith("by_"))}:
        got, value = found.get(key), wanted.get(key)
        if got is None or value is None:
            is_right = got is value
        elif isinstance(value, int):
            is_right = got == value
        elif {"p1", "p50", "p95", "p99.9"} & set(key.rpartition("/")[2].split("_")):
            is_right = abs(got - value) <= 0.01 * abs(value)
        else:
            is_right = math.isclose(got, value, rel_tol=2e-5, abs_tol=1e-7)
        if not is_right:
            wrong[key] = (got, value)
    return dict(sorted(wrong.items()))
