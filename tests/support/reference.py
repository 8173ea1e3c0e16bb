"""The definitions, in 60-digit arithmetic."""

import mpmath as mp

mp.mp.dps = 60


def mean(values):
    values = list(values)
    return mp.fsum(values) / len(values)


def clamp(d):
    return max(mp.mpf(-30), min(mp.mpf(30), d))


def k3(d):
    return mp.exp(clamp(d)) - 1 - d


def js(t, s):
    """NeMo RL's formula, through the mixture."""
    mixture = mp.log((mp.exp(t) + mp.exp(s)) / 2)
    return mean(mp.exp(x - mixture) - 1 - (x - mixture) for x in (t, s))


def bounded_js(gaps):
    halves = [clamp(d) / 2 for d in gaps]
    weights = [(1 + mp.exp(2 * h)) / 2 for h in halves]
    terms = [h * mp.tanh(h) - mp.log(mp.cosh(h)) for h in halves]
    return mp.fdot(weights, terms) / mp.fsum(weights)


def exact(tensor):
    return [mp.mpf(value) for value in tensor.double().flatten().tolist()]


def divergences(trainer, sampler):
    t, s = exact(trainer), exact(sampler)
    gaps = [a - b for a, b in zip(t, s, strict=True)]
    values = {
        "js_divergence_error": mean(map(js, t, s)),
        "js_divergence_bounded": bounded_js(gaps),
        "gen_kl_error": mean(map(k3, gaps)),
        "policy_kl_error": mean(k3(-d) for d in gaps),
        "token_mult_prob_error": mean(mp.exp(clamp(abs(d))) for d in gaps),
        "sampling_importance_ratio": mean(mp.exp(clamp(d)) for d in gaps),
        "chi_square": mean(mp.expm1(clamp(d)) ** 2 for d in gaps),
        "logprob_abs_diff_mean": mean(map(abs, gaps)),
    }
    return {key: float(value) for key, value in values.items()}


def logit_divergences(trainer, sampler):
    """JSD and KL(sampler, trainer) of one row."""

    def softmax(row):
        weights = [mp.exp(x) for x in exact(row)]
        total = mp.fsum(weights)
        return [w / total for w in weights]

    def kl(first, second):
        pairs = zip(first, second, strict=True)
        return mp.fsum(a * mp.log(a / b) if b else mp.inf for a, b in pairs if a)

    p, q = softmax(trainer), softmax(sampler)
    mixture = [(a + b) / 2 for a, b in zip(p, q, strict=True)]
    return float((kl(p, mixture) + kl(q, mixture)) / 2), float(kl(q, p))
