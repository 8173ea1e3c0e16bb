"""MkDocs hooks that give each example a page, so that links to `../examples/` work on the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files: Files, config: Any) -> Files:
    for path in sorted(EXAMPLES.glob("*.py")):
        text = f"# {path.name}\n\n````python\n{path.read_text('utf-8')}````\n"
        page = f"---\nsearch:\n  exclude: true\n---\n{text}"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
