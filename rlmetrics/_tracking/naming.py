"""The names under which keys are logged."""

from collections.abc import Collection, Mapping, Sequence

from rlmetrics import _checks


def name_keys(
    keys: Collection[str], prefixes: Sequence[str], rename: Mapping[str, str | None] | None
) -> dict[str, dict[str, str]]:
    """Map each prefix to its keys' logged names, leaving out the dropped ones.

    A bare key in `rename` is renamed under every prefix, and keeps the prefix. A key with its
    prefix gets the new name as it stands.
    """
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping):
        raise ValueError(f"`rename` must map keys to new names or None, got {rename!r}.")
    known = {*keys, *(prefix + key for prefix in prefixes for key in keys)}
    for old, new in rename.items():
        _checks.choice("rename", old, known)
        if new is not None and (not isinstance(new, str) or not new):
            raise ValueError(f"`rename[{old!r}]` must be a name, or None to drop it, got {new!r}.")

    names: dict[str, dict[str, str]] = {prefix: {} for prefix in prefixes}
    sources: dict[str, str] = {}
    for prefix in prefixes:
        for key in keys:
            short = rename.get(key, key)
            name = rename.get(prefix + key, short and prefix + short)
            if name is None:
                continue
            if sources.setdefault(name, prefix + key) != prefix + key:
                raise ValueError(
                    f"`rename` would log both {sources[name]!r} and {prefix + key!r} as {name!r}. "
                    "Rename or drop one of them."
                )
            names[prefix][key] = name
    return names
