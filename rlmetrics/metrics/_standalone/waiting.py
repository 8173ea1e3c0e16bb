"""The calls that a metric has taken and not yet merged into its vector.

Merging many calls costs little more than one, and so does the maths on small calls once joined.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from rlmetrics._inputs.call import Call
from rlmetrics._inputs.joining import join, own_tensors, shape_if_small
from rlmetrics._state.measurement import Measurement
from rlmetrics.metrics._spec import MetricSpec

MOST_WAITING = 32


class SmallCall(NamedTuple):
    """A call that has only been read. Those of one `kind` are joined."""

    spec: MetricSpec
    kind: Hashable
    call: Call


Waiting = SmallCall | Measurement


def set_aside(spec: MetricSpec, call: Call | Measurement) -> Waiting:
    """Copy a small call and measure any other, so that the caller may overwrite its tensors."""
    if isinstance(call, Call) and (shape := shape_if_small(call)):
        own_tensors(call)
        # Only rows of similar width are joined, so that padding at most doubles them.
        return SmallCall(spec, (spec.name, shape.kind, shape.width.bit_length()), call)
    return spec.measurement_of(call).screened()


def measured(waiting: Iterable[Waiting]) -> list[Measurement]:
    """Measure the small calls, without waiting for a device. All results are screened."""
    measurements, by_kind = [], defaultdict(list)
    for each in waiting:
        if isinstance(each, SmallCall):
            by_kind[each.kind].append(each)
        else:
            measurements.append(each)
    for alike in by_kind.values():
        calls = [each.call for each in alike]
        call = calls[0] if len(calls) == 1 else join(calls)
        measurements.append(alike[0].spec.summarise(call).screened())
    return measurements
