"""The logged keys, from their definitions."""

from collections.abc import Iterator

from rlmetrics._tracker.keys import RUN_KEYS, TIME_KEYS
from rlmetrics._tracker.settings import Settings
from scripts.sections.markdown import table

_OF_NO_METRIC = {
    "time": {"time/<phase>": "seconds per step in a phase", **TIME_KEYS},
    "run": RUN_KEYS,
}


def keys(*groups: str) -> Iterator[str]:
    """A group is "time", "run", or the name of one of `Specs`."""
    if groups[0] in _OF_NO_METRIC:
        rows = ((f"`{name}`", meaning) for name, meaning in _OF_NO_METRIC[groups[0]].items())
        yield table(("Key", "Value"), rows)
        return
    specs = vars(Settings(pass_k=(7,)).specs)
    yield table(
        ("Key", "Value", "Per slice"),
        (
            (
                f"`{key.name.replace('_at_7', '_at_<k>')}`",
                key.meaning,
                "yes" if key.per_slice else "",
            )
            for group in groups
            for key in specs[group].logged_keys
        ),
    )
