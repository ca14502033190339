"""The report's sections on the rules that winners share, and on those that game the grader."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from holdlight_sidecar.reports.document import Block, Column, Command, Paragraph, Row, Section, Table
from holdlight_sidecar.sweeps.inventory.gaming import KINDS
from holdlight_sidecar.sweeps.inventory.model import Inventory, Rule
from holdlight_sidecar.sweeps.model import Lineage
from holdlight_sidecar.text import counted, listed

SHOWN = 15
_NO_FLAGS = "None was found. The check knows common English wordings only, so read the prompt that you ship."
_NO_CURE = (
    "A flagged prompt is not proposed by default. Deleting the sentence is no cure: the edited prompt is a "
    "new candidate that has not been read, and if the grader likes the sentence, that is a finding about "
    "the grader."
)


def inventory_sections(
    inventory: Inventory,
    sweep: str | None = None,
    lineage: Lineage | None = None,
    *,
    where: Sequence[str] = (),
    commands: bool = True,
    whole: bool = False,
) -> list[Section]:
    """`sweep` is its name in the log that the flags `where` find. `whole` shows people every rule."""
    flags = _flags(inventory)
    if inventory.flags and commands:
        flags += _paired_reads(inventory, sweep, where)
    return [_rules(inventory, lineage, whole), Section("Rules that game the grader", flags)]


def draft_section(
    inventory: Inventory, path: str | None, sweep: str | None, lineage: Lineage | None, where: Sequence[str]
) -> Section:
    """`path` is where the draft was written; None if there was nothing to write."""
    if path is None:
        blocks: list[Block] = [Paragraph("No draft was written, since no rule is convergent.")]
    else:
        start = "the starting prompt and " if inventory.has_baseline else ""
        said = [
            f"{path} has {start}the {counted(len(inventory.convergent), 'convergent rule')}.",
            "" if start else "No starting prompt is known: give --baseline, or put it above them.",
            "They may owe their agreement to one search." if lineage_caveat(lineage) else "",
            "Edit it, then read it on the frozen set" + (":" if sweep else " of a sidecar's sweep:"),
        ]
        file = f"./{path}" if path.startswith("-") else path
        blocks = [Paragraph(" ".join(filter(None, said))), _enter([file], sweep, where)]
    return Section("The fourth prompt", blocks, {"draft": path})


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
        Column("Note", lambda row: next((key for key in ("flagged", "convergent") if row[key]), ""), "state"),
        Column("Rule", lambda row: row["rule"]),
        Column("Support", lambda row: _support(row) if whole else ""),
    ]
    if not inventory.has_baseline:
        for row in rows:
            row["in_baseline"] = None
    blocks.append(Table("rules", rows, columns, shown))
    notes = [f"{listed(names)} are one prompt and count once." for names in inventory.identical]
    if len(shown) < len(rows):
        notes.append(f"`holdlight inventory --all` lists the winners' {counted(len(rows), 'rule')}.")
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


def _row(rule: Rule) -> dict[str, Any]:
    return {
        "rule": rule.text,
        "winners": len(rule.support),
        "in_baseline": rule.in_baseline,
        "convergent": rule.convergent,
        "flagged": rule.flagged,
        "support": {name: list(map(asdict, spans)) for name, spans in rule.support.items()},
    }


def _support(row: Row) -> str:
    return "\n".join(f"{name}: {span['text']}" for name, spans in row["support"].items() for span in spans)


def _headline(inventory: Inventory) -> str:
    if inventory.winners == 1:
        return "There is one distinct prompt, so there is no agreement to measure."
    count = len(inventory.convergent)
    most = "both" if inventory.winners == 2 else f"most of the {inventory.winners}"
    absent = " and absent from the baseline" if inventory.has_baseline else ""
    shared = f"shared by {most} distinct winners{absent}"
    said = f"{counted(count, 'rule')} {'is' if count == 1 else 'are'} convergent: {shared}."
    if not count:
        unflagged = "unflagged " if any(rule.flagged for rule in inventory.rules) else ""
        said = f"No {unflagged}rule is {shared}, so none is convergent."
    elif not inventory.has_baseline:
        said += " The starting prompt is not known, and may have had the same."
    return f"{said} The winners are nearly identical." if inventory.near_identical else said


def _flags(inventory: Inventory) -> list[Block]:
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
    return [Table("flags", rows, columns), Paragraph(_NO_CURE if rows else _NO_FLAGS)]


def _paired_reads(inventory: Inventory, sweep: str | None, where: Sequence[str]) -> list[Block]:
    offer = "Read the prompt without it, paired with the original" + (
        ":" if sweep else ", in a sidecar's sweep:"
    )
    names = inventory.flags if sweep else ["NAME"]
    return [Paragraph(offer), *(_enter(["--without-flagged", name], sweep, where) for name in names)]


def _enter(what: Sequence[str], sweep: str | None, where: Sequence[str]) -> Command:
    return Command(shlex.join(["holdlight", "enter", *what, "--sweep", sweep or "SWEEP", *where]))
