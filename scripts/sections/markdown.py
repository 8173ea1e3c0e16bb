"""Small pieces of Markdown."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headings, *rows))
    first, *others = (f"| {line} |\n" for line in lines)
    return "".join([first, f"{'|---' * len(headings)}|\n", *others])


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())
