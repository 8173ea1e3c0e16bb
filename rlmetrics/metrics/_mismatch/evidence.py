"""The fields that keep a few tokens and hashes for the diagnosis, chosen and read in one pass."""

from rlmetrics._arrays import AnyArray, as_array, cast, scrambled
from rlmetrics._diagnosis.token_facts import TokenFacts
from rlmetrics._diagnosis.token_sample import choose_sample, sample_entries
from rlmetrics._inputs.samples import Samples
from rlmetrics.metrics._mismatch.copies import HASHES, tally_hashes
from rlmetrics.metrics._mismatch.excerpts import EXCERPTS, excerpt_entries, place_windows
from rlmetrics.metrics._mismatch.sums import MismatchSums
from rlmetrics.metrics._mismatch.tiles import Tiles
from rlmetrics.metrics._mismatch.worst_tokens import find_worst, worst_entries


def keep_evidence(
    facts: TokenFacts, samples: Samples, tiles: Tiles, sums: MismatchSums, flags: AnyArray
) -> dict[str, AnyArray]:
    counts = cast(sums.per_sample["selected"], "int64")
    hashes = scrambled(scrambled(sums.checksums & 0xFFFFFFFF) + counts)
    first_slots = as_array(samples.first_slots(tiles.length))

    keys, sampled = choose_sample(facts.mask, counts, hashes[0], flags)
    worst, centres = find_worst(facts, tiles, sums.largest_per_tile, samples, EXCERPTS)
    windows = place_windows(facts, centres, samples, first_slots)
    of_sample, of_worst, of_windows = facts.read(sampled, worst.slot, windows.slots)
    return {
        HASHES.name: tally_hashes(hashes[1], counts),
        "token_sample": sample_entries(keys, of_sample),
        "worst_tokens": worst_entries(worst, of_worst, first_slots),
        "excerpts": excerpt_entries(centres, windows, of_windows),
    }
