"""What only a log knows of a sweep: each run's state and course, and how it was measured."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.document import (
    Column,
    Panel,
    Paragraph,
    Row,
    Section,
    StepPlot,
    Table,
)
from holdlight_sidecar.reports.evidence import counted
from holdlight_sidecar.reports.provenance import method
from holdlight_sidecar.runs.read_fold import NOMINATED
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.sweeps.model import Missing
from holdlight_sidecar.views.timeline import Moment, Timeline
from holdlight_sidecar.views.wear import Wear, wear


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
        if self.history.moments and self.history.moments[-1].failed:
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
            Paragraph(f"{each.name}, {each.problem}: {each.run.standing.summary}", each.run.state)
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
        method(source, [each.reads[-1] for each in members if each.reads], sets),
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
