"""Reads text files, gzipped or not, within limits that no real log comes near."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rlmetrics import _json
from rlmetrics._readers.errors import NotALogError, ReadError

LONGEST_LINE = 24_000_000  # characters; once parsed, a line can take twelve times its size
MAX_BRACKETS = 1_000_000
MAX_DEPTH = 64
# Logs shrink 5 to 50 times.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 256 << 20, 200

_BLOCK = 1 << 20
_BINARY = {
    rb"\x80[\x02-\x05]": "it is a pickle, as SkyRL writes. A pickle can run code, so it is never "
    "loaded. If you trust it, load it yourself, and write its content with `json.dump`.",
    rb"PK\x03\x04": "it is a zip archive, such as a spreadsheet or a checkpoint. Save it as CSV, "
    "or unpack it.",
    rb"PAR1": "it is a Parquet file, as TRL writes its completions. Those hold text and no "
    "log-probs. Check `trainer_state.json`, or save the log-probs of both sides for a diagnosis.",
    rb":W&B": "it is W&B's own binary file. Export the run's history as CSV.",
    rb"SQLite format": "it is an SQLite database. Export the run's metrics as CSV.",
}


class Progress(NamedTuple):
    """The callbacks by which a reader reports.

    `advance` is told how many more bytes have been read, and `notify` of what is left out.
    """

    advance: Callable[[float], Any]
    notify: Callable[[str], Any]


class Text:
    """An open file. `number` is that of the latest line."""

    def __init__(self, raw: Any, stream: TextIO, progress: Progress) -> None:
        self.number, self.progress = 0, progress
        self._raw, self._stream, self._done = raw, stream, 0
        self.head = stream.read(_BLOCK)
        stream.seek(0)

    def lines(self) -> Iterator[str]:
        """Yield each line with its end. Only the last one can lack that."""
        while line := self._stream.readline(LONGEST_LINE + 1):
            self.number += 1
            if len(line) > LONGEST_LINE:
                raise self.error(f"the line has over {LONGEST_LINE:,} characters, the limit.")
            if len(line) > 1:
                self._advance()
            yield line

    def read(self, size: int) -> str:
        self._advance()
        return self._stream.read(size)

    def error(self, cause: str) -> ReadError:
        return ReadError(cause, self.number)

    def _advance(self) -> None:
        place = self._raw.tell()
        if place > self._done:
            self.progress.advance(place - self._done)
            self._done = place


@contextmanager
def opened(path: Path, progress: Progress) -> Iterator[Text]:
    if not path.is_file():
        raise NotALogError("it is no regular file. Save a pipe's output to a file first.")
    with path.open("rb") as raw:
        try:
            stream: Any = _unpacked(raw, path) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = stream.peek(64)[:4096]
            is_wide = start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            for magic, cause in _BINARY.items():
                if re.match(magic, start):
                    raise NotALogError(cause)
            # Only numbers and names are read, so text in another encoding is harmless.
            text = io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors="replace")
            yield Text(raw, text, progress)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ReadError(f"the gzip stream is cut off or damaged ({error}).") from None


def _unpacked(raw: Any, path: Path) -> gzip.GzipFile:
    """A gzip file's stream, once its unpacked size has been checked.

    Unpacking once beforehand takes a small part of the time that parsing does.
    """
    stream, size = gzip.GzipFile(fileobj=raw), 0
    limit = max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * path.stat().st_size)
    while block := stream.read(_BLOCK):
        if (size := size + len(block)) > limit:
            raise ReadError(
                f"it unpacks to over {limit:,} bytes, the limit for a file of its size."
            )
    stream.seek(0)
    return stream


def json_objects(text: Text) -> Iterator[dict[str, Any]]:
    """Yield the objects of JSON Lines, or of one JSON list, with `text.number` at each."""
    first = text.head.lstrip().partition("\n")[0]
    if re.match(r"\s*\[\s*\{", text.head):
        yield from json_list(text, text.head.index("["))
    elif first.strip() == "{":
        raise ReadError("it is one JSON object. Put one sample on each line, or all in a list.", 1)
    else:
        yield from json_lines(text)


def json_lines(text: Text) -> Iterator[dict[str, Any]]:
    for line in text.lines():
        if len(line) > MAX_BRACKETS and line.count("[") + line.count("{") > MAX_BRACKETS:
            raise text.error("the line holds too many nested lists or objects.")
        if not (content := line.strip().strip("\ufeff\0")):  # joined files have a BOM each
            continue
        _check_depth(content, text)
        try:
            found = _json.loads(content)
        except (ValueError, RecursionError) as error:
            if not line.endswith("\n") and content.startswith("{"):
                text.progress.notify(
                    f"line {text.number}: the last line is cut off, and is left out."
                )
                return
            raise text.error(f"not valid JSON ({_cause(error)}).") from None
        if not isinstance(found, dict):
            raise text.error(f"expected an object, got a {type(found).__name__}.")
        yield found


def json_list(text: Text, start: int) -> Iterator[dict[str, Any]]:
    """Yield the objects of the list whose bracket is at `start`, in memory for one of them."""
    decode, separator = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*")
    text.number = text.read(start + 1).count("\n") + 1
    held, at, has_ended = "", 0, False
    while True:
        begin = separator.match(held, at).end()  # type: ignore[union-attr]
        text.number, at = text.number + held.count("\n", at, begin), begin
        if held[at : at + 1] == "]":
            return
        try:
            found, end = decode(held, at)
        except RecursionError:
            raise text.error("it is nested too deeply.") from None
        except ValueError as error:
            if len(held) - at > LONGEST_LINE:
                raise text.error(
                    f"an entry has over {LONGEST_LINE:,} characters, or is damaged."
                ) from None
            if (
                has_ended
                and held.rstrip().endswith(("]", "}"))
                and re.search(r"\]\s*\}?\s*$", held[-64:])
            ):
                text.number += held.count("\n", at, getattr(error, "pos", at))
                raise text.error(f"not valid JSON ({getattr(error, 'msg', error)}).") from None
            if has_ended and held.count("{", at) > MAX_DEPTH:
                raise text.error(f"not valid JSON ({getattr(error, 'msg', error)}).") from None
            if has_ended:
                text.progress.notify(
                    f"line {text.number}: the list is cut off, and is read up to there."
                )
                return
            more = text.read(max(_BLOCK, len(held) - at))
            held, at, has_ended = held[at:] + more, 0, not more
            continue
        if not isinstance(found, dict):
            raise text.error(f"expected an object, got a {type(found).__name__}.")
        yield found
        text.number, at = text.number + held.count("\n", at, end), end


_TOO_DEEP = re.compile(rf'(?:\[\s*|\{{\s*"[^"]{{0,99}}"\s*:\s*){{{MAX_DEPTH}}}')


def _check_depth(content: str, text: Text) -> None:
    if content.count("[") + content.count("{") >= MAX_DEPTH and _TOO_DEEP.search(content):
        raise text.error(f"the line is nested too deeply. The limit is {MAX_DEPTH} levels.")


def _cause(error: BaseException) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg} at column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]
