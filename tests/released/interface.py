"""Describes the public interface in plain values, and finds what a later one breaks."""

import argparse
import inspect
import runpy
import sys
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[2] / "examples"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
STARS = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}


def parameters(function):
    """Only what a caller can rely on: not the order of keywords, nor the name of `*args`."""
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = parameter.kind.name
        entry = found[STARS.get(kind, parameter.name)] = {"kind": kind}
        if kind in (*POSITIONAL, "VAR_POSITIONAL"):
            entry["position"] = position
        if parameter.default is not parameter.empty:
            entry["default"] = repr(parameter.default)
    return found


def breaks(released, current):
    """List the changes to parameters that would break a released call."""
    changed = [
        f"`{name}` was {entry}, and is {current.get(name)}"
        for name, entry in released.items()
        if current.get(name) != entry
    ]
    return changed + [
        f"`{name}` is new, and has no default"
        for name, entry in current.items()
        if name not in released and "default" not in entry and entry["kind"] not in STARS
    ]


class Parsed(Exception):
    """Stops an example as it is about to read its command line."""


def flags(example):
    def stop(parser, *args, **kwargs):
        raise Parsed(parser)

    added = []
    add_argument = argparse.ArgumentParser.add_argument

    def remember(parser, *args, **kwargs):
        added.append((parser, add_argument(parser, *args, **kwargs)))
        return added[-1][1]

    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        main = runpy.run_path(str(EXAMPLES / example))["main"]
        with mock.patch.multiple(argparse.ArgumentParser, parse_args=stop, add_argument=remember):
            try:
                main()
            except Parsed as parsed:
                actions = [action for parser, action in added if parser is parsed.args[0]]
    return {
        flag: {
            "default": str(action.default),
            "required": action.required,
            "choices": list(action.choices or ()),
        }
        for action in actions
        for flag in action.option_strings
        if action.dest != "help"
    }
