"""The report on one run: its verdict, why it changed, its slices and cases, and its history."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.document import (
    Block,
    Column,
    Document,
    IntervalPlot,
    Line,
    Panel,
    Paragraph,
    Row,
    Section,
    StepPlot,
    Table,
)
from holdlight_sidecar.reports.evidence import difference_column, method, number, text, words
from holdlight_sidecar.source import Source
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.text import counted, with_interval
from holdlight_sidecar.views.cases import compare_cases
from holdlight_sidecar.views.figures import life, set_values, slice_values, warning_values
from holdlight_sidecar.views.prompts import as_text
from holdlight_sidecar.views.read_model import timeline
from holdlight_sidecar.views.timeline import Moment, RunVerdict, Timeline, reward_parts
from holdlight_sidecar.views.wear import wear
from holdlight_sidecar.views.why import why

SHOWN_SLICES = 12
SHOWN_ACKNOWLEDGEMENTS = 3
QUOTES_CASES = "This report quotes the frozen set: keep it away from trainers and their data."
SHOWN_FINDINGS = 3
SHOWN_PARTS = 6
SHOWN_CHARACTERS = 2000
SHOWN_VERDICTS = 20
SETS_IN_A_TABLE = 4


def run_report(source: Source, run_id: str, quoted_cases: int = 0) -> Document:
    history = timeline(source, run_id)
    run = history.run
    # Each section adds its facts about a set to that set's entry.
    sets = {
        each.name: set_values(each) | {"verdicts": _verdict_rows(history, each.name)}
        for each in history.sets()
    }
    reads = [read for name in sets if (read := history.latest_read(name=name))]
    sections = [
        _verdict(history),
        _sets(list(sets.values())),
        _why(source, history, quote=bool(quoted_cases)),
        _slices(reads, sets),
        _changed_cases(source, history, reads, sets, quoted_cases),
        _history(history, name_leaks=bool(quoted_cases)),
        method(source, reads, [each for each in wear(source) if run.id in each.run_ids]),
    ]
    about = [
        "" if run.seed is None else f"seed {run.seed}",
        run.info.sweep and f"sweep {run.info.sweep}",
        f"{life(run)} at step {run.step}",
        f"last verdict {evidence.utc(run.verdict_at_us)}" if run.verdict_at_us else "",
    ]
    return Document(f"Run {run.label}", " · ".join(filter(None, about)), sections)


def _verdict(history: Timeline) -> Section:
    run, read = history.run, history.latest_read()
    verdict = run.standing
    # A verdict's path outlives the files, where the disk ran short or they were freed.
    is_kept = verdict.last_good.checkpoint_id in history.run.kept
    facts = {
        "kind": "run",
        **evidence.identity(run),
        **evidence.measurements(read),
        "set": verdict.set or None,
        "slice": verdict.slice or None,
        "cause": verdict.cause or None,
        "warnings": list(map(warning_values, run.warnings.values())),
        "since_step": verdict.since_step if verdict.HasField("since_step") else None,
        "last_good_step": verdict.last_good.step if verdict.HasField("last_good") else None,
        "last_good_path": (verdict.last_good.path or None) if is_kept else None,
    }
    blocks: list[Block] = [Paragraph("", run.state, lead=verdict.headline), Paragraph(verdict.summary)]
    if run.failure:
        blocks.append(
            Paragraph(f"It ended at step {run.step} ({run.failure}).", lead="The run was cut short.")
        )
    blocks += (Paragraph(each.text, lead="Warning:") for each in run.warnings.values())
    if plot := _course(history):
        blocks.append(plot)
    figures = _FIGURES if read and len(run.sets) == 1 else []
    if figures or facts["last_good_path"]:
        kept = text("Last good checkpoint", "last_good_path")
        blocks.append(Table(None, [facts], [*figures, kept], stacked=True))
    return Section("Verdict", blocks, facts)


def _course(history: Timeline) -> StepPlot | None:
    run, names = history.run, [track.name for track in history.run.sets]
    panels = [_score_panel(history, name, name if len(names) > 1 else "Frozen score") for name in names]
    reward = evidence.reward_line("training reward", history)
    panels.append(Panel("Training reward", [reward]))
    if not any(line.points for panel in panels for line in panel.lines):
        return None
    since = min((read.seq for name in names for read in history.reads(name=name)), default=0)
    states = {
        # An acknowledgement bears the step of the hold that it ends, and must not hide it.
        each.step + (each.verdict.reason == "acknowledged"): each.state
        for each in history.verdicts
        if each.seq >= since and each.abandoned_at is None
    }
    marks = [(each.step, "acknowledged") for each in history.acknowledgements[-SHOWN_ACKNOWLEDGEMENTS:]]
    if run.state == "hold" and run.standing.HasField("last_good"):
        marks.append((good := run.standing.last_good.step, f"last good: step {good}"))
    if run.standing.cause and history.run.cause_since_step is not None:
        marks.append((history.run.cause_since_step, "the rollouts began to change"))
    scores = "Each set's score" if len(names) > 1 else "The frozen score"
    title = f"{scores}, with its interval, and the training reward" if reward.points else scores
    return StepPlot(title, panels, states=sorted(states.items()), marks=marks)


def _score_panel(history: Timeline, name: str, title: str) -> Panel:
    reads = history.reads(name=name)
    judged = sorted(
        (each for each in reads if each.verdict.HasField("reference")), key=lambda each: each.step
    )
    lines = [
        evidence.score_line("frozen score", reads),
        Line("reference", [(each.step, each.verdict.reference.level) for each in judged], style="dashed"),
    ]
    protocol = history.run.tracks[name].protocol
    comparable = (each for each in history.of_set(name) if each.issued.read_id and each.protocol == protocol)
    for resumed, branch in groupby(comparable, key=lambda read: read.abandoned_at):
        if resumed:
            lines.append(evidence.score_line("abandoned by a resume", list(branch), "faint"))
    return Panel(evidence.score_title(reads, title), lines)


def _sets(rows: Sequence[Row]) -> Section:
    """A run's one set is described under its verdict, apart from its pass@k."""
    blocks: list[Block] = [Table(None, rows, _SET_COLUMNS)] if len(rows) > 1 else []
    if pass_at := [each | {"set": row["set"]} for row in rows for each in row["pass_at"]]:
        columns = [
            text("Set", "set"),
            Column("Measure", lambda row: f"pass@{row['k']}"),
            Column("Score", evidence.score_with_interval, "number"),
            difference_column("Against the baseline", "versus_baseline"),
        ]
        blocks.append(Table(None, pass_at, columns))
    return Section("Sets", blocks, {"sets": rows})


def _slices(reads: Sequence[Moment], sets: dict[str, dict[str, Any]]) -> Section:
    blocks: list[Block] = []
    for read in (each for each in reads if each.issued.slices):
        rows = sets[read.set]["slices"] = slice_values(read.issued)
        shown = [row for index, row in enumerate(rows) if index < SHOWN_SLICES or row["caused_hold"]]
        which = f"the worst {len(shown)} of {len(rows):,}" if len(shown) < len(rows) else "worst first"
        where = f"On {read.set}, step" if len(sets) > 1 else "Step"
        blocks.append(IntervalPlot(f"{where} {read.step} minus the reference, {which}", shown))
        blocks.append(Table(None, rows, _SLICE_COLUMNS, shown))
    return Section("Slices", blocks, _of_the_target(sets, "slices"))


def _changed_cases(
    source: Source, history: Timeline, reads: Sequence[Moment], sets: dict[str, dict[str, Any]], quoted: int
) -> Section:
    blocks: list[Block] = []
    for read in (each for each in reads if each.verdict.HasField("versus_reference")):
        comparison = compare_cases(source, history, read, limit=quoted)
        counts = sets[read.set]["changes"] = comparison.counts
        said = (
            f"{f'On {read.set} at' if len(sets) > 1 else 'At'} step {read.step}, against one read of the"
            f" reference, {counted(counts['worse'], 'case')} did worse, {counts['better']:,} did better,"
            f" {counts['unscorable']:,} became unscorable and {counts['same']:,} stayed the same."
        )
        blocks.append(Paragraph(said))
        if quoted:
            rows = sets[read.set]["cases"] = list(map(asdict, comparison.cases))
            shown = f"Here are {len(rows):,} of the {counted(comparison.matching, 'change')}, worst first."
            blocks += [Paragraph(shown), Table(None, rows, _CASE_COLUMNS, stacked=True)]
    if blocks:
        blocks.insert(
            0, Paragraph("Noise alone moves some cases each way.", lead=QUOTES_CASES if quoted else "")
        )
    return Section("Changed cases", blocks, _of_the_target(sets, "changes", "cases"))


def _of_the_target(sets: dict[str, dict[str, Any]], *keys: str) -> Row:
    """The first set's facts are also at the top of the JSON."""
    target = next(iter(sets.values()), {})
    return {key: target[key] for key in keys if key in target}


_SET_COLUMNS = [
    Column("Set", lambda row: f"{row['set']} (watched)" if row["role"] == "watch" else row["set"]),
    evidence.STATE,
    evidence.STOP,
    number("Read at", "step", ""),
    number("Score", "score"),
    difference_column("Against the baseline", "versus_baseline"),
    words("Gain", "gain"),
    number("No answer", "no_answer_share", ".0%"),
    number("Truncated", "truncated_share", ".0%"),
    Column("Leaked", lambda row: f"{row['leaked_cases']:,}" if row["leaked_cases"] else "", "number"),
]
_SLICE_COLUMNS = [
    text("Slice", "name"),
    number("Cases", "cases", ","),
    number("Score", "level"),
    Column("Against the reference", with_interval, "number"),
    Column("Note", lambda row: "caused the hold" if row["caused_hold"] else ""),
]
_FIGURES = [
    Column("Latest read", lambda row: f"step {row['step']}"),
    Column("Score", evidence.score_with_interval),
    number("No answer found", "no_answer_share", ".1%"),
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
]


def _why(source: Source, history: Timeline, *, quote: bool) -> Section:
    """Whole rollouts are shown only with `quote`, since a frozen case may have leaked into one."""
    if not history.run.rollouts:
        return Section("Why", [], {"findings": []})
    found = why(source, history.run.id, source.checkpoints())
    blocks: list[Block] = [Paragraph(found.summary)]
    shown = found.findings[:SHOWN_FINDINGS]
    for place, finding in enumerate(shown, 1):
        said = [finding.text, *(each.text for each in (finding.payment, *finding.costs) if each)]
        blocks.append(Paragraph(" ".join(said), lead=f"{'Cause' if finding.cause else 'Finding'} {place}:"))
        if quote:
            blocks.append(Table(None, list(map(asdict, finding.examples)), _EXAMPLE_COLUMNS, stacked=True))
    panels = [
        Panel(f"Finding {place} ({finding.unit})", [Line(f"finding {place}", finding.curve)])
        for place, finding in enumerate(shown, 1)
    ]
    if parts := list(reward_parts(source, history).items())[:SHOWN_PARTS]:
        panels.append(Panel("Reward parts", [Line(name, points) for name, points in parts]))
    if panels:
        blocks.append(StepPlot("The rollouts, step by step", panels))
    blocks += map(Paragraph, found.notes)
    if found.go_back:
        blocks.append(Paragraph(found.go_back.text, lead="Where to go back to."))
    findings = list(map(asdict, found.findings))
    for values in () if quote else findings:
        del values["examples"]
    return Section("Why", blocks, {"findings": findings, "go_back": found.go_back and asdict(found.go_back)})


_EXAMPLE_COLUMNS = [
    Column("Example", lambda row: f"{row['when']}, at step {row['step']}"),
    Column("Reward", lambda row: "" if row["reward"] is None else f"{row['reward']:.3g}"),
    Column("Prompt", lambda row: row["prompt"]),
    Column("Completion", lambda row: row["completion"]),
]


def _shortened(whole: str | None) -> str:
    """Both ends, since an answer comes last."""
    if len(whole := as_text(whole or "")) <= SHOWN_CHARACTERS:
        return whole
    half = SHOWN_CHARACTERS // 2
    return f"{whole[:half]}\n[{len(whole) - 2 * half:,} characters left out]\n{whole[-half:]}"


def _side(answer: Row | None) -> str:
    if answer is None:
        return ""
    score = (
        f"unscorable ({answer['fault'] or 'no score'})"
        if answer["score"] is None
        else f"{answer['score']:.3g}"
    )
    notes = [score, "cut off" if answer["truncated"] else ""]
    if (found := answer["found_answer"]) is not None:
        notes.append(f"answer found: {_shortened(found)}" if found else "no answer found")
    heading = f"step {answer['step']}: {', '.join(filter(None, notes))}"
    reasoning = f"Reasoning: {_shortened(answer['reasoning'])}\nReply: " if answer["reasoning"] else ""
    return f"{heading}\n{reasoning}{_shortened(answer['completion'])}".rstrip()


_CASE_COLUMNS = [
    Column("Case", lambda row: f"{row['case_id']} ({row['change']}{', leaked' if row['leaked'] else ''})"),
    text("Slice", "slice"),
    Column("Prompt", lambda row: _shortened(row["prompt"])),
    Column("Answer", lambda row: _shortened(row["answer"])),
    Column("Before", lambda row: _side(row["before"])),
    Column("Now", lambda row: _side(row["now"])),
]


def _history(history: Timeline, *, name_leaks: bool) -> Section:
    run = history.run
    facts = {
        "reads": run.reads,
        "failed_reads": run.failed_reads,
        "skipped_reads": run.skipped_reads,
        "dropped_rollouts": run.dropped_rollouts,
        "leaked_cases": sum(each.leaked_cases for each in history.sets()),
    }
    blocks: list[Block] = [Paragraph(" ".join(_history_sentences(history, facts)))]
    for each in history.acknowledgements:
        who = f"{each.by or 'Someone'} acknowledged the hold at step {each.step}"
        blocks.append(Paragraph(f"{who} on {evidence.utc(each.logged_at_us)}: {each.note or 'no note.'}"))
    for change in history.warnings[-SHOWN_VERDICTS:]:
        began = f"A warning began at step {change.step}: {change.warning.text}"
        ended = f"The warning of {change.warning.kind.replace('_', ' ')} ended at step {change.step}."
        blocks.append(Paragraph(began if change.active else ended))
    names = [track.name for track in run.sets]
    verdicts = _verdict_rows(history)
    rows = list(map(_run_row, history.verdicts)) if len(names) > 1 else verdicts
    shown = _notable(rows)
    if len(shown) < len(rows):
        which = "the first, the last, and the latest changes of state"
        blocks.append(Paragraph(f"{len(shown)} of the {len(rows):,} verdicts: {which}. The JSON has all."))
    blocks += (
        Table(None, rows, each, shown)
        for each in (_run_columns(names) if len(names) > 1 else [_VERDICT_COLUMNS])
    )
    if name_leaks:
        columns = [
            text("Leaked case", "case_id"),
            text("Set", "set"),
            number("First seen at step", "step", ""),
        ]
        leaks = [
            asdict(leak) | {"set": name} for name in names for leak in history.leaks_of(name, history.seq)
        ]
        blocks.append(Table("leaks", leaks, columns, leaks[:SHOWN_VERDICTS]))
    lists = {
        "verdicts": verdicts,
        "acknowledgements": list(map(asdict, history.acknowledgements)),
        "resumes": list(map(asdict, history.resumes)),
        "rewards": [
            {"step": step, "reward": mean} for step, mean in evidence.reward_line("", history).points
        ],
    }
    return Section("History", blocks, facts | lists)


def _verdict_rows(history: Timeline, name: str | None = None) -> list[Row]:
    """Every verdict on a set, by default the target."""
    return [
        {
            **evidence.measurements(moment),
            "attempt": moment.verdict.attempt,
            "state": moment.state,
            "stop": moment.verdict.stop,
            "reason": moment.verdict.reason,
            "protocol": moment.protocol,
            "abandoned": moment.abandoned_at is not None,
        }
        for moment in history.of_set(name)
    ]


def _run_row(told: RunVerdict) -> Row:
    verdict = told.verdict
    scored = [own for own in verdict.sets if own.step == told.step and own.HasField("score")]
    deciding = "all sets together" if verdict.set == POOLED else verdict.set
    return {
        "step": told.step,
        "state": told.state,
        "stop": verdict.stop,
        "reason": verdict.reason,
        "set": "" if told.state == "clear" else deciding,
        "scores": {own.set: f"{own.score.value:.3f}" for own in scored},
        "abandoned": told.abandoned_at is not None,
    }


def _run_columns(names: Sequence[str]) -> list[list[Column]]:
    """The columns of a table of states, and of as many tables as the sets' scores need to fit a page."""

    def score(name: str) -> Column:
        return Column(name, lambda row: row["scores"].get(name, ""), "number")

    groups = (names[first : first + SETS_IN_A_TABLE] for first in range(0, len(names), SETS_IN_A_TABLE))
    scores = ([_STEP, *map(score, group), _NOTE] for group in groups)
    return [[*_OF_THE_STATE, text("On", "set"), _NOTE], *scores]


def _history_sentences(history: Timeline, facts: Row) -> list[str]:
    sentences = [f"Judged: {counted(facts['reads'], 'read')}."]
    for key, label, noun in [
        ("failed_reads", "Failed", "read"),
        ("skipped_reads", "Passed over for a newer one", "checkpoint"),
        ("dropped_rollouts", "Dropped by the trainer", "rollout"),
        ("leaked_cases", "Seen in training prompts and left out", "frozen case"),
    ]:
        if facts[key]:
            sentences.append(f"{label}: {counted(facts[key], noun)}.")
    if history.resumes:
        times = counted(len(history.resumes), "time")
        sentences.append(f"The run was resumed {times}, last from step {history.resumes[-1].step}.")
    if any(resume.launch for resume in history.resumes):
        sentences.append("It goes on from an earlier launch, whose verdicts are shown too and not counted.")
    protocols = {track.name: track.protocol for track in history.run.sets}
    reads = (each for each in history.moments if each.issued.read_id and each.set in protocols)
    if earlier := sum(each.protocol != protocols[each.set] for each in reads):
        sentences.append(f"The protocol changed, so the plot leaves out {counted(earlier, 'earlier read')}.")
    return sentences


def _notable(rows: Sequence[Row]) -> Sequence[Row]:
    if len(rows) <= SHOWN_VERDICTS:
        return rows
    states = [(row["state"], row["stop"]) for row in rows]
    changes = [at for at in range(1, len(rows)) if states[at] != states[at - 1]]
    # Moves between clear and unresolved must not crowd out a hold.
    changes.sort(key=lambda at: "hold" in (rows[at]["state"], rows[at - 1]["state"]))
    return [rows[at] for at in sorted({0, *changes[2 - SHOWN_VERDICTS :], len(rows) - 1})]


_STEP = number("Step", "step", "")
_OF_THE_STATE = [
    _STEP,
    evidence.STATE,
    evidence.STOP,
    words("Reason", "reason"),
]
_NOTE = Column("Note", lambda row: "abandoned" if row["abandoned"] else "")
_VERDICT_COLUMNS = [
    *_OF_THE_STATE,
    number("Score", "score"),
    number("No answer", "no_answer_share", ".0%"),
    difference_column("Against the reference", "versus_reference"),
    words("Gain", "gain"),
    _NOTE,
]
