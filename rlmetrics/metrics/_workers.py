"""The times of workers. They are the workers' own, and change none of the trainer's."""

from dataclasses import dataclass

from rlmetrics._state.layout import FieldTotals, Layout
from rlmetrics._state.table import Table, TableName
from rlmetrics.metrics._keys import Key
from rlmetrics.metrics._spec import BuiltinSpec, Tables, sums

AXIS = "worker"
# The label of data whose worker nobody has named.
UNNAMED = "\0unnamed"


def _summed_rates(totals: FieldTotals) -> float | None:
    generated = totals["generation"] > 0
    if totals["unknown"].any() or not totals["drains_with_tokens"][generated].any():
        return None
    return float((totals["tokens"][generated] / totals["generation"][generated]).sum())


@dataclass(frozen=True)
class WorkerSpec(BuiltinSpec):
    """The workers' times. A row's item is one worker, so that pooled workers keep their rates."""

    name = "workers"
    # `unknown` counts the drains whose tokens or phases are incomplete.
    layout = Layout(
        *sums("seconds", "idle", "generation", "tokens", "drains_with_tokens", "unknown")
    )
    keys = (
        Key(
            "generation_throughput",
            "generated tokens per second of the worker's generation phase",
            _summed_rates,
            per_slice=True,
        ),
        Key(
            "idle_fraction",
            "share of the worker's time in no phase",
            lambda t: t["idle"].sum() / t["seconds"].sum(),
            per_slice=True,
        ),
    )

    @property
    def main_table(self) -> TableName:
        return TableName(self.name, axis=AXIS)

    def layout_of(self, part: str, *, sliced: bool) -> Layout | None:
        return self.layout if sliced and not part else None

    def totals(self, tables: Tables) -> FieldTotals:
        """Each field has one entry per worker."""
        rows = tables[""].rows if tables else self.layout.empty_row[None]
        return {name: rows[:, span.start] for name, span in self.layout.spans.items()}

    def generation(self, table: Table | None) -> tuple[float | None, int]:
        """Return the sum of all workers' tokens per second, and how many of them generated."""
        if table is None:
            return None, 0
        totals = self.totals({"": table})
        return _summed_rates(totals), int((totals["generation"] > 0).sum())


WORKERS = WorkerSpec()
