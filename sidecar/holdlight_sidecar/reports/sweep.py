"""The report on a sweep: the answer first, then the evidence."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.candidates import (
    ablations,
    candidates,
    difference_row,
    groups,
    other_sets,
    uncertainty,
)
from holdlight_sidecar.reports.document import (
    Block,
    Column,
    Command,
    Document,
    Panel,
    Paragraph,
    Row,
    Section,
    StepPlot,
    Table,
)
from holdlight_sidecar.reports.inventory import inventory_sections
from holdlight_sidecar.reports.next_step import Origin, next_step
from holdlight_sidecar.runs.read_fold import NOMINATED
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.stats.seeds import unseen_share
from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.conclusion import conclusion, name_outcome
from holdlight_sidecar.sweeps.inventory.model import Inventory
from holdlight_sidecar.sweeps.model import Missing
from holdlight_sidecar.text import counted, duration
from holdlight_sidecar.views.timeline import Moment, Timeline
from holdlight_sidecar.views.wear import Wear, wear

_SHIPMENT_FIELDS = ("candidate", "axis", "owner", "note", "override")
_BY_WORDS = " Rules were matched by their words alone, so a shared one may have been missed."


@dataclass(frozen=True)
class Member:
    """One run of a sweep, with its history."""

    run: RunState
    name: str
    history: Timeline
    sets: Sequence[Wear]
    missing: Missing | None
    """Why it has given its sweep no winner, whatever its verdicts say."""
    replaced: bool
    """Another launch stands for its seed."""

    @cached_property
    def reads(self) -> list[Moment]:
        return self.history.reads()

    @property
    def result(self) -> Moment | None:
        """Its last read, never its best. A baseline alone is no result."""
        return self.reads[-1] if len(self.reads) > 1 and self.reads[-1].score is not None else None

    @property
    def yardstick(self) -> tuple[str, ...]:
        """Equal for members whose scores can be set side by side."""
        last = self.reads[-1]
        return last.protocol, *([] if last.frozen_set else (each.frozen_set for each in self.sets))

    @property
    def problem(self) -> str:
        if self.run.state == "hold":
            return "on hold"
        if self.history.moments and self.history.moments[-1].is_failing:
            return "last read failed"
        return "no result" if self.missing and not self.result else ""


@dataclass(frozen=True)
class Runs:
    """A sweep's runs, and the sections of its report that describe them."""

    about: str
    members: Sequence[Member]
    sections: Sequence[Section]

    @property
    def problems(self) -> list[Paragraph]:
        return [
            Paragraph(f"{each.name}, {each.problem}: {each.run.standing.headline}", each.run.state)
            for each in self.members
            if not each.replaced and each.problem not in ("", "no result")
        ]

    def range_so_far(self, winners: Mapping[str, float]) -> list[float] | None:
        """Of the winners' scores, by run id, and the last reads of the runs that have no winner."""
        standing = [each for each in self.members if not each.replaced]
        rest = [each.result for each in standing if each.result and each.run.id not in winners]
        scores = [*winners.values(), *(read.verdict.score.value for read in rest)]
        return [min(scores), max(scores)] if scores and (not rest or _comparable(standing)) else None


def logged_runs(
    source: Queries, histories: Sequence[Timeline], winners: Collection[str], missing: Sequence[Missing]
) -> Runs:
    """`winners` are the ids of the runs that gave one."""
    histories = [history for history in histories if not history.run.entered]
    runs = [history.run for history in histories]
    sets = [each for each in wear(source) if each.reads and {run.id for run in runs} & set(each.run_ids)]
    absent = {each.run_id: each for each in missing}
    replaced = {run.id for run in runs if run.seed is not None} - {*winners, *absent}
    seeds = [run.seed for run in runs if run.id not in replaced]
    members = [
        Member(
            run,
            f"seed {run.seed}" if run.seed is not None and seeds.count(run.seed) == 1 else run.label,
            history,
            [each for each in sets if run.id in each.run_ids],
            absent.get(run.id),
            run.id in replaced,
        )
        for history, run in zip(histories, runs, strict=True)
    ]
    sections = [
        _seeds(members),
        _curves([each for each in members if not each.replaced]),
        evidence.method(source, [each.reads[-1] for each in members if each.reads], sets),
    ]
    about = f"{counted(len(runs), 'run')} · {sum(run.ended for run in runs)} ended"
    if latest := max((run.verdict_at_us for run in runs), default=0):
        about += f" · last verdict {evidence.utc(latest)}"
    return Runs(about, members, list(filter(None, sections)))


def _comparable(members: Sequence[Member]) -> bool:
    return len({each.yardstick for each in members if each.result}) == 1


def _seeds(members: Sequence[Member]) -> Section:
    rows: list[Row] = [
        evidence.identity(each.run)
        | evidence.measurements(each.result)
        | {"problem": each.problem or None, "failed": bool(each.missing and each.missing.state == "failed")}
        | {"replaced": each.replaced}
        for each in members
    ]
    caution = (
        "A run's state and last read are the hold rule's. Its winner is the checkpoint that it nominated, or"
        " else its last: never its best."
    )
    return Section("Seeds", [Table("seeds", rows, _COLUMNS), Paragraph(caution)])


def _curves(members: Sequence[Member]) -> Section | None:
    if not _comparable(members):
        return None
    drawn = [each for each in members if each.result]
    scores = [replace(evidence.score_line(each.name, each.reads), band=()) for each in drawn]
    rewards = [evidence.reward_line(each.name, each.history) for each in drawn]
    panels = [Panel(evidence.score_title(drawn[0].reads), scores), Panel("Training reward", rewards)]
    return Section("Course", [StepPlot("Each run, step by step", panels)])


def _note(row: Row) -> str:
    if row["replaced"]:
        return "not counted: another launch stands for its seed"
    notes = ["failed" if row["failed"] else "" if row["ended"] else "still open"]
    if row["failure"]:
        notes.append(f"cut short ({row['failure']})")
    if row["reason"] == NOMINATED:
        notes.append("its winner is an earlier policy, scored under Candidates")
    elif row["step"] is None:
        notes.append(row["problem"] or "")
    elif row["trained_to"] > row["step"]:
        notes.append(f"trained on to {row['trained_to']}")
    return ", ".join(filter(None, notes))


_COLUMNS = [
    evidence.number("Seed", "seed", ""),
    evidence.text("Run", "run"),
    evidence.STATE,
    evidence.STOP,
    evidence.number("Last read", "step", ""),
    evidence.number("Score", "score"),
    Column("Note", _note),
]


def sweep_report(
    analysis: Analysis, inventory: Inventory | None, origin: Origin, runs: Runs | None = None
) -> Document:
    """`runs` is what the log adds, where the sweep came from one."""
    sweep, rules = analysis.sweep, []
    if inventory is not None:
        flags = {policy.name: policy.flags for policy in analysis.traits if policy.flags}
        # For a log, the outcome has given the commands.
        rules = inventory_sections(
            replace(inventory, flags=flags), None, sweep.lineage, commands=origin.table
        )
    sections = [
        _outcome(analysis, inventory, origin, runs),
        groups(analysis),
        candidates(analysis),
        other_sets(analysis),
        uncertainty(analysis),
        _lineage(analysis),
        *rules,
        ablations(analysis),
        *(runs.sections if runs else ()),
    ]
    about = [runs.about if runs else counted(len(sweep.candidates) + len(sweep.missing), "run")]
    about.append(counted(len(analysis.aligned.cases.clusters), "case"))
    about += [f"took {duration(sweep.seconds / 3600)}"] if sweep.seconds else []
    about += [f"cost {sweep.cost:,.2f}"] if sweep.cost else []
    return Document(f"Sweep {sweep.name}", " · ".join(about), sections)


def _outcome(analysis: Analysis, inventory: Inventory | None, origin: Origin, runs: Runs | None) -> Section:
    sweep, seeds = analysis.sweep, analysis.reproduction
    outcome = name_outcome(analysis, lambda: inventory)
    by_words = outcome.name == "no_shared_rule" and inventory is not None and not inventory.by_meaning
    steps = next_step(analysis, outcome, origin)
    blocks: list[Block] = [
        Paragraph(outcome.meaning + (_BY_WORDS if by_words else ""), lead=f"{outcome.title}.")
    ]
    blocks += [Paragraph(text, lead=lead) for lead, text in conclusion(analysis)]
    winners = {read.candidate.run_id: read.score for read in analysis.aligned.winners}
    span = runs.range_so_far(winners) if runs else analysis.range
    if span is None and winners:
        blocks.append(
            Paragraph("Other runs were scored on other cases or in another way: all share no range.")
        )
    elif span and span != analysis.range:
        unfinished = "Counting the last reads of runs with no winner, the range is {:.3f} to {:.3f}."
        blocks.append(Paragraph(unfinished.format(*span)))
    blocks += [*_warnings(analysis, runs), *steps]
    facts = {
        "kind": "sweep",
        "sweep": sweep.name,
        "outcome": outcome.name,
        "range": span,
        "baseline": analysis.aligned.baseline and analysis.aligned.baseline.name,
        "reproduces": analysis.reproduces,
        "evidence": seeds and seeds.evidence,
        "mean_gain": difference_row(seeds.mean_gain if seeds else None, analysis),
        "distinct_seeds": len(seeds.searches) if seeds else 0,
        "unseen_collapse_share": unseen_share(len(seeds.searches)) if seeds else None,
        "highest": analysis.highest,
        "tied": analysis.tied,
        "proposal": analysis.proposal,
        "axis": analysis.axis,
        "next": [step.text for step in steps if isinstance(step, Command)],
        "missing": list(map(asdict, analysis.aligned.missing)),
        "lower_is_better": sweep.lower_is_better,
        "tokens_estimated": not analysis.tokens_counted,
        "shipped": sweep.shipped and {name: getattr(sweep.shipped, name) for name in _SHIPMENT_FIELDS},
        "wear": sweep.wear and asdict(sweep.wear),
        "seconds": sweep.seconds,
        "run_seconds": sweep.run_seconds,
        "cost": sweep.cost,
    }
    return Section("Outcome", blocks, facts)


def _warnings(analysis: Analysis, runs: Runs | None) -> list[Paragraph]:
    sweep = analysis.sweep
    warnings = [
        Paragraph(each.reason, lead=f"{each.name}, {each.state}:") for each in analysis.aligned.missing
    ]
    warnings += runs.problems if runs else []
    if sweep.lineage and sweep.lineage.duplicates:
        warnings.append(Paragraph(" ".join(sweep.lineage.sentences), lead="Duplicates:"))
    for each in (sweep, *sweep.other_sets):
        if (wear := each.wear) and wear.selections:
            name = each.set_name if sweep.other_sets else "The frozen set"
            worn = (
                f"{name} has served {counted(wear.selections, 'selection')}, which may have put"
                f" {wear.optimism:.3f} into its margins.{' It needs replacing.' if wear.replace else ''}"
            )
            warnings.append(Paragraph(worn, lead="Wear:"))
    if shipped := sweep.shipped:
        override = "chosen by score among tied candidates, an override"
        how = override if shipped.override else f"axis: {shipped.axis}"
        owned = f"{shipped.candidate} ({how}), owned by {shipped.owner}. {shipped.note}"
        warnings.append(Paragraph(owned, lead="Shipped:"))
    return warnings


def _lineage(analysis: Analysis) -> Section:
    lineage = analysis.sweep.lineage
    sentences = lineage.sentences if lineage and not lineage.duplicates else ()
    blocks = [Paragraph(" ".join(sentences))] if sentences else []
    return Section("Lineage", blocks, {"lineage": lineage and asdict(lineage)})
