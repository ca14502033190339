"""The report on a sweep: the answer first, then the evidence."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from holdlight_sidecar.reports import uncertainty
from holdlight_sidecar.reports.candidates import candidates, difference_row, other_sets
from holdlight_sidecar.reports.document import Block, Command, Document, Paragraph, Section
from holdlight_sidecar.reports.inventory import inventory_sections
from holdlight_sidecar.reports.next_step import Origin, next_step
from holdlight_sidecar.reports.sweep_runs import Runs
from holdlight_sidecar.stats.seeds import unseen_share
from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.conclusion import conclusion
from holdlight_sidecar.sweeps.inventory.model import Inventory
from holdlight_sidecar.sweeps.outcome import name_outcome
from holdlight_sidecar.text import counted, duration

_BY_WORDS = " Rules were matched by their words alone, so a shared one may have been missed."


def sweep_report(
    analysis: Analysis, inventory: Inventory | None, origin: Origin, runs: Runs | None = None
) -> Document:
    """`runs` is what the log adds, where the sweep came from one."""
    sweep = analysis.sweep
    sections = [
        _outcome(analysis, inventory, origin, runs),
        uncertainty.groups(analysis),
        candidates(analysis),
        other_sets(analysis),
        uncertainty.uncertainty(analysis),
        _lineage(analysis),
        *_rules(analysis, inventory, origin),
        uncertainty.ablations(analysis),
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
        "next": [each.text for each in steps if isinstance(each, Command)],
        "missing": list(map(asdict, analysis.aligned.missing)),
        "lower_is_better": sweep.lower_is_better,
        "tokens_estimated": not analysis.tokens_counted,
        "shipped": sweep.shipped and asdict(sweep.shipped),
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
        how = (
            "chosen by score among tied candidates, an override"
            if shipped.override
            else f"axis: {shipped.axis}"
        )
        owned = f"{shipped.candidate} ({how}), owned by {shipped.owner}. {shipped.note}"
        warnings.append(Paragraph(owned, lead="Shipped:"))
    return warnings


def _lineage(analysis: Analysis) -> Section:
    lineage = analysis.sweep.lineage
    sentences = lineage.sentences if lineage and not lineage.duplicates else ()
    blocks = [Paragraph(" ".join(sentences))] if sentences else []
    return Section("Lineage", blocks, {"lineage": lineage and asdict(lineage)})


def _rules(analysis: Analysis, inventory: Inventory | None, origin: Origin) -> Sequence[Section]:
    if inventory is None:
        return []
    flags = {each.name: each.flags for each in analysis.everyone if each.flags}
    # For a log, the outcome has given the commands.
    return inventory_sections(
        replace(inventory, flags=flags), None, analysis.sweep.lineage, commands=origin.table
    )
