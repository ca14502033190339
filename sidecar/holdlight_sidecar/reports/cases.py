"""The cases that changed. It quotes the frozen set only when asked to."""

from dataclasses import asdict

from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.reports.document import Block, Column, Paragraph, Row, Table
from holdlight_sidecar.reports.evidence import counted, text
from holdlight_sidecar.views.cases import compare_cases
from holdlight_sidecar.views.prompts import as_text
from holdlight_sidecar.views.timeline import Moment, Timeline

SHOWN_CHARACTERS = 2000


def changed_cases(source: Queries, history: Timeline, read: Moment, quoted: int) -> tuple[list[Block], Row]:
    """The blocks on one set's changed cases, and the same as facts."""
    comparison = compare_cases(source, history, read, limit=quoted)
    counts = comparison.counts
    where = f"On {read.set} at" if len(history.run.sets) > 1 else "At"
    blocks: list[Block] = [
        Paragraph(
            f"{where} step {read.step}, against one read of the reference,"
            f" {counted(counts['worse'], 'case')} did worse, {counts['better']:,} did better,"
            f" {counts['unscorable']:,} became unscorable and {counts['same']:,} stayed the same."
        )
    ]
    if not quoted:
        return blocks, {"changes": dict(counts)}
    rows = list(map(asdict, comparison.cases))
    shown = f"Here are {len(rows):,} of the {counted(comparison.matching, 'change')}, worst first."
    blocks += [Paragraph(shown), Table(None, rows, _COLUMNS, stacked=True)]
    return blocks, {"changes": dict(counts), "cases": rows}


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


_COLUMNS = [
    Column("Case", lambda row: f"{row['case_id']} ({row['change']}{', leaked' if row['leaked'] else ''})"),
    text("Slice", "slice"),
    Column("Prompt", lambda row: _shortened(row["prompt"])),
    Column("Answer", lambda row: _shortened(row["answer"])),
    Column("Before", lambda row: _side(row["before"])),
    Column("Now", lambda row: _side(row["now"])),
]
