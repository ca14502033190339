"""The outcome is the kind of result that a sweep had, and what to do next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.inventory.model import Inventory
from holdlight_sidecar.sweeps.inventory.shared_rules import take_inventory
from holdlight_sidecar.sweeps.policies import find_ties

Step = Literal["wait", "inspect", "baseline", "more_seeds", "reseed", "objective", "draft", "own", "ship"]


@dataclass(frozen=True)
class Outcome:
    """An outcome is a named kind of result, with the next step that it calls for."""

    name: str
    title: str
    meaning: str
    step: Step


_ALL = [
    Outcome("running", "Still running", "Some seeds have no winner yet.", "wait"),
    Outcome("no_result", "No result", "No seed has a winner that can be compared.", "inspect"),
    Outcome(
        "one_search",
        "One search, repeated",
        "The seed did not part these runs, so their agreement is no evidence.",
        "reseed",
    ),
    Outcome(
        "not_reproduced",
        "The gain does not reproduce",
        "What one run gained, another seed did not.",
        "objective",
    ),
    Outcome(
        "converged",
        "Real convergence",
        "Searches that went different ways ended in the same, or nearly the same, winner.",
        "ship",
    ),
    Outcome(
        "near_identical",
        "Near-identical winners",
        "That is real convergence or one search repeated, and no lineage was recorded that could tell which.",
        "reseed",
    ),
    Outcome("not_enough_seeds", "Not enough to say", "One or two runs may be luck.", "more_seeds"),
    Outcome(
        "winners_differ",
        "The winners really differ",
        "Which run you take matters, so no one run's score speaks for its method.",
        "ship",
    ),
    Outcome(
        "groups_differ",
        "The groups really differ",
        "One group is ahead of the others by more than its seeds and these cases explain.",
        "ship",
    ),
    Outcome(
        "convergent_rules",
        "A plateau with convergent rules",
        "Independent searches reached the same height, and found some of the same rules.",
        "draft",
    ),
    Outcome(
        "unconfirmed_rules",
        "A plateau with shared rules",
        "The winners reach the same height and share rules. With no lineage to show that the searches were "
        "independent, that is a lead and not evidence.",
        "draft",
    ),
    Outcome(
        "no_shared_rule",
        "A reproduced gain with no shared rule",
        "Each search gained in a way of its own, so nobody knows why the winners work.",
        "own",
    ),
    Outcome("plateau", "A reproduced gain, on a plateau", "Every seed gained, and by about as much.", "ship"),
    Outcome(
        "no_baseline", "A plateau of unknown height", "The winners tie, and no baseline is known.", "baseline"
    ),
]
OUTCOMES = {each.name: each for each in _ALL}


def winning_prompts(analysis: Analysis) -> tuple[dict[str, str], str | None]:
    """The winning prompts and the starting one. A search that was repeated counts once."""
    seeds, baseline = analysis.reproduction, analysis.aligned.baseline
    firsts = [search[0].candidate for search in seeds.searches] if seeds else []
    prompts = {each.name: each.prompt for each in firsts if each.prompt is not None}
    return prompts, baseline.first.prompt if baseline else None


def inventory_of(analysis: Analysis) -> Inventory | None:
    """The inventory of the winning prompts, or None where the winners are weights."""
    prompts, start = winning_prompts(analysis)
    return take_inventory(prompts, start) if prompts else None


def name_outcome(analysis: Analysis, inventory: Callable[[], Inventory | None]) -> Outcome:
    """Names the outcome. The inventory is slow, so it is asked for only where it decides."""
    return OUTCOMES[_name(analysis, inventory)]


def _name(analysis: Analysis, inventory: Callable[[], Inventory | None]) -> str:
    seeds, lineage = analysis.reproduction, analysis.sweep.lineage
    copied, independent = bool(lineage and lineage.duplicates), lineage.independent if lineage else None
    running = any(each.state == "running" for each in analysis.aligned.missing)
    too_few = seeds is None or not seeds.enough
    if copied and too_few:
        return "one_search"
    if running or seeds is None:
        return "running" if running else "no_result"
    if seeds.reproduces is False:
        return "not_reproduced"
    if not seeds.enough:
        return "near_identical" if len(seeds.searches) == 1 < len(seeds.winners) else "not_enough_seeds"
    first = [each for each in analysis.group_comparisons if each.set == analysis.sweep.set_name]
    if first and not any(each.tied for each in first):
        return "groups_differ"
    if _winners_differ(analysis):
        return "winners_differ"
    found = inventory()
    same = sum(each.first.kind == "seed" for each in analysis.aligned.policies) == 1
    if same or (found and found.near_identical):
        return {True: "converged", False: "one_search", None: "near_identical"}[independent]
    if found and any(rule.convergent for rule in found.rules) and seeds.reproduces:
        return "convergent_rules" if independent else "unconfirmed_rules"
    if not seeds.reproduces:
        return "no_baseline"
    return "no_shared_rule" if found else "plateau"


def _winners_differ(analysis: Analysis) -> bool:
    winners = [each for each in analysis.aligned.policies if each.first.kind == "seed"]
    ties = analysis.ties
    if ties and ties.highest not in winners:
        ties = find_ties(winners, analysis.aligned.cases, ties.alpha)
    return ties is not None and any(each not in ties.tied for each in winners)
