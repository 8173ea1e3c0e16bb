"""The name under which every adapter saves a run that an alarm has stopped."""

import itertools
import logging
from collections.abc import Callable


def unused_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """`name`, with `-v1`, `-v2`, ... if earlier attempts stopped at the same step."""
    versions = (f"{name}-v{version}" for version in itertools.count(1))
    return next(each for each in itertools.chain([name], versions) if not is_taken(each))


def tell_where(path: object) -> None:
    logging.getLogger("rlmetrics").warning(
        "rlmetrics: the stopped state is in %s. The trainer's checkpoints are as they were.", path
    )
