"""The section of a run's report that says what changed in its rollouts, and what the reward pays for."""

from dataclasses import asdict

from holdlight_sidecar.causes.findings import Finding
from holdlight_sidecar.reports.document import (
    Block,
    Column,
    Line,
    Panel,
    Paragraph,
    Row,
    Section,
    StepPlot,
    Table,
)
from holdlight_sidecar.source import Source
from holdlight_sidecar.views.rewards import reward_parts
from holdlight_sidecar.views.timeline import Timeline
from holdlight_sidecar.views.why import why

SHOWN_FINDINGS = 3
SHOWN_PARTS = 6


def why_section(source: Source, history: Timeline, *, quote: bool) -> Section:
    """Whole rollouts are shown only with `quote`, since a frozen case may have leaked into one."""
    if not history.run.rollouts:
        return Section("Why", [], {"findings": []})
    found = why(source, history.run.id, source.checkpoints())
    blocks: list[Block] = [Paragraph(found.summary)]
    shown = found.findings[:SHOWN_FINDINGS]
    for number, finding in enumerate(shown, 1):
        said = [finding.text, *(each.text for each in (finding.payment, *finding.costs) if each)]
        blocks.append(Paragraph(" ".join(said), lead=f"{'Cause' if finding.cause else 'Finding'} {number}:"))
        if quote:
            blocks.append(Table(None, list(map(asdict, finding.examples)), _EXAMPLE_COLUMNS, stacked=True))
    panels = [
        Panel(f"Finding {number} ({finding.unit})", [Line(f"finding {number}", finding.curve)])
        for number, finding in enumerate(shown, 1)
    ]
    if parts := list(reward_parts(source, history).items())[:SHOWN_PARTS]:
        panels.append(Panel("Reward parts", [Line(name, points) for name, points in parts]))
    if panels:
        blocks.append(StepPlot("The rollouts, step by step", panels))
    blocks += map(Paragraph, found.notes)
    if found.go_back:
        blocks.append(Paragraph(found.go_back.text, lead="Where to go back to."))
    facts = {
        "findings": [_values(each, quote=quote) for each in found.findings],
        "go_back": asdict(found.go_back) if found.go_back else None,
    }
    return Section("Why", blocks, facts)


def _values(finding: Finding, *, quote: bool) -> Row:
    return {key: value for key, value in asdict(finding).items() if quote or key != "examples"}


_EXAMPLE_COLUMNS = [
    Column("Example", lambda row: f"{row['when']}, at step {row['step']}"),
    Column("Reward", lambda row: "" if row["reward"] is None else f"{row['reward']:.3g}"),
    Column("Prompt", lambda row: row["prompt"]),
    Column("Completion", lambda row: row["completion"]),
]
