"""Rewrite the manual's reference from the code: `python -m scripts.reference`.

A generated part stands between `<!-- generated: NAME ARGUMENTS -->` and `<!-- end -->`. A test
fails if one is stale.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from scripts.sections.api import api, command, settings
from scripts.sections.causes import diagnosis_causes, health_causes
from scripts.sections.frameworks import frameworks
from scripts.sections.keys import keys

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS: dict[str, Callable[..., Iterable[str]]] = {
    "api": api,
    "command": command,
    "diagnosis_causes": diagnosis_causes,
    "frameworks": frameworks,
    "health_causes": health_causes,
    "keys": keys,
    "settings": settings,
}
_BLOCK = re.compile(r"(<!-- generated: (\w+)([\w ]*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def generated(text: str) -> str:
    return _BLOCK.sub(lambda m: "\n".join([m[1], *SECTIONS[m[2]](*m[3].split()), m[4]]), text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(generated(page.read_text("utf-8")), "utf-8")
