"""The ledger's estimate of optimism against simulated selections among candidates that are truly equal."""

from dataclasses import dataclass

import numpy as np

from holdlight_sidecar.stats.optimism import RESOLVED_ERRORS, Pick, in_contention, noise_among, optimism

TRIALS = 500


@dataclass(frozen=True)
class Scenario:
    name: str
    picks: int = 12
    options: int = 4
    cases: int = 86
    keeps_the_best: bool = True
    """Else the last pick's winner is reported."""
    inherited: float = 0.0
    """The share of cases on which a candidate answers as the last winner did."""
    surviving: float = 1.0
    """The share of the cases that an edit leaves in the set afterwards."""


SCENARIOS = [
    Scenario("one pick of four", picks=1),
    Scenario("one pick of eighteen", picks=1, options=18),
    Scenario("twelve picks of four, the best kept"),
    Scenario("the same on 1,000 cases", cases=1000),
    Scenario("the same, then half the cases replaced", surviving=0.5),
    Scenario("twelve unrelated picks, the last reported", keeps_the_best=False),
    Scenario(
        "twelve picks, each keeping half the last winner's answers", keeps_the_best=False, inherited=0.5
    ),
    Scenario("twelve picks, each keeping 80%", keeps_the_best=False, inherited=0.8),
]


def trial(scenario: Scenario, rng: np.random.Generator) -> list[float]:
    """The winner's margin over its true score, the estimate, the ceiling, a false gain, and worn out."""
    cases = scenario.cases
    chance = rng.beta(0.8, 0.2, cases)
    surviving = round(scenario.surviving * cases)
    winner, picks = None, []
    for number in range(scenario.picks):
        scores = (rng.random((scenario.options, cases)) < chance).astype(float)
        if winner is not None:
            scores = np.where(rng.random(scores.shape) < scenario.inherited, winner, scores)
        noise, means = noise_among(scores), scores.mean(axis=1)
        options = [f"{number} {each}" for each in in_contention(means, noise)]
        picks.append(Pick(options, noise, cases, surviving))
        if winner is None or not scenario.keeps_the_best or means.max() > winner.mean():
            winner = scores[means.argmax()]
    assert winner is not None
    winner[surviving:] = rng.random(cases - surviving) < chance[surviving:]
    gains = winner - (rng.random(cases) < chance)
    resolved = gains.mean() > RESOLVED_ERRORS * gains.std(ddof=1) / np.sqrt(2 * cases)
    found = optimism(picks, cases)
    return [(winner - chance).mean(), found.estimate, found.ceiling, resolved, found.estimate >= found.limit]


def main() -> None:
    print("| Selections | True optimism | Estimate | Ceiling | False gains | Told to replace |")
    print("| --- " * 6 + "|")
    for scenario in SCENARIOS:
        rng = np.random.default_rng(0)
        true, estimate, ceiling, false, worn = np.mean([trial(scenario, rng) for _ in range(TRIALS)], axis=0)
        print(f"| {scenario.name} | {true:.3f} | {estimate:.3f} | {ceiling:.3f} | {false:.0%} | {worn:.0%} |")


if __name__ == "__main__":
    main()
