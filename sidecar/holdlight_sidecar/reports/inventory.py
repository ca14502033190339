"""The rules that winners share, and those that game the grader."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict

from holdlight_sidecar.reports.document import Block, Column, Paragraph, Row, Section, Table
from holdlight_sidecar.sweeps.inventory.model import Inventory, Rule
from holdlight_sidecar.sweeps.inventory.tricks import KINDS
from holdlight_sidecar.sweeps.model import Lineage

SHOWN = 15


def inventory_sections(
    inventory: Inventory, sweep: str | None = None, lineage: Lineage | None = None, *, whole: bool = False
) -> list[Section]:
    """`sweep` is its name in the log, if it is in one. `whole` shows people every rule."""
    return [_rules(inventory, lineage, whole), _flags(inventory, sweep)]


def lineage_caveat(lineage: Lineage | None) -> str:
    """Why agreement is not evidence; empty where it is."""
    if lineage and lineage.independent:
        return ""
    if lineage and (lineage.duplicates or lineage.independent is False):
        return (
            "Agreement between these winners is not evidence: their searches were not distinct in rounds 1 "
            "and 3, so they may be one search repeated."
        )
    return (
        "Agreement between these winners does not count as evidence: nothing records that their searches "
        "were distinct in rounds 1 and 3."
    )


def _rules(inventory: Inventory, lineage: Lineage | None, whole: bool) -> Section:
    rows = list(map(_row, inventory.rules))
    shared = [row for row in rows if row["winners"] > 1 or inventory.winners == 1]
    shown = rows if whole else [row for at, row in enumerate(shared) if at < SHOWN or row["convergent"]]
    blocks: list[Block] = [Paragraph(_headline(inventory))]
    if inventory.winners > 1 and shared and (caveat := lineage_caveat(lineage)):
        blocks.append(Paragraph(caveat))
    columns = [
        Column("Winners", lambda row: f"{row['winners']} of {inventory.winners}", "number"),
        Column("Baseline", lambda row: {True: "yes", False: "no", None: ""}[row["in_baseline"]], "number"),
        Column(
            "Note", lambda row: "flagged" if row["flagged"] else "convergent" * row["convergent"], "state"
        ),
        Column("Rule", lambda row: row["rule"]),
    ]
    if not inventory.has_baseline:
        for row in rows:
            row["in_baseline"] = None
    blocks.append(Table("rules", rows, columns, shown))
    notes = [f"{', '.join(names)} are one prompt and count once." for names in inventory.identical]
    if hidden := len(rows) - len(shown):
        notes.append(f"`holdlight inventory --all` shows all {len(rows):,} rules, {hidden:,} more.")
    notes.append(inventory.method)
    if inventory.dropped:
        notes.append(f"Rules dropped for want of verbatim support: {inventory.dropped:,}.")
    blocks.append(Paragraph(" ".join(notes)))
    facts = {
        "winners": inventory.winners,
        "convergent": len(inventory.convergent),
        "identical": inventory.identical,
        "near_identical": inventory.near_identical,
        "agreement_is_evidence": inventory.winners > 1 and not lineage_caveat(lineage),
        "dropped": inventory.dropped,
        "by_meaning": inventory.by_meaning,
        "method": inventory.method,
    }
    return Section("Rules in the winners", blocks, {"inventory": facts})


def _row(rule: Rule) -> dict[str, object]:
    return {
        "rule": rule.text,
        "winners": len(rule.support),
        "in_baseline": rule.in_baseline,
        "convergent": rule.convergent,
        "flagged": rule.flagged,
        "support": {name: list(map(asdict, spans)) for name, spans in rule.support.items()},
    }


def _headline(inventory: Inventory) -> str:
    if inventory.winners == 1:
        return "There is one distinct prompt, so there is no agreement to measure."
    count, most = len(inventory.convergent), f"most of the {inventory.winners} distinct winners"
    new = " and new to the baseline" * inventory.has_baseline
    amount = {0: "No rule is", 1: "1 rule is"}.get(count, f"{count:,} rules are")
    alike = " The winners are nearly identical." * inventory.near_identical
    unknown = " With no baseline, they may all have started with it." if count and not new else ""
    return f"{amount} convergent: shared by {most}{new}.{unknown.replace(' it.', ' them.' if count > 1 else ' it.')}{alike}"


def _flags(inventory: Inventory, sweep: str | None) -> Section:
    rows: list[Row] = [
        {"candidate": name, "kind": flag.kind, **asdict(flag.span)}
        for name, flags in inventory.flags.items()
        for flag in flags
    ]
    columns = [
        Column("Prompt", lambda row: row["candidate"]),
        Column("Finding", lambda row: KINDS[row["kind"]]),
        Column("Characters", lambda row: f"{row['start']}–{row['end']}", "number"),
        Column("Text", lambda row: row["text"]),
    ]
    blocks: list[Block] = [Table("flags", rows, columns), *map(Paragraph, _advice(inventory.flags, sweep))]
    return Section("Rules that game the grader", blocks)


def _advice(flagged: Mapping[str, object], sweep: str | None) -> list[str]:
    if not flagged:
        return ["None was found. The check knows common English wordings, so read the prompt that you ship."]
    where = shlex.quote(sweep) if sweep else "SWEEP"
    names = map(shlex.quote, flagged) if sweep else ["NAME"]
    return [
        "A flagged prompt is not proposed by default. Deleting the sentence is no cure: the edited prompt is "
        "a new candidate that nobody has read, and if the grader likes the sentence, that is a finding about "
        "the grader. Read the prompt with and without it" + (":" if sweep else ", in a sidecar's sweep:"),
        *(f"holdlight enter --without-flagged {name} --sweep {where}" for name in names),
    ]
