"""The report on one run."""

from dataclasses import asdict
from itertools import groupby, takewhile

from holdlight_sidecar.log.queries import Queries, records_of_kinds
from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.cases import changed_cases
from holdlight_sidecar.reports.document import (
    Block,
    Column,
    Document,
    Interval,
    IntervalPlot,
    Line,
    Panel,
    Paragraph,
    Section,
    StepPlot,
    Table,
)
from holdlight_sidecar.reports.evidence import counted, difference_column, number, with_interval, words
from holdlight_sidecar.reports.history import history_section
from holdlight_sidecar.reports.provenance import method
from holdlight_sidecar.views.overview import RunSummary
from holdlight_sidecar.views.timeline import Moment, Timeline, slices
from holdlight_sidecar.views.wear import wear

SHOWN_SLICES = 12
SHOWN_ACKNOWLEDGEMENTS = 3


def run_report(source: Queries, run: RunSummary, quoted_cases: int = 0) -> Document:
    run, history = evidence.with_history(source, run)
    read = history.latest_read()
    compared = read if read and read.verdict.HasField("versus_reference") else None
    sections = [
        _verdict(source, run, history, read),
        _slices(read) if read and read.issued.slices else None,
        changed_cases(source, history, compared, quoted_cases) if compared else None,
        history_section(source, history, name_leaks=bool(quoted_cases)),
        method(source, [read] if read else [], [each for each in wear(source) if run.id in each.run_ids]),
    ]
    about = [
        "" if run.seed is None else f"seed {run.seed}",
        run.info.sweep and f"sweep {run.info.sweep}",
        f"{'ended' if run.ended else 'still open'} at step {run.step}",
        f"last verdict {evidence.utc(run.verdict_at_us)}" if run.verdict_at_us else "",
    ]
    return Document(f"Run {run.label}", " · ".join(filter(None, about)), list(filter(None, sections)))


def _verdict(source: Queries, run: RunSummary, history: Timeline, read: Moment | None) -> Section:
    verdict = run.verdict
    facts = {
        "kind": "run",
        **evidence.identity(run),
        **evidence.measurements(read),
        "since_step": verdict.since_step if verdict.HasField("since_step") else None,
        "last_good_step": verdict.last_good.step if verdict.HasField("last_good") else None,
        "last_good_path": _kept_path(source, run),
    }
    blocks: list[Block] = [Paragraph(verdict.summary, run.state)]
    standing = list(takewhile(lambda moment: moment.state == "hold", reversed(history.moments)))
    if len(standing) > 1:
        # Only the first verdict of a hold says what the training reward was doing.
        first = standing[-1].verdict
        blocks.append(Paragraph(f"The hold's first verdict, at step {first.step}, said: {first.summary}"))
    if plot := _course(run, history):
        blocks.append(plot)
    blocks.append(Table(None, [facts] if read else [], _FIGURES, stacked=True))
    return Section("Verdict", blocks, facts)


def _kept_path(source: Queries, run: RunSummary) -> str | None:
    """A verdict's path outlives the files where the disk ran short."""
    good = run.verdict.last_good
    released = records_of_kinds(source, "checkpoint_released", run_id=run.id)
    kept = good.path and all(
        each.event.checkpoint_released.checkpoint_id != good.checkpoint_id for each in released
    )
    return good.path if kept else None


def _course(run: RunSummary, history: Timeline) -> StepPlot | None:
    reads = evidence.comparable_reads(history)
    live = sorted((read for read in reads if read.abandoned_at is None), key=lambda read: read.step)
    references = [
        (each.step, each.verdict.reference.level) for each in live if each.verdict.HasField("reference")
    ]
    scores = [evidence.score_line("frozen score", live), Line("reference", references, style="dashed")]
    for resumed, branch in groupby(reads, key=lambda read: read.abandoned_at):
        if resumed:
            scores.append(evidence.score_line("abandoned by a resume", list(branch), "faint"))
    reward = evidence.reward_line("training reward", history)
    if not any(line.points for line in (*scores, reward)):
        return None
    since = reads[0].seq if reads else 0
    states = {
        # An acknowledgement bears the step of the hold that it ends, and must not hide it.
        each.step + (each.verdict.reason == "acknowledged"): each.state
        for each in history.moments
        if each.seq >= since and each.abandoned_at is None
    }
    marks = [(each.step, "acknowledged") for each in history.acknowledgements[-SHOWN_ACKNOWLEDGEMENTS:]]
    if run.state == "hold" and run.verdict.HasField("last_good"):
        marks.append((good := run.verdict.last_good.step, f"last good: step {good}"))
    return StepPlot(
        "The frozen score, with its interval, and the training reward"
        if reward.points
        else "The frozen score",
        [Panel(evidence.score_title(reads), scores), Panel("Training reward", [reward])],
        states=sorted(states.items()),
        marks=marks,
    )


def _slices(read: Moment) -> Section:
    found = slices(read)
    rows = list(map(asdict, found))
    shown = [row for index, row in enumerate(rows) if index < SHOWN_SLICES or row["caused_hold"]]
    which = f"the worst {len(shown)} of {len(rows):,}" if len(shown) < len(rows) else "worst first"
    intervals = [Interval(row["name"], row["delta"], row["low"], row["high"]) for row in shown]
    columns = [
        evidence.text("Slice", "name"),
        number("Cases", "cases", ","),
        Column("Against the reference", with_interval, "number"),
        Column("Note", lambda row: "caused the hold" * row["caused_hold"]),
    ]
    plot = IntervalPlot(f"Step {read.step} minus the reference, {which}", intervals)
    return Section("Slices", [plot, Table("slices", rows, columns, shown)])


_FIGURES = [
    Column("Latest read", lambda row: f"step {row['step']}"),
    Column(
        "Score",
        lambda row: (
            ""
            if row["score"] is None
            else "{score:.3f} ({score_low:.3f} to {score_high:.3f})".format_map(row)
        ),
    ),
    number("Reference", "reference"),
    difference_column("Against the reference", "versus_reference"),
    difference_column("Against the baseline", "versus_baseline"),
    Column(
        "Paired on", lambda row: counted(pair["cases"], "case") if (pair := row["versus_baseline"]) else ""
    ),
    words("Gain", "gain"),
    number("Smallest drop resolved", "resolvable"),
    number("Truncated", "truncated_share", ".1%"),
    number("Mean tokens", "mean_tokens", ",.1f"),
    number("Unscorable", "unscorable_share", ".1%"),
    evidence.text("Last good checkpoint", "last_good_path"),
]
