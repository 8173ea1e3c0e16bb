"""Brings the `state_dict` of a tracker or an adapter into today's format."""

from collections.abc import Mapping
from typing import Any

# State is read by name, and a name that it lacks is empty. So a new field needs no new format.
FORMAT_VERSION = 3


def upgraded(state: Any, steps_done: int | None = None) -> dict[str, Any]:
    """Return a copy of the state in today's format. Its entries are not checked here.

    Args:
        steps_done: The framework's own count of the steps in this checkpoint.
    """
    version = _version_of(state)
    new: dict[str, Any] = dict(state)
    if version < 2:
        new = {"slices": {}, "names": []} | new
    if version < 3 and steps_done is not None and isinstance(new.get("steps"), int):
        new["steps"] = min(new["steps"], steps_done)  # the verl adapter stored one too many
    return new | {"format_version": FORMAT_VERSION}


def _version_of(state: Any) -> int:
    version: Any = state.get("format_version") if isinstance(state, Mapping) else None
    if version not in range(1, FORMAT_VERSION + 1):
        newer = isinstance(version, int) and version > FORMAT_VERSION
        raise ValueError(
            f"The state has format_version {version!r}, and this rlmetrics reads up to "
            f"{FORMAT_VERSION}. "
            + ("Upgrade rlmetrics." if newer else "Pass what `state_dict()` returned.")
        )
    return int(version)
