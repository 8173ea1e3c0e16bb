"""Decides which of a log's columns stands for which of our keys."""

import difflib
import functools
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from rlmetrics._readers.errors import ReadError
from rlmetrics._readers.logs.frameworks import FRAMEWORKS, OWN_LOOP, Framework

# The trainer's own count comes first, since W&B's and TensorBoard's may count calls of `log`.
STEPS = (
    *("global_step", "training_global_step", "trainer_global_step", "global_steps", "rollout_step"),
    *("global_step_max_steps", "step", "steps", "train_step", "progress_batch"),
    *("iteration", "iter", "grpo_step", "ppo_step", "rl_step"),
)
WANDB_STEP = "_step"
# Keys that only rlmetrics logs. What stands before one of them is the prefix of all of ours.
_OUR_SIGNS = re.compile(
    r"((?:(?!by_[^/]+/).)*?)(?:time/other|num_gen_tokens|compared_tokens|invalid_rewards|"
    r"zero_variance_group_fraction|health_severity|throughput_per_gpu)",
    re.IGNORECASE,
)
_KEYS = {key for each in (*FRAMEWORKS, OWN_LOOP) for key in each.names} | {
    *("duplicate_sample_fraction", "sampler_log_ppl", "reward_stderr", "invalid_rewards"),
    *("invalid_grad_norms", "num_samples"),
}
_OUR_FAMILIES = re.compile(r"(reward_part|health|by_[^/]+/[^/]+|time)/.+|pass_at_\d+")
_EVALUATION = re.compile(r"(?:^|/)(?:eval|val|valid|validation|test)(?:[/_ -]|$)", re.IGNORECASE)


class Columns(NamedTuple):
    """What a log's columns mean.

    Attributes:
        ours: Our key for each column that stands for one.
        complements: The columns that hold one minus their key.
        steps: The columns that may hold a row's step, the best first.
    """

    framework: str
    ours: dict[str, str]
    complements: frozenset[str]
    steps: tuple[str, ...]
    evaluations: frozenset[str]


@functools.lru_cache(maxsize=1 << 14)
def plain(name: str) -> str:
    return re.sub(r"[\s/._-]+", "_", name.strip()).casefold()


def checked_names(names: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(names or {}, Mapping) or not all(
        isinstance(text, str) for pair in (names or {}).items() for text in pair
    ):
        raise ValueError(f'`names` must map our keys to columns, as {{"reward": "R"}}: {names!r}.')
    return dict(names or {})


def match(
    columns: Collection[str],
    names: Mapping[str, str],
    wanted: Collection[str] = (),
    *,
    strict: bool = True,
) -> Columns:
    """Find our keys among the columns.

    Args:
        names: Our keys and their columns, which win. Unless `strict`, a column may be absent.
        wanted: Further keys to look for, which the user's own checks need.
    """
    chosen = {key: _named(key, name, columns, strict) for key, name in names.items()}
    step = chosen.pop("step", None)
    evaluations = {c for c in columns if _EVALUATION.search(c) and c not in chosen.values()}
    training = [column for column in columns if column not in evaluations and column != step]
    prefix = _our_prefix(training)
    by_name: dict[str, list[str]] = {}
    for start in ("", "train_"):  # a column without the prefix comes first
        for column in training:
            if plain(column).startswith(start) and not (prefix and _is_under(prefix, column)):
                by_name.setdefault(plain(column).removeprefix(start), []).append(column)
    signed = [each for each in FRAMEWORKS if by_name.keys() & map(plain, each.signs.split())]
    known = max(signed, key=lambda each: len(_of_framework(each, by_name, ())), default=None)
    found = [chosen, _under_prefix(prefix, training)]
    found += [_of_framework(known, by_name, training)] if known else []
    # A framework's other columns may only look like ours.
    found += [
        {
            key: _only(by_name[plain(key)])
            for key in (*wanted, *sorted(_KEYS))
            if plain(key) in by_name
        }
    ]
    if not known and prefix is None:
        found += [_our_families(training), _of_framework(OWN_LOOP, by_name, training)]
    ours: dict[str, str] = {}
    taken = {key for key, name in names.items() if not name}
    for key, column in (pair for each in found for pair in each.items()):
        if column and column not in ours and key not in taken:
            ours[column] = key
            taken.add(key)
    inverted = {
        plain(n) for text in (known.complements if known else {}).values() for n in text.split()
    }
    steps = [column for name in STEPS for column in by_name.get(name, ()) if column not in ours]
    steps = [step] if step else steps or [column for column in columns if column == WANDB_STEP]
    labels = [known.name] if known else []
    if prefix is not None:
        labels.append("rlmetrics")
    complements = frozenset(c for c in ours if plain(c) in inverted and c not in chosen.values())
    framework = " and ".join(labels) or OWN_LOOP.name
    return Columns(
        framework, ours, complements, tuple(dict.fromkeys(steps)), frozenset(evaluations)
    )


def _named(key: str, name: str, columns: Collection[str], strict: bool) -> str:
    found = [name] if name in columns else [c for c in columns if plain(c) == plain(name)]
    if strict and name and not found:
        close = difflib.get_close_matches(name, columns, 3, 0.5) or list(columns)[:12]
        raise ReadError(f"there is no column {name!r} for {key}. It has {close!r:.400}.")
    misspelt = strict and key not in _KEYS and difflib.get_close_matches(key, _KEYS, 1, 0.85)
    if misspelt and not _OUR_FAMILIES.fullmatch(key):
        raise ReadError(f"{key!r} is none of our keys. Did you mean {misspelt[0]!r}?")
    return _only(found) if found else ""


def _only(columns: list[str]) -> str:
    first, *others = columns
    if twins := [other for other in others if other.casefold().strip() == first.casefold().strip()]:
        raise ReadError(f"the columns {first!r} and {twins[0]!r} have the same name. Rename one.")
    return first


def _our_prefix(columns: Collection[str]) -> str | None:
    matches = (_OUR_SIGNS.fullmatch(column) for column in columns)
    prefixes = Counter(found[1].lower() for found in matches if found)
    return prefixes.most_common(1)[0][0] if prefixes else None


def _is_under(prefix: str, column: str) -> bool:
    return column.lower().startswith(prefix) and plain(column[len(prefix) :]) not in STEPS


def _under_prefix(prefix: str | None, columns: Collection[str]) -> dict[str, str]:
    if prefix is None:
        return {}
    bare = {column: column[len(prefix) :] for column in columns if _is_under(prefix, column)}
    # Without a prefix, a framework's columns stand among ours.
    return {
        key.lower() if key.lower() in _KEYS else key: column
        for column, key in bare.items()
        if prefix not in ("", "train/")
        or key.lower() in _KEYS
        or _OUR_FAMILIES.fullmatch(key)
        or ("/" not in key and key not in ("kl", "epoch"))
    }


def _our_families(columns: Collection[str]) -> dict[str, str]:
    bare = {column: column.removeprefix("train/") for column in columns}
    return {key: column for column, key in bare.items() if _OUR_FAMILIES.fullmatch(key)}


def _of_framework(
    framework: Framework, by_name: Mapping[str, list[str]], columns: Collection[str]
) -> dict[str, str]:
    found = {}
    for key, names in {**framework.names, **framework.complements}.items():
        if name := next((name for name in map(plain, names.split()) if name in by_name), None):
            found[key] = _only(by_name[name])
    if framework.parts:
        for column in columns:
            spelt = re.sub(r" ?/ ?", "/", column.strip()[:500])
            part = re.fullmatch(f"(?:train/)?(?:{framework.parts})", spelt, re.IGNORECASE)
            if part and column not in found.values():
                found[f"reward_part/{part[part.lastindex or 1]}"] = column
    return found
