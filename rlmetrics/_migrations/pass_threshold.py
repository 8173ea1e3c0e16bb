"""Data from before release 0.4, when `pass_threshold` was 0.0 by default.

Such data serves today's default as it is. A threshold of 0.0 judged rewards of 0 and 1, or -1 and
1, as they are judged now, and the stored extremes and moments show whether the rewards were such.
"""


def former_state_name(name: str) -> str:
    """The name under which a `RewardStats` without a threshold used to store its state."""
    start, _, end = name.rpartition("None")
    return f"{start}0_0{end}"


def is_former_default(setting: str, stored: object, today: str) -> bool:
    """Whether a snapshot's setting differs from a tracker's only by the change of the default."""
    return (setting, stored, today) == ("pass_threshold", "0.0", "None")
