"""The conclusion puts an analysis in words: the kind of outcome, the gain, the ties and the proposal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.seeds import unseen_share
from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.groups import ENOUGH_SEEDS, GroupComparison, Reproduction
from holdlight_sidecar.sweeps.inventory.model import Inventory
from holdlight_sidecar.sweeps.inventory.shared_rules import take_inventory
from holdlight_sidecar.sweeps.policies import find_ties, on_scale
from holdlight_sidecar.sweeps.proposal import AxisValues, Exclusion, beats_baseline
from holdlight_sidecar.text import counted, listed, with_interval

MOST_NAMED_GROUPS = 3
EXCLUSIONS: dict[Exclusion, str] = {
    "flagged": "flagged for gaming the grader",
    "held": "ended on a hold",
    "unread": "not read on every guarding set",
    "not_reproduced": "not every seed gains",
    "no_gain": "no gain over the baseline",
    "unproven": "no measured gain, and too few seeds to vouch for one",
}
Step = Literal["wait", "inspect", "baseline", "more_seeds", "reseed", "objective", "draft", "own", "ship"]


def conclusion(analysis: Analysis) -> list[tuple[str, str]]:
    """Each answer as its opening words and the rest."""
    if analysis.ties is None:
        return []
    seeds = [_range(analysis), _gain(analysis, analysis.reproduction)] if analysis.reproduction else []
    return [*seeds, *_groups(analysis), *_ties(analysis), _proposal(analysis)]


def group_verdict(compared: GroupComparison) -> str:
    """Whether two groups are tied, and how many more seeds would tell."""
    a, b, difference = compared.a.group, compared.b.group, compared.difference
    if difference is None:
        return f"{a} and {b} cannot be told apart: one seed of each says nothing of how far seeds vary."
    if not compared.tied:
        return (
            f"{a} scores {'higher' if difference.direction > 0 else 'lower'} than {b} over seeds and cases."
        )
    if compared.more_seeds is None:
        return f"{a} and {b} are tied, and more seeds alone would not tell them apart on these cases."
    return (
        f"{a} and {b} are tied. If the difference is as large as it looks, {difference.seeds_needed:,} seeds"
        f" of each would tell, which is {compared.more_seeds:,} more in all."
    )


def unseen_collapse(seeds: int) -> str:
    """The limit of any interval over so few seeds."""
    return (
        f"The interval cannot allow for a collapse that no seed has shown, and with {counted(seeds, 'seed')}"
        f" as many as {unseen_share(seeds):.0%} of runs could have one."
    )


def set_names(names: Iterable[str]) -> str:
    return listed("all sets together" if name == POOLED else name for name in names)


def _to_tell(compared: GroupComparison) -> str:
    if compared.more_seeds:
        return f", which about {counted(compared.more_seeds, 'more seed')} would resolve"
    return ", which more seeds alone would not resolve" if compared.tied else ""


def _groups(analysis: Analysis) -> list[tuple[str, str]]:
    """How the best group compares on the first set, and any other set on which it is measurably worse."""
    first = [each for each in analysis.group_comparisons if each.set == analysis.sweep.set_name]
    if not first:
        return []
    best, tied = first[0].a.group, [each.b.group for each in first if each.tied]
    words = [
        f"{best} minus {each.b.group} is {with_interval(each.difference)}{_to_tell(each)}."
        if each.difference
        else group_verdict(each)
        for each in sorted(first, key=lambda each: not each.tied)[:MOST_NAMED_GROUPS]
    ]
    worse = {each.sweep.set_name: 1 if each.sweep.lower_is_better else -1 for each in analysis.sets[1:]}
    words += [
        f"On {each.set} it is worse than {each.b.group}, by {with_interval(each.difference)}."
        for each in analysis.group_comparisons
        if each.difference and each.difference.direction == worse.get(each.set)
    ]
    lead = f"Groups: {listed([best, *tied])} are tied." if tied else f"Groups: {best} is ahead."
    return [(lead, " ".join(words))]


def _range(analysis: Analysis) -> tuple[str, str]:
    low, high = analysis.range or (0, 0)
    count, baseline = len(analysis.aligned.winners), analysis.aligned.baseline
    scores = (
        f"The {count} winners score {low:.3f} to {high:.3f}" if count > 1 else f"The winner scores {low:.3f}"
    )
    against = f", and the baseline {baseline.score:.3f}" if baseline else ""
    return "Range:", f"{scores}{against}{' (lower is better)' if analysis.sweep.lower_is_better else ''}."


def _gain(analysis: Analysis, seeds: Reproduction) -> tuple[str, str]:
    winners, distinct = len(seeds.winners), len(seeds.searches)
    words = []
    if len(analysis.groups) > 1:
        words.append(
            f"These runs are in {len(analysis.groups)} groups, which are never pooled. This is about "
            f"{seeds.group}, whose mean is the best."
        )
    if analysis.aligned.baseline is None:
        return "Reproduces: cannot say.", "There is no baseline to measure a gain from."
    if seeds.reproduces is None:
        have = f"there {'is' if distinct == 1 else 'are'} {distinct}"
        words.append(f"It takes {ENOUGH_SEEDS} distinct seeds, and {have}.")
    if distinct < winners:
        searches = counted(distinct, "search", "searches")
        words.append(f"The {winners} runs count as {searches}, as some began or ended identically.")
    if seeds.failing:
        words.append(f"{len(seeds.failing)} of {winners} did not gain: {listed(seeds.failing)}.")
    elif seeds.reproduces:
        words.append(f"All {winners} seeds gain on the baseline.")
    if gain := seeds.mean_gain:
        words.append(
            f"Over seeds and cases, the mean change is {with_interval(on_scale(gain, analysis.sweep))}."
        )
        if seeds.evidence == "weak":
            words.append(
                "That interval includes zero: luck in the baseline's one read would lift every seed."
            )
        elif seeds.failing and gain.direction > 0:
            words.append("So the method gains on average, but a single seed cannot be relied on.")
        if seeds.reproduces:
            words.append(unseen_collapse(distinct))
    absent = analysis.aligned.missing
    failed = sum(each.state == "failed" for each in absent)
    if failed and seeds.reproduces:
        words.append(f"This leaves out {counted(failed, 'failure')}, and holds only for runs that finish.")
    if running := len(absent) - failed:
        words.append(f"With {running} still running, this may change.")
    so_far = " among those that finished" if absent else ""
    answers = {True: f"yes{so_far}, on {seeds.evidence} evidence", False: "no", None: "not enough to say"}
    return f"Reproduces: {answers[seeds.reproduces]}.", " ".join(words)


def _ties(analysis: Analysis) -> list[tuple[str, str]]:
    ties, count = analysis.ties, len(analysis.aligned.policies)
    same = [
        f"{listed(member.name for member in each.members)} are the same "
        f"{'weights' if each.first.prompt is None else 'prompt'}: one candidate, whose spread of "
        f"{max(read.score for read in each.reads) - min(read.score for read in each.reads):.3f} is noise."
        for each in analysis.aligned.policies
        if len(each.reads) > 1
    ]
    if ties is None or count == 1:
        return [("Identical:", same[0])] if same else []
    words = []
    if leads := {each: lead for each, lead in ties.leads.items() if lead}:
        widest = on_scale(max(leads.values(), key=lambda lead: lead.delta), analysis.sweep)
        pairs = f", allowing for {count * (count - 1) // 2:,} pairs" if count > 2 else ""
        words.append(f"Best minus worst is {with_interval(widest)}{pairs}.")
    behind = [each.name for each in ties.leads if each not in ties.tied]
    if behind:
        verb = "is" if len(behind) == 1 else "are"
        words.append(f"{listed(behind)} {verb} behind {ties.highest.name} by a real, measured difference.")
    else:
        words.append("These cases cannot tell them apart, so there is no best.")
    lead = f"Tied: {listed(analysis.tied)}." if len(ties.tied) > 1 else f"No tie: {ties.highest.name} leads."
    return [(lead, " ".join(words + same))]


def _proposal(analysis: Analysis) -> tuple[str, str]:
    choice, aligned = analysis.choice, analysis.aligned
    so_far = " so far" if any(each.state == "running" for each in aligned.missing) else ""
    lead = f"Proposal{so_far}: {analysis.proposal or 'none'} (axis: {choice.axis})."
    if not choice.among:
        reasons = "; ".join(_reason(analysis, bar) for bar in EXCLUSIONS if bar in choice.barred.values())
        words = [f"No candidate qualifies ({reasons})."]
        if aligned.baseline and not choice.proposal:
            words.append(f"The baseline is {EXCLUSIONS['flagged']} too.")
        sound = (each for each, bar in choice.barred.items() if bar == "not_reproduced")
        if lucky := [each.name for each in sound if beats_baseline(each, aligned)]:
            words.append(f"Taken singly, a gain is measured for {listed(lucky)}.")
        return lead, " ".join(words)
    words = [_ground(analysis)]
    if len(choice.equal) > 1:
        words.append(f"It stands for {listed(choice.equal)} only because it comes first: any will do.")
    if choice.unknown:
        words.append(f"Not known for them all: {listed(choice.unknown)}.")
    for bar in EXCLUSIONS:
        passed = [each for each, why in choice.barred.items() if why == bar]
        if names := [
            each.name for each in passed if bar in ("flagged", "held", "unread") or each.name in analysis.tied
        ]:
            words.append(f"Passed over: {listed(names)} ({_reason(analysis, bar)}).")
    if choice.proposal and choice.proposal.flags:
        words.append("It is flagged for gaming the grader, and proposed only because you allowed that.")
    if aligned.baseline and analysis.reproduces is None:
        words.append("It rests on this candidate's own measured gain, not on the seeds.")
    return lead, " ".join(words)


def _reason(analysis: Analysis, exclusion: Exclusion) -> str:
    if exclusion != "held" or not analysis.sweep.other_sets:
        return EXCLUSIONS[exclusion]
    held = (each for each, why in analysis.choice.barred.items() if why == "held")
    return f"held on {set_names(dict.fromkeys(name for each in held for name in each.held_on))}"


def _ground(analysis: Analysis) -> str:
    choice = analysis.choice
    if choice.axis == "score":
        return "A measured difference in score puts it ahead of every other that qualifies."
    if len(choice.among) == 1:
        return "It is the only candidate that qualifies."
    if choice.axis == "none":
        return "Among tied candidates the score never decides, and nothing else that is known differs."
    pool = [traits for each, traits in analysis.traits.items() if each.name in choice.among]
    [own] = (describe(each, choice.axis, analysis) for each in pool if each.name == analysis.proposal)
    rivals = [each for each in pool if each.name in choice.beaten]
    others = listed((f"{describe(each, choice.axis, analysis)} for {each.name}" for each in rivals), 3)
    what = {
        "tokens": "prompt tokens do",
        "cost": "the cost of a thousand requests does",
        "latency": "p95 latency does",
        "editability": "editability does",
    }
    return f"Among tied candidates the score never decides; {what[choice.axis]}: {own}, against {others}."


def describe(traits: AxisValues, axis: str, analysis: Analysis) -> str:
    """A policy's figure on one axis in words, or the empty string where it is unknown."""
    about = "" if analysis.tokens_counted else "about "
    if axis == "tokens":
        return "" if traits.tokens is None else f"{about}{traits.tokens:,}"
    if axis == "cost":
        return "" if traits.cost is None else f"{about}{traits.cost:,.{2 if traits.cost >= 1 else 4}f}"
    if axis == "latency":
        return "" if traits.p95_seconds is None else f"{traits.p95_seconds * 1000:,.0f} ms"
    rated = f"rated {traits.rating}" if traits.rating else "unrated"
    return f"{rated}, by {traits.author}" if traits.author else rated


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
    return OUTCOMES[_outcome_name(analysis, inventory)]


def _outcome_name(analysis: Analysis, inventory: Callable[[], Inventory | None]) -> str:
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
