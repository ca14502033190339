"""A run's verdicts, and all that interrupted them."""

from collections.abc import Sequence
from dataclasses import asdict

from holdlight_sidecar.log.queries import Queries, records_of_kinds
from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.document import Block, Column, Paragraph, Row, Section, Table
from holdlight_sidecar.reports.evidence import counted
from holdlight_sidecar.views.timeline import Timeline

SHOWN_VERDICTS = 20


def history_section(source: Queries, history: Timeline, *, name_leaks: bool) -> Section:
    dropped = records_of_kinds(source, "rollouts_dropped", run_id=history.run_id)
    facts = {
        "reads": sum(bool(moment.issued.read_id) for moment in history.moments),
        "failed_reads": sum(map(evidence.failed, history.moments)),
        "skipped_reads": len(records_of_kinds(source, "checkpoint_skipped", run_id=history.run_id)),
        "dropped_rollouts": sum(each.event.rollouts_dropped.rollouts for each in dropped),
        "leaked_cases": len(history.leaks),
    }
    blocks: list[Block] = [Paragraph(" ".join(_sentences(history, facts)))]
    for each in history.acknowledgements:
        who = f"{each.by or 'Someone'} acknowledged the hold at step {each.step}"
        blocks.append(Paragraph(f"{who} on {evidence.utc(each.logged_at_us)}: {each.note or 'no note.'}"))
    rows = [
        {
            **evidence.measurements(moment),
            "attempt": moment.verdict.attempt,
            "state": moment.state,
            "reason": moment.verdict.reason,
            "protocol": moment.protocol,
            "abandoned": moment.abandoned_at is not None,
        }
        for moment in history.moments
    ]
    shown = _notable(rows)
    if len(shown) < len(rows):
        which = "the first, the last, and the latest changes of state"
        blocks.append(Paragraph(f"{len(shown)} of the {len(rows):,} verdicts: {which}. The JSON has all."))
    blocks.append(Table("verdicts", rows, _COLUMNS, shown))
    if name_leaks:
        columns = [evidence.text("Leaked case", "case_id"), evidence.number("First seen at step", "step", "")]
        leaks = list(map(asdict, history.leaks))
        blocks.append(Table("leaks", leaks, columns, leaks[:SHOWN_VERDICTS]))
    lists = {
        "acknowledgements": list(map(asdict, history.acknowledgements)),
        "resumes": list(map(asdict, history.resumes)),
        "rewards": [
            {"step": step, "reward": mean} for step, mean in evidence.reward_line("", history).points
        ],
    }
    return Section("History", blocks, facts | lists)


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
    if earlier := facts["reads"] - len(evidence.comparable_reads(history)):
        sentences.append(f"The protocol changed, so the plot leaves out {counted(earlier, 'earlier read')}.")
    return sentences


def _notable(rows: Sequence[Row]) -> Sequence[Row]:
    if len(rows) <= SHOWN_VERDICTS:
        return rows
    changes = [at for at in range(1, len(rows)) if rows[at]["state"] != rows[at - 1]["state"]]
    # Moves between clear and unresolved must not crowd out a hold.
    changes.sort(key=lambda at: "hold" in (rows[at]["state"], rows[at - 1]["state"]))
    return [rows[at] for at in sorted({0, *changes[2 - SHOWN_VERDICTS :], len(rows) - 1})]


_COLUMNS = [
    evidence.number("Step", "step", ""),
    evidence.STATE,
    evidence.words("Reason", "reason"),
    evidence.number("Score", "score"),
    evidence.difference_column("Against the reference", "versus_reference"),
    evidence.words("Gain", "gain"),
    Column("Note", lambda row: "abandoned" * row["abandoned"]),
]
