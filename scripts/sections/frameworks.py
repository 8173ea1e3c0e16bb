"""The columns of other frameworks' logs."""

import re
from collections.abc import Iterator

from rlmetrics._readers.logs.frameworks import FRAMEWORKS, OWN_LOOP
from scripts.sections.markdown import code, table


def frameworks() -> Iterator[str]:
    for each in (*FRAMEWORKS, OWN_LOOP):
        names = {key: columns.split() for key, columns in each.names.items()}
        if each is OWN_LOOP:
            yield "### A hand-written loop\n"
            yield "These names apply if no framework is recognised. `mean` or `avg` may be added.\n"
            names = {
                k: [x for x in v if not re.search("mean|avg|average", x)] for k, v in names.items()
            }
        else:
            yield f"### {each.name}\n"
            yield f"From the source of {each.source}.\n"
        rows = [(f"`{key}`", code(columns)) for key, columns in names.items()]
        rows += [(f"`{k}`", f"one minus {code(n.split())}") for k, n in each.complements.items()]
        if each.parts:
            rows.append(("`reward_part/<name>`", "`rewards/<name>/mean`, `rewards/<name>`"))
        yield table(("rlmetrics key", "Column"), rows)
