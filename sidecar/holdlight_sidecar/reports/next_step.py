"""What to do after a sweep, as commands to paste."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from holdlight_sidecar.reports.document import Command, Paragraph
from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.conclusion import Outcome
from holdlight_sidecar.sweeps.groups import ENOUGH_SEEDS

DRAFT = "fourth-prompt.txt"
Advice = Iterator[str | list[str]]
"""Sentences, and the words after `holdlight`."""


@dataclass(frozen=True)
class Origin:
    """The origin is how the user reached the sweep, for commands that must reach it again."""

    where: Sequence[str] = ()
    """`--data DIR`, `--connect ADDR`, or `--scores TABLE` and what went with it."""
    choosing: Sequence[str] = ()
    """The flags that set the preferences."""
    table: bool = False
    inventory: Sequence[str] = ()
    """The flags that give `holdlight inventory` a table's prompts."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Of a log's runs, by id."""


def next_step(analysis: Analysis, outcome: Outcome, origin: Origin) -> list[Paragraph | Command]:
    advice = [*_advice(analysis, outcome, origin), *_ablations(analysis, origin)]
    return [
        Paragraph(each, lead="" if place else "Next:")
        if isinstance(each, str)
        else Command(shlex.join(["holdlight", *each]))
        for place, each in enumerate(advice)
    ]


def _advice(analysis: Analysis, outcome: Outcome, origin: Origin) -> Advice:
    entries = (member for each in analysis.aligned.policies for member in each.members)
    drafted = any(each.kind == "entered" and not each.ablation_of for each in entries)
    if outcome.step in ("wait", "inspect"):
        yield "Follow the runs." if outcome.step == "wait" else "See why the runs gave nothing."
        yield from [] if origin.table else [["watch" if outcome.step == "wait" else "status", *origin.where]]
    elif outcome.step == "baseline" and not origin.table:
        yield "See why the starting point has no usable read."
        yield ["status", *origin.where]
    elif outcome.step == "baseline":
        yield "Score the starting point on the same cases, add it to the table, and name its run."
        yield ["report", *origin.where, "--baseline", "RUN"]
    elif outcome.step in ("more_seeds", "reseed"):
        yield from _seeds(analysis, outcome, origin)
    elif outcome.step == "objective":
        yield (
            "Keep the baseline. Examine the objective and the runs that did not gain before you spend more:"
            " running seeds until one looks good only selects luck."
        )
        if not origin.table and analysis.reproduction:
            failing = (analysis.policy(name) for name in analysis.reproduction.failing)
            run_ids = [each.first.run_id for each in failing if each and each.first.run_id]
            yield from (["report", origin.labels.get(run, run), *origin.where] for run in run_ids[:1])
    elif outcome.step == "draft" and not drafted and not analysis.sweep.shipped:
        yield from _draft(analysis, origin)
    else:
        yield from _ship(analysis, outcome, origin)


def _seeds(analysis: Analysis, outcome: Outcome, origin: Origin) -> Advice:
    used = sorted(
        {read.candidate.seed for read in analysis.aligned.winners if read.candidate.seed is not None}
    )
    name, distinct = analysis.sweep.name, len(analysis.reproduction.searches) if analysis.reproduction else 0
    if outcome.step == "reseed":
        yield (
            "Make sure that the seed reaches all that is random (the sampling of cases, the proposer's"
            " temperature, any response cache), and run a sweep that records its rounds."
        )
        name, kept, wanted = f"{name}-reseeded", [], ENOUGH_SEEDS
    else:
        # A seed that is swapped for another because it failed would flatter the method.
        again = (
            [] if origin.table else [each.seed for each in analysis.aligned.missing if each.seed is not None]
        )
        kept, wanted = sorted({*used, *again}), max(ENOUGH_SEEDS - distinct - len(again), 0)
        if again:
            yield "Resume the sweep, which launches its failed seeds again and keeps the finished ones."
        if wanted or not again:
            yield f"Run more seeds, until {ENOUGH_SEEDS} distinct ones have finished."
    taken = {*used, *(each.seed for each in analysis.aligned.missing)}
    seeds = ",".join(map(str, [*kept, *islice((seed for seed in count(1) if seed not in taken), wanted)]))
    place = [] if origin.table else ["--name", name, *origin.where]
    yield ["sweep", "--seeds", seeds, *place, "--", "COMMAND"]


def _draft(analysis: Analysis, origin: Origin) -> Advice:
    task = "Write the fourth prompt: draft it from the shared rules, edit it, and"
    if origin.table:
        yield f"{task} add its scores to the table, as a run marked “entered” among the prompts."
        yield ["inventory", *origin.inventory, "--draft", DRAFT]
    else:
        yield f"{task} have it read."
        yield ["inventory", *_sweep(analysis, origin), "--draft", DRAFT]
        yield ["enter", DRAFT, *_sweep(analysis, origin)]


def _ship(analysis: Analysis, outcome: Outcome, origin: Origin) -> Advice:
    proposal = analysis.proposal
    if shipped := analysis.sweep.shipped:
        yield f"Nothing is left to decide: {shipped.candidate} has shipped."
        return
    if proposal is None or not analysis.choice.among:
        yield "Ship none of these as they are: see why each was passed over."
        return
    doubt = {
        "no_shared_rule": " Or examine the objective, which may reward what nobody asked for.",
        "winners_differ": " Quote the range, not its score, as what the method gives.",
    }
    yield f"Ship {proposal}, with a recorded owner and a note on why.{doubt.get(outcome.name, '')}"
    if origin.table:
        return
    yield ["ship", proposal, *_sweep(analysis, origin), *origin.choosing, "--owner", "NAME", "--note", "WHY"]
    if len(analysis.choice.equal) > 1 and analysis.choice.proposal and analysis.choice.proposal.first.prompt:
        yield "To choose by how easy each is to edit, rate them first, from 1 to 5."
        yield ["rate", proposal, *_sweep(analysis, origin), "--editability", "4"]


def _ablations(analysis: Analysis, origin: Origin) -> Advice:
    done = {each.original for each in analysis.ablations}
    flagged = [each for each in analysis.aligned.policies if each.flags and each not in done]
    if flagged and not origin.table:
        yield "Learn what the grader makes of the flagged text, by a paired read without it."
        yield from (
            ["enter", "--without-flagged", each.name, *_sweep(analysis, origin)] for each in flagged[:3]
        )


def _sweep(analysis: Analysis, origin: Origin) -> list[str]:
    return ["--sweep", analysis.sweep.name, *origin.where]
