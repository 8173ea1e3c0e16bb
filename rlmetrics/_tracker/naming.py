"""The names under which keys are logged."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlmetrics import _validate
from rlmetrics._warnings import Warn
from rlmetrics.metrics._keys import Values
from rlmetrics.metrics._own_values.spec import OwnValueSpec, check_name, check_stats, own_value_spec
from rlmetrics.metrics._rewards.spec import PART
from rlmetrics.metrics._spec import MetricSpec
from rlmetrics.metrics._workers import WORKERS

Logs = dict[str, int | float]

_MAX_OWN_SPECS = 4096
_SLICED = re.compile(r"(by_[^/]+/[^/]+/)(.+)")
_FROM_DATA = re.compile(r"by_[^/]+/[^/]+/.+|reward_part/.+")


@functools.lru_cache(maxsize=1 << 14)
def _is_chosen(globs: tuple[str, ...], *names: str) -> bool:
    """The last glob that matches a key's own or new name decides. `!` leaves the key out."""
    for glob in reversed(globs):
        if any(fnmatch.fnmatchcase(name, glob.removeprefix("!")) for name in names):
            return glob[0] != "!"
    return bool(globs) and all(glob[0] == "!" for glob in globs)


def prefix_of(loop: str, prefix: str) -> str:
    """A loop's name replaces the word `train` in training's prefix, or goes before it."""
    replaced, found = re.subn("(?<![A-Za-z])train(?![A-Za-z])", lambda _: loop, prefix)
    return replaced if found else f"{loop}/{prefix}"


def all_prefixes(prefix: str, loops: Sequence[str], rename: Mapping[str, object]) -> list[str]:
    """A plain loop declares no evaluations, so `rename` itself shows which it has."""
    usual = (prefix_of(loop, prefix) for loop in ("val", "test", "eval"))
    renamed = [each for each in usual if any(str(key).startswith(each) for key in rename)]
    return [prefix, *([prefix_of(loop, prefix) for loop in loops] or renamed)]


def _split_slice(key: str) -> tuple[str, str]:
    """Return a key's start, as `by_env/math/`, which is empty for all the data, and the rest."""
    sliced = _SLICED.fullmatch(key)
    return (sliced[1], sliced[2]) if sliced else ("", key)


class Naming:
    """Applies a prefix, `rename` and `keys` to keys. A name that the user chose wins over ours.

    A bare key in `rename` is renamed under every prefix and in every slice, and keeps the prefix.
    A key with its prefix gets the new name as it stands.

    Args:
        keys: The built-in keys.
        prefixes: Those of all loops, with training's first.
        metrics: The user's own.
        declared: Own values that are known beforehand, and so can be renamed.
        globs: The setting `keys`.
    """

    def __init__(
        self,
        keys: Sequence[str],
        prefixes: Sequence[str],
        rename: Mapping[str, str | None],
        metrics: Sequence[MetricSpec] = (),
        declared: Sequence[OwnValueSpec] = (),
        globs: Sequence[str] | None = None,
    ) -> None:
        self._globs = None if globs is None else tuple(globs)
        self.keys, self.prefixes, self._rename = keys, prefixes, rename
        for glob in self._globs or ():
            if glob.lstrip("!").startswith(tuple(filter(None, prefixes))):
                raise ValueError(f"`keys` has {glob!r}. Write each glob without the keys' prefix.")
        self._ours = dict.fromkeys([*keys, *WORKERS.key_names()])
        self._of_metrics = _keys_of_metrics(metrics)
        self._declared = dict.fromkeys(
            k for spec in (*metrics, *declared) for k in spec.key_names()
        )
        self._known = [*self._ours, *self._declared]
        for old, new in rename.items():
            self._locate("rename", old)
            if new is not None and (not isinstance(new, str) or not new):
                raise ValueError(
                    f"`rename[{old!r}]` must be a name, or None to drop it, got {new!r}."
                )
        self._new_bare_names = {new for old, new in rename.items() if self._is_bare(old)}
        self._new_full_names = {new for old, new in rename.items() if not self._is_bare(old)}
        self._refuse_clashes()
        self._own_specs: dict[Any, OwnValueSpec] = {}  # the accepted ones, by name and stats
        for metric in declared:
            self.check_own(metric)

    def logs(
        self,
        ours: Values,
        prefix: str,
        users: Values | None = None,
        warn: Warn | None = None,
    ) -> Logs:
        """Name our values and the user's. A user's key holds its name even if it has no value."""
        theirs = {
            name: value
            for key, value in (users or {}).items()
            if (name := self._name(prefix, key, is_users=True))
            and self._is_shown(prefix, key, name)
        }
        logs = {}
        for key, value in ours.items():
            name = None if value is None else self._name(prefix, key, is_users=False)
            if value is None or name is None or not self._is_shown(prefix, key, name):
                continue
            if name not in theirs and not self._is_hidden_by_rename(prefix, key, name):
                logs[name] = value
            elif warn is not None:
                warn(
                    f"hidden {_split_slice(key)[1]}",
                    f"your name {name!r} hides rlmetrics' own {key!r} in the logs. The health "
                    "checks still read rlmetrics' own. To log both, choose another name.",
                )
        return logs | {name: value for name, value in theirs.items() if value is not None}

    def logged_names(self, setting: str, keys: Sequence[str]) -> list[str]:
        """Look up keys, bare for training or with a loop's prefix. Dropped keys are left out.

        An unknown key may be an own value, unless it looks like one of ours misspelt.
        """
        names = []
        for key in _validate.items(setting, keys):
            prefix, bare = self._split(key) if isinstance(key, str) else ("", key)
            if not isinstance(key, str) or difflib.get_close_matches(bare, self._known, 1, 0.8):
                prefix, bare = self._locate(setting, key)
            names.append(self._name(prefix, bare, is_users=self._means_users(bare)))
        return [name for name in names if name is not None]

    def own_spec(self, name: Any, stats: Any) -> OwnValueSpec:
        """The metric of an own value. It raises if the name or the stats are bad, or taken."""
        try:
            return self._own_specs[name, stats]
        except (KeyError, TypeError):
            spec = own_value_spec(check_name("name", name), check_stats(stats))
        self.check_own(spec)
        return spec

    def check_own(self, metric: OwnValueSpec) -> None:
        """Refuse an own value if the user has given one of its keys' names to something else."""
        if (metric.key, metric.stats) in self._own_specs:
            return
        if metric.key.startswith(PART):
            raise ValueError(
                f"The name {metric.key!r} clashes with those of the reward's parts. Pass the "
                "value in `parts` with the rewards, or choose another name."
            )
        for key in metric.key_names():
            if key in self._of_metrics:
                raise ValueError(
                    f"The name {metric.key!r} clashes with the key {key!r} of your metric "
                    f"{self._of_metrics[key]!r}. Choose another one."
                )
            if key not in self._declared and any(self._is_new_name(p, key) for p in self.prefixes):
                raise ValueError(
                    f"The name {metric.key!r} clashes with the new name {key!r} in `rename`. "
                    "Choose another one."
                )
        if len(self._own_specs) < _MAX_OWN_SPECS:
            self._own_specs[metric.key, metric.stats] = metric

    def _name(self, prefix: str, key: str, *, is_users: bool) -> str | None:
        """Return `None` for a key that `rename` drops."""
        if not self._rename or self._means_users(key) != is_users:
            return prefix + key
        if prefix + key in self._rename:
            return self._rename[prefix + key]
        start, bare = ("", key) if key in self._rename else _split_slice(key)
        new = self._rename.get(bare, bare)
        return new and prefix + start + new

    def _means_users(self, key: str) -> bool:
        """Whether a setting that names this key means the user's key, rather than ours."""
        bare = _split_slice(key)[1]
        if key in self._declared or bare in self._declared:
            return True
        return bare not in self._ours and not bare.startswith(PART)

    def _is_shown(self, prefix: str, key: str, name: str) -> bool:
        return self._globs is None or _is_chosen(self._globs, key, name.removeprefix(prefix))

    def _is_hidden_by_rename(self, prefix: str, key: str, name: str) -> bool:
        """Whether a key of ours has kept a name that `rename` gives to another."""
        if not self._rename or name != prefix + key or not self._is_new_name(prefix, key):
            return False
        return all(self._rename.get(same) != same for same in (name, key, _split_slice(key)[1]))

    def _is_new_name(self, prefix: str, key: str) -> bool:
        is_bare_name = not self._new_bare_names.isdisjoint((key, _split_slice(key)[1]))
        return is_bare_name or prefix + key in self._new_full_names

    def _is_bare(self, key: str) -> bool:
        return key in self._known or bool(_FROM_DATA.fullmatch(key))

    def _split(self, key: str) -> tuple[str, str]:
        """Return a key's prefix, by default training's, and the rest."""
        longest_first = sorted(self.prefixes, key=len, reverse=True)
        prefix = (
            None
            if self._is_bare(key)
            else next((p for p in longest_first if key.startswith(p)), None)
        )
        return (self.prefixes[0], key) if prefix is None else (prefix, key.removeprefix(prefix))

    def _locate(self, setting: str, key: str) -> tuple[str, str]:
        """Split a key that is ours, declared, or made of a slice's or a part's name."""
        places = {
            prefix + known: (prefix, known) for prefix in self.prefixes for known in self._known
        }
        places |= {known: (self.prefixes[0], known) for known in self._known}
        if isinstance(key, str) and key not in places and self._is_bare(self._split(key)[1]):
            return self._split(key)
        return places[_validate.choice(setting, key, places)]

    def _refuse_clashes(self) -> None:
        """Refuse settings in which the user gives two keys one name."""
        sources: dict[str, str] = {}
        chosen = [*self._declared, *filter(self._is_bare, self._rename)]
        with_prefix = [self._split(old) for old in self._rename]
        for prefix, key in (*((p, k) for p in self.prefixes for k in chosen), *with_prefix):
            name = self._name(prefix, key, is_users=self._means_users(key))
            if name is not None and sources.setdefault(name, prefix + key) != prefix + key:
                raise ValueError(
                    f"`rename` would log both {sources[name]!r} and {prefix + key!r} as "
                    f"{name!r}. Rename or drop one of them."
                )


def _keys_of_metrics(metrics: Sequence[MetricSpec]) -> dict[str, str]:
    """Map each key of the user's metrics to its metric's name. Raises if two share a key."""
    owners: dict[str, str] = {}
    for spec in metrics:
        for key in spec.key_names():
            if owners.setdefault(key, spec.name) != spec.name:
                raise ValueError(
                    f"The metric {spec.name!r} has the key {key!r}, and so has another metric. "
                    "Choose another name."
                )
    return owners
