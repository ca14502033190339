"""A run's verdicts, and all that interrupted them."""

from collections.abc import Sequence
from dataclasses import asdict

from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.document import Block, Column, Paragraph, Row, Section, Table
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.text import counted
from holdlight_sidecar.views.timeline import RunVerdict, Timeline

SHOWN_VERDICTS = 20
SETS_IN_A_TABLE = 4


def history_section(history: Timeline, *, name_leaks: bool) -> Section:
    run = history.run
    facts = {
        "reads": run.reads,
        "failed_reads": run.failed_reads,
        "skipped_reads": run.skipped_reads,
        "dropped_rollouts": run.dropped_rollouts,
        "leaked_cases": sum(each.leaked_cases for each in history.sets()),
    }
    blocks: list[Block] = [Paragraph(" ".join(_sentences(history, facts)))]
    for each in history.acknowledgements:
        who = f"{each.by or 'Someone'} acknowledged the hold at step {each.step}"
        blocks.append(Paragraph(f"{who} on {evidence.utc(each.logged_at_us)}: {each.note or 'no note.'}"))
    for change in history.warnings[-SHOWN_VERDICTS:]:
        began = f"A warning began at step {change.step}: {change.warning.text}"
        ended = f"The warning of {change.warning.kind.replace('_', ' ')} ended at step {change.step}."
        blocks.append(Paragraph(began if change.active else ended))
    names = [track.name for track in run.sets]
    verdicts = verdict_rows(history)
    rows = list(map(_run_row, history.verdicts)) if len(names) > 1 else verdicts
    shown = _notable(rows)
    if len(shown) < len(rows):
        which = "the first, the last, and the latest changes of state"
        blocks.append(Paragraph(f"{len(shown)} of the {len(rows):,} verdicts: {which}. The JSON has all."))
    blocks += (
        Table(None, rows, each, shown) for each in (_run_columns(names) if len(names) > 1 else [_COLUMNS])
    )
    if name_leaks:
        columns = [
            evidence.text("Leaked case", "case_id"),
            evidence.text("Set", "set"),
            evidence.number("First seen at step", "step", ""),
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


def verdict_rows(history: Timeline, name: str | None = None) -> list[Row]:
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
    return [[*_OF_THE_STATE, evidence.text("On", "set"), _NOTE], *scores]


def _sentences(history: Timeline, facts: Row) -> list[str]:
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


_STEP = evidence.number("Step", "step", "")
_OF_THE_STATE = [
    _STEP,
    evidence.STATE,
    evidence.STOP,
    evidence.words("Reason", "reason"),
]
_NOTE = Column("Note", lambda row: "abandoned" if row["abandoned"] else "")
_COLUMNS = [
    *_OF_THE_STATE,
    evidence.number("Score", "score"),
    evidence.number("No answer", "no_answer_share", ".0%"),
    evidence.difference_column("Against the reference", "versus_reference"),
    evidence.words("Gain", "gain"),
    _NOTE,
]
