"""The cases that changed. It quotes the frozen set only when asked to."""

from dataclasses import asdict

from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.reports.document import Block, Column, Paragraph, Row, Section, Table
from holdlight_sidecar.reports.evidence import counted, text
from holdlight_sidecar.views.cases import compare_cases
from holdlight_sidecar.views.timeline import Moment, Timeline

SHOWN_CHARACTERS = 2000


def changed_cases(source: Queries, history: Timeline, read: Moment, quoted: int) -> Section:
    comparison = compare_cases(source, history, read, limit=quoted)
    counts = comparison.counts
    blocks: list[Block] = [
        Paragraph(
            f"At step {read.step}, against one read of the reference, {counted(counts['worse'], 'case')} did"
            f" worse, {counts['better']:,} did better, {counts['unscorable']:,} became unscorable and"
            f" {counts['same']:,} stayed the same. Noise alone moves some cases each way."
        )
    ]
    if quoted:
        warning = "This report quotes the frozen set: keep it away from trainers and their data."
        shown = f"{len(comparison.cases):,} of the {counted(comparison.matching, 'change')}"
        blocks.append(Paragraph(f"Here are {shown}, worst first. {warning}"))
        blocks.append(Table("cases", list(map(asdict, comparison.cases)), _COLUMNS, stacked=True))
    return Section("Changed cases", blocks, {"changes": dict(counts)})


def _shortened(whole: str | None) -> str:
    """Both ends, since an answer comes last."""
    if len(whole := whole or "") <= SHOWN_CHARACTERS:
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
    heading = f"step {answer['step']}: {score}{', cut off' * answer['truncated']}"
    return f"{heading}\n{_shortened(answer['completion'])}".rstrip()


_COLUMNS = [
    Column("Case", lambda row: f"{row['case_id']} ({row['change']}{', leaked' * row['leaked']})"),
    text("Slice", "slice"),
    Column("Prompt", lambda row: _shortened(row["prompt"])),
    Column("Answer", lambda row: _shortened(row["answer"])),
    Column("Before", lambda row: _side(row["before"])),
    Column("Now", lambda row: _side(row["now"])),
]
