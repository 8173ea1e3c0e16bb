"""Puts the page into its file, and harms no other kind of file."""

import re
import secrets
import shutil
from pathlib import Path

_HTML = re.compile(rb"<(!doctype\s+html|html[\s>])", re.IGNORECASE)
_BLANK = b"\xef\xbb\xbf \t\r\n"  # with UTF-8's byte order mark


def check_output(output: Path) -> None:
    """Raise unless the file is new or holds HTML."""
    if output.exists() and not _is_html(output.resolve()):
        raise ValueError(
            f"{output} exists and is no HTML file, so it is not replaced. Give -o another name."
        )


def replace_page(output: Path, page: str) -> None:
    """Write the page. A reader, or a write that fails, finds the earlier page whole."""
    check_output(output)
    target = output.resolve()  # a link stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".rlmetrics-{secrets.token_hex(4)}.tmp")
    try:
        draft.write_text(page, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(output)) from None
    finally:
        draft.unlink(missing_ok=True)


def _is_html(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024).lstrip(_BLANK)
    if path.suffix.lower() in (".html", ".htm"):
        return start[:1] in (b"<", b"")
    return bool(_HTML.match(start))
