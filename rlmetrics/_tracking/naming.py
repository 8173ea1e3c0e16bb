"""The names under which keys are logged."""

from collections.abc import Collection, Mapping, Sequence

from rlmetrics import _checks


class Naming:
    """Applies a prefix and `rename` to keys.

    A bare key in `rename` is renamed under every prefix, and keeps the prefix. A key with its
    prefix gets the new name as it stands.

    Attributes:
        keys: Every key that needs no name from the user.
    """

    def __init__(
        self, keys: Collection[str], prefixes: Sequence[str], rename: Mapping[str, str | None]
    ) -> None:
        self.keys, self.prefixes, self._rename = keys, prefixes, rename
        known = {*keys, *(prefix + key for prefix in prefixes for key in keys)}
        for old, new in rename.items():
            _checks.choice("rename", old, known)
            if new is not None and (not isinstance(new, str) or not new):
                raise ValueError(
                    f"`rename[{old!r}]` must be a name, or None to drop it, got {new!r}."
                )
        self._names = {
            prefix: {key: self._name(prefix, key) for key in keys} for prefix in prefixes
        }
        self._refuse_clashes()

    def captions(self, setting: str, keys: Sequence[str]) -> dict[str, str]:
        """Look up keys, bare for training or with a loop's prefix, for the progress bar.

        Returns each one's logged name, and that name without training's prefix. Dropped keys are
        left out.
        """
        training = self.prefixes[0]
        places = {prefix + key: (prefix, key) for prefix in self.prefixes for key in self.keys}
        places |= {key: (training, key) for key in self.keys}
        chosen = [places[_checks.choice(setting, k, places)] for k in _checks.items(setting, keys)]
        names = [self._names[prefix][key] for prefix, key in chosen]
        return {name: name.removeprefix(training) for name in names if name is not None}

    def logs(self, values: Mapping[str, int | float | None], prefix: str) -> dict[str, int | float]:
        names = self._names[prefix]
        return {
            name: value
            for key, value in values.items()
            if value is not None and (name := names[key]) is not None
        }

    def _name(self, prefix: str, key: str) -> str | None:
        short = self._rename.get(key, key)
        return self._rename.get(prefix + key, short and prefix + short)

    def _refuse_clashes(self) -> None:
        sources: dict[str, str] = {}
        for prefix, names in self._names.items():
            for key, name in names.items():
                if name is not None and sources.setdefault(name, prefix + key) != prefix + key:
                    raise ValueError(
                        f"`rename` would log both {sources[name]!r} and {prefix + key!r} as "
                        f"{name!r}. Rename or drop one of them."
                    )
