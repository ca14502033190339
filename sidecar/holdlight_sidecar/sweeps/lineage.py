"""Whether a sweep's seeds searched apart, in words."""

from collections.abc import Sequence
from itertools import combinations

from holdlight_sidecar.runs.lineage import MAX_ROUNDS, Print, differ_in, duplicates_sentence, parted_at
from holdlight_sidecar.runs.members import Member, duplicates_among, prints_of
from holdlight_sidecar.sweeps.model import Lineage


def lineage(seeds: Sequence[Member], failed: set[str]) -> Lineage:
    """A failed seed has no winner, so it can be a duplicate but cannot spoil the others' independence."""
    groups = duplicates_among(seeds)
    prints = {each.name: prints_of(each) for each in seeds if each.name not in failed}
    said = list(map(duplicates_sentence, groups))
    runs = list(prints.values())
    if len(runs) < 2:
        return Lineage(groups, None, None, said or ["Lineage needs two seeds."])
    if silent := [name for name, rounds in prints.items() if not rounds]:
        twins = any(len(prints.keys() & set(group)) > 1 for group in groups)
        said.append(
            f"No whole round is recorded for {', '.join(silent)}, so the seeds are not known to have searched"
            " apart. A trainer records rounds with run.round or run.rollouts."
        )
        return Lineage(groups, None, False if twins else None, said)
    parted, first, third = parted_at(runs), differ_in(runs, 1), differ_in(runs, 3)
    independent = False if False in (first, third) else third
    if parted:
        said.append(f"The runs part at round {parted}.{_in_common(runs) if parted == 1 else ''}")
    else:
        longest = max(map(len, runs))
        span = f"the first {MAX_ROUNDS} rounds" if longest >= MAX_ROUNDS else "any round that both recorded"
        said.append(f"Some of the runs do not differ in {span}.")
    if independent:
        said.append("Rounds 1 and 3 differ in every pair, so agreement between winners counts as evidence.")
    elif independent is None:
        said.append("Not every run has three rounds, so agreement between winners is not yet evidence.")
    else:
        shared = 1 if first is False else 3
        said.append(f"Some runs share round {shared}, so agreement between winners is not evidence.")
    return Lineage(groups, parted, independent, said)


def _in_common(runs: Sequence[Sequence[Print]]) -> str:
    pairs = list(combinations((rounds[0] for rounds in runs), 2))
    if any(one.proposed and one.proposed == other.proposed for one, other in pairs):
        return " Some proposed the same text from different cases: check the proposer's seed and its cache."
    if any(one.sampled and one.sampled == other.sampled for one, other in pairs):
        return " Some sampled the same cases in it, and proposed differently."
    return ""
