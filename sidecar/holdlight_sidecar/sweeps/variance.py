"""The seeds' own variance, apart from that of the cases, of sampling and of the grader."""

from dataclasses import dataclass

import numpy as np

from holdlight_sidecar.stats.power import ALPHA
from holdlight_sidecar.sweeps.contenders import Contender, Field
from holdlight_sidecar.sweeps.reproduction import Reproduction


@dataclass(frozen=True)
class Variance:
    """As standard deviations of one winner's score. None is what these reads cannot separate."""

    observed_sd: float | None
    noise_sd: float | None
    """Cases, sampling and grader together."""
    seed_sd: float | None
    seed_sd_low: float | None
    seed_sd_high: float | None
    read_sd: float | None
    """Sampling and grader alone."""
    read_sd_from: str | None


def split_variance(field: Field, seeds: Reproduction) -> Variance | None:
    twins = [field.cases.spread(np.array([read.merit for read in each.reads])) for each in _repeated(field)]
    repeats = [read.repeat_variance for read in seeds.winners if read.repeat_variance is not None]
    read_sd, source = None, None
    if reread := [each.noise**2 for each in twins if each]:
        read_sd, source = float(np.mean(reread)) ** 0.5, "the reads of identical candidates"
    elif repeats:
        read_sd, source = float(np.mean(repeats)) ** 0.5, "the repeated samples of each case"
    if (spread := seeds.spread) is None:
        return None if read_sd is None else Variance(None, None, None, None, None, read_sd, source)
    return Variance(
        spread.observed, spread.noise, spread.seeds, spread.seeds_low, spread.seeds_high, read_sd, source
    )


def unsteady(field: Field) -> list[Contender]:
    """Identical candidates whose reads differ by more than noise in single cases would make them."""
    return [
        each
        for each in _repeated(field)
        if (spread := field.cases.spread(np.array([read.merit for read in each.reads]), ALPHA / 5))
        and spread.seeds_low > 0
    ]


def _repeated(field: Field) -> list[Contender]:
    return [each for each in field.contenders if len(each.reads) > 1]
