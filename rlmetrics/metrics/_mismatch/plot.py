"""The picture of a `LogprobMismatch`."""

from typing import Any

import numpy as np

from rlmetrics._diagnosis.histograms import JS_EDGES
from rlmetrics._state.layout import FieldTotals
from rlmetrics.metrics._keys import Values

_BANDS = {"rare": "under 0.01", "mid": "0.01 to 0.5", "likely": "0.5 and above"}
_BINS_PER_BAR = 10


def plot_mismatch(totals: FieldTotals, values: Values, axes: Any) -> tuple[Any, Any]:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Plots need matplotlib, which the extra [plot] installs: `pip install matplotlib`."
        ) from error
    if axes is None:
        _, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    if np.size(axes) > 2:
        raise ValueError(f"`ax` holds {np.size(axes)} axes. Pass two, or one for the histogram.")
    first, *second = np.ravel(axes)
    _draw_gaps(first, totals)
    if second:
        _draw_bands(second[0], values)
    return first.get_figure(), axes


def _draw_gaps(ax: Any, totals: FieldTotals) -> None:
    histogram = totals["js_histogram"]
    gaps = 2 * (JS_EDGES + np.log1p(np.sqrt(-np.expm1(-2 * JS_EDGES))))  # inverts log cosh(d/2)
    if (used := np.flatnonzero(histogram[1:]) + 1).size:
        edges = np.append(gaps[used[0] : used[-1] + 1 : _BINS_PER_BAR], gaps[used[-1] + 1])
        ax.hist((gaps[1:-1] + gaps[2:]) / 2, bins=edges, weights=histogram[1:], log=True)
        ax.set_xscale("log")
    ax.set_title(f"{totals['tokens']:,.0f} tokens, {histogram[0]:,.0f} of them with no gap")
    ax.set(xlabel="|trainer log-prob - sampler log-prob|", ylabel="tokens")


def _draw_bands(ax: Any, values: Values) -> None:
    kls = [values[f"gen_kl_by_prob/{band}"] for band in _BANDS]
    bars = ax.bar(list(_BANDS.values()), [kl or 0 for kl in kls])
    ax.bar_label(bars, ["no tokens" if kl is None else f"{kl:.2g}" for kl in kls])
    if (overall := values["gen_kl_error"]) is not None:
        ax.axhline(overall, color="black", linestyle="--", label=f"all tokens: {overall:.2g}")
        ax.legend()
    ax.margins(y=0.15)
    ax.set(title="Divergence by probability", xlabel="sampler's probability", ylabel="gen_kl_error")
