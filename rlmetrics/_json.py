"""Parses JSON quickly, and as leniently as Python writes it."""

import json
from typing import Any

import orjson


def loads(text: str | bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # as for NaN, or half of a surrogate pair
        return json.loads(text)
