"""The report on a sweep: its seeds side by side, in the order of their numbers and never ranked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.document import (
    Block,
    Column,
    Document,
    Interval,
    IntervalPlot,
    Panel,
    Paragraph,
    Row,
    Section,
    StepPlot,
    Table,
)
from holdlight_sidecar.reports.evidence import counted
from holdlight_sidecar.reports.provenance import method
from holdlight_sidecar.views.overview import RunSummary
from holdlight_sidecar.views.records import Queries
from holdlight_sidecar.views.timeline import Moment, Timeline
from holdlight_sidecar.views.wear import Wear, wear


@dataclass(frozen=True)
class Member:
    run: RunSummary
    name: str
    history: Timeline
    sets: Sequence[Wear]

    @cached_property
    def reads(self) -> list[Moment]:
        return [read for read in evidence.comparable_reads(self.history) if read.abandoned_at is None]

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
        if self.history.moments and evidence.failed(self.history.moments[-1]):
            return "last read failed"
        return "" if self.result else "no result"


def sweep_report(source: Queries, name: str, runs: Sequence[RunSummary]) -> Document:
    sets = [each for each in wear(source) if each.reads and any(run.id in each.run_ids for run in runs)]
    seeds = [run.seed for run in runs]
    members = [
        Member(
            run,
            f"seed {run.seed}" if run.seed is not None and seeds.count(run.seed) == 1 else run.label,
            history,
            [each for each in sets if run.id in each.run_ids],
        )
        for run, history in (evidence.with_history(source, each) for each in runs)
    ]
    sections = [
        _outcome(name, members),
        _seeds(members),
        _curves(members),
        method(source, [each.reads[-1] for each in members if each.reads], sets),
    ]
    about = f"{counted(len(runs), 'run')} · {sum(run.ended for run in runs)} ended"
    if latest := max(run.verdict_at_us or 0 for run in runs):
        about += f" · last verdict {evidence.utc(latest)}"
    return Document(f"Sweep {name}", about, list(filter(None, sections)))


def _comparable(members: Sequence[Member]) -> bool:
    return len({each.yardstick for each in members if each.result}) == 1


def _outcome(name: str, members: Sequence[Member]) -> Section:
    results = [each.result for each in members if each.result]
    scores = [result.verdict.score.value for result in results]
    span = [min(scores), max(scores)] if _comparable(members) else None
    if not results:
        sentences = ["No run has a scored checkpoint beyond its baseline."]
    else:
        shown = sum(result.verdict.gain == "shown" for result in results)
        better = " (lower is better)" * results[0].scale.lower_is_better
        sentences = [
            f"{len(results)} of {counted(len(members), 'run')} gave a result.",
            f"Their last reads score from {span[0]:.3f} to {span[1]:.3f}{better}."
            if span
            else "They were scored on different cases or under different protocols, so they share no range.",
            f"A gain over the baseline is shown for {shown} of them.",
        ]
    if open_runs := sum(not each.run.ended for each in members):
        sentences.append(f"With {counted(open_runs, 'run')} still open, this may change.")
    blocks = [Paragraph(" ".join(sentences))]
    for each in members:
        if each.problem:
            blocks.append(
                Paragraph(f"{each.name}, {each.problem}: {each.run.verdict.summary}", each.run.state)
            )
    return Section("Outcome", blocks, {"kind": "sweep", "sweep": name, "range": span})


def _seeds(members: Sequence[Member]) -> Section:
    rows: list[Row] = [
        evidence.identity(each.run) | evidence.measurements(each.result) | {"problem": each.problem or None}
        for each in members
    ]
    caution = (
        "Each run is shown at its last read, never its best. The order is no ranking, and an interval covers"
        " the choice of cases, not the luck of the seed."
    )
    blocks: list[Block] = [Table("seeds", rows, _COLUMNS), Paragraph(caution)]
    gains = [
        Interval(each.name, gain["delta"], gain["low"], gain["high"])
        for each, row in zip(members, rows, strict=True)
        if (gain := row["versus_baseline"])
    ]
    if gains and _comparable(members):
        blocks.append(IntervalPlot("Last read minus the baseline, paired by case", gains))
    return Section("Seeds", blocks)


def _curves(members: Sequence[Member]) -> Section | None:
    if not _comparable(members):
        return None
    drawn = [each for each in members if each.result]
    scores = [replace(evidence.score_line(each.name, each.reads), band=()) for each in drawn]
    rewards = [evidence.reward_line(each.name, each.history) for each in drawn]
    panels = [Panel(evidence.score_title(drawn[0].reads), scores), Panel("Training reward", rewards)]
    return Section("Course", [StepPlot("Each run, step by step", panels)])


def _note(row: Row) -> str:
    notes = ["" if row["ended"] else "still open"]
    if row["step"] is None:
        notes.append("no result")
    elif row["trained_to"] > row["step"]:
        notes.append(f"trained on to {row['trained_to']}")
    return ", ".join(filter(None, notes))


_COLUMNS = [
    evidence.number("Seed", "seed", ""),
    evidence.text("Run", "run"),
    evidence.STATE,
    evidence.number("Step", "step", ""),
    evidence.number("Score", "score"),
    evidence.difference_column("Against the baseline", "versus_baseline"),
    evidence.words("Gain", "gain"),
    Column("Note", _note),
]
