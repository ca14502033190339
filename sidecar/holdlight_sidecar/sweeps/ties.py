"""Which candidates cannot be told from the highest, and what telling them apart would take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from holdlight_sidecar.stats.power import cases_needed, labelling_hours
from holdlight_sidecar.stats.seeds import Cases, Difference, highest, pair_alpha
from holdlight_sidecar.sweeps.contenders import Contender


@dataclass(frozen=True)
class Ties:
    highest: Contender
    leads: Mapping[Contender, Difference | None]
    """The highest's lead over each of the others. None where too few cases were scored on both."""
    tied: Sequence[Contender]
    """In the order given, the highest included."""
    alpha: float
    """Of each pair."""


@dataclass(frozen=True)
class Separation:
    """What would tell the highest from a tied candidate, if its lead is real and as large as it looks."""

    candidate: str
    cases: int
    labelling_hours: float
    """For the cases that the set lacks."""
    reading_hours: float | None
    """For every tied candidate, at the pace of the reads so far."""


def find_ties(contenders: Sequence[Contender], cases: Cases, alpha: float | None = None) -> Ties:
    alpha = alpha or pair_alpha(len(contenders))
    top = contenders[highest(np.array([each.merit for each in contenders]))]
    leads = {each: cases.difference(top.merit, each.merit, alpha) for each in contenders if each is not top}
    tied = [each for each in contenders if not ((lead := leads.get(each)) and lead.direction > 0)]
    return Ties(top, leads, tied, alpha)


def separations(ties: Ties, minutes_per_case: float) -> list[Separation]:
    """The cheapest first. There is none for a candidate that scores the same as the highest."""
    reads = [read for each in ties.tied for read in each.reads]
    paces = [read.candidate.read_seconds / read.cases for read in reads if read.candidate.read_seconds]
    found = []
    for each in ties.tied:
        if (lead := ties.leads.get(each)) and lead.delta > 0:
            cases = max(cases_needed(lead.sd, lead.delta, alpha=ties.alpha), lead.cases + 1)
            labelling = labelling_hours(cases - lead.cases, minutes_per_case)
            reading = float(np.mean(paces)) * len(ties.tied) * cases / 3600 if paces else None
            found.append(Separation(each.name, cases, labelling, reading))
    return sorted(found, key=lambda each: each.cases)
