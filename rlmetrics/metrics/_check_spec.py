"""Finds the mistakes in a user's metric before anything is recorded."""

import re
from collections.abc import Callable
from typing import Any

from rlmetrics._state.fields import Max, Min, Moments, Sum
from rlmetrics.metrics._keys import Key
from rlmetrics.metrics._spec import SKETCH, BuiltinSpec, MetricSpec

_MAX_FIELDS = 256
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# The tracker has tables, or counts refused calls, under these names.
_TAKEN_NAMES = frozenset(
    {"tokens", "trained", "logprobs", "logits", "policy", "rewards", "critic", "gradients"}
    | {"workers", "times", "faults", "notices", "failures", "cuts", "worst", "texts"}
    | {"merge", "phase", "time"}
)


def check_spec(spec: Any) -> MetricSpec:
    """Return a user's metric, or say what is wrong with its definition."""
    if isinstance(spec, type) and issubclass(spec, MetricSpec):
        raise TypeError(f"A metric must be an instance. Pass `{spec.__name__}()`.")
    if not isinstance(spec, MetricSpec):
        raise TypeError(f"A metric must be a `MetricSpec`, got {spec!r:.80}.")
    if isinstance(spec, BuiltinSpec):
        return spec
    owner, name = type(spec).__name__, getattr(spec, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"`{owner}.name` must be a letter and up to 63 more letters, digits and underscores, "
            f"got {name!r:.80}."
        )
    if name in _TAKEN_NAMES:
        raise ValueError(f"`{owner}.name` is {name!r}, which rlmetrics uses. Choose another one.")
    if not callable(getattr(spec, "measure", None)):
        raise TypeError(f"`{owner}` needs a method `measure`, which returns `self.reduce(...)`.")
    _check_names(
        f"{owner}.fields",
        spec.fields,
        "`Sum`, `Max`, `Min` or `Moments`, each with only a name",
        lambda field: type(field) in (Sum, Max, Min, Moments) and field == type(field)(field.name),
        lambda name: name in ("calls", "invalid", SKETCH),
    )
    _check_names(
        f"{owner}.keys",
        spec.keys,
        "`Key(name, meaning, function)`",
        lambda key: isinstance(key, Key) and isinstance(key.meaning, str) and callable(key.value),
        lambda key: key == f"invalid_{name}",
    )
    for key in spec.keys:
        if key.cumulative and key.per_slice:
            raise ValueError(f"The key {key.name!r} can be `cumulative` or `per_slice`, not both.")
    return spec


def _check_names(
    what: str, items: Any, kind: str, fits: Callable[[Any], bool], is_taken: Callable[[str], bool]
) -> None:
    if not isinstance(items, tuple | list) or not 0 < len(items) <= _MAX_FIELDS:
        raise TypeError(
            f"`{what}` must be a tuple of 1 to {_MAX_FIELDS} of {kind}; got {items!r:.80}."
        )
    seen = set()
    for item in items:
        if not fits(item):
            raise TypeError(f"`{what}` must hold {kind}; got {item!r:.80}.")
        name = item.name
        if not isinstance(name, str) or not 0 < len(name) <= 128 or not name.isprintable():
            raise ValueError(
                f"A name in `{what}` must have 1 to 128 printable characters, got {name!r:.80}."
            )
        if name in seen or is_taken(name):
            why = "twice" if name in seen else "that rlmetrics uses"
            raise ValueError(f"`{what}` has the name {name!r} {why}. Choose another one.")
        seen.add(name)
