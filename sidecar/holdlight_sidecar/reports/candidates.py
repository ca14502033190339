"""A sweep's candidates side by side, in the order of their seeds and never ranked."""

from collections.abc import Sequence
from dataclasses import asdict

from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.document import Block, Column, IntervalPlot, Paragraph, Row, Section, Table
from holdlight_sidecar.stats.seeds import Difference
from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.conclusion import describe, set_names
from holdlight_sidecar.sweeps.policies import Policy, Read, on_scale
from holdlight_sidecar.sweeps.proposal import BYTES_PER_TOKEN
from holdlight_sidecar.text import listed


def difference_row(difference: Difference | None, analysis: Analysis) -> Row | None:
    return None if difference is None else asdict(on_scale(difference, analysis.sweep))


def candidates(analysis: Analysis) -> Section:
    rows = [_row(analysis, each, read) for each in analysis.everyone for read in each.reads]
    level = "tied" if len(analysis.tied) > 1 else "leads"
    columns = [*_read_columns(rows), Column("Note", lambda row: _note(row, level, len(analysis.sets) > 1))]
    blocks: list[Block] = [Table("candidates", rows, columns)]
    gains = [(row["name"], row["versus_baseline"]) for row in rows]
    gains += [
        (f"mean of {name or 'seeds'}", difference_row(each.mean_gain, analysis))
        for name, each in analysis.groups.items()
    ]
    if drawn := [{"name": name, **gain} for name, gain in gains if gain]:
        title = "Minus the baseline, paired by case, with 95% intervals. Only a mean allows for seed luck."
        blocks.append(IntervalPlot(title, drawn))
    if any(row["cases"] < len(analysis.aligned.cases.clusters) for row in rows):
        unscored = "A score leaves out its unscored cases, and a difference those unscored on either side."
        blocks.append(Paragraph(unscored))
    return Section("Candidates", [*blocks, *_traits(analysis), *map(Paragraph, analysis.sweep.notes)])


def other_sets(analysis: Analysis) -> Section:
    """Each candidate's level and change on the sets that do not rank."""
    held = {one.name: one.held_on for one in analysis.sweep.candidates}
    rows = [
        {
            "set": each.sweep.set_name,
            "name": read.candidate.name,
            "step": read.candidate.step,
            "score": read.score,
            "versus_baseline": asdict(on_scale(gain, each.sweep)) if gain else None,
            "held": each.sweep.set_name in held.get(read.candidate.name, ()),
        }
        for each in analysis.sets[1:]
        for policy in filter(None, [each.aligned.baseline, *each.aligned.policies])
        for read in policy.reads
        for gain in [policy is not each.aligned.baseline and each.aligned.gain(read)]
    ]
    note = Column("Note", lambda row: "held" if row["held"] else "")
    columns = [evidence.text("Set", "set"), *_read_columns(rows), note]
    words = [
        f"The sweep ranks on {analysis.sweep.set_name} alone, and proposes nothing that is held on any set."
    ]
    words += [
        f"On {each.sweep.set_name}, there is no comparable read of {listed(one.name for one in unread)}."
        for each in analysis.sets[1:]
        if (unread := each.aligned.missing)
    ]
    facts = {
        "set": analysis.sweep.set_name or None,
        "wear_by_set": {
            each.sweep.set_name: asdict(each.sweep.wear) for each in analysis.sets if each.sweep.wear
        },
    }
    blocks: list[Block] = [Table("other_sets", rows, columns), Paragraph(" ".join(words))]
    return Section("Other sets", blocks if len(analysis.sets) > 1 else [], facts)


def _read_columns(rows: Sequence[Row]) -> list[Column]:
    return [
        evidence.text("Candidate", "name"),
        *([evidence.number("Step", "step", "")] if any(row["step"] for row in rows) else []),
        evidence.number("Score", "score"),
        evidence.difference_column("Minus the baseline", "versus_baseline"),
    ]


def _row(analysis: Analysis, policy: Policy, read: Read) -> Row:
    each, traits, ties = read.candidate, analysis.traits[policy], analysis.ties
    aligned = analysis.aligned
    start = policy is aligned.baseline
    same = policy if start or not aligned.is_baseline(read) else aligned.baseline
    return {
        "name": each.name,
        "kind": each.kind,
        "seed": each.seed,
        "method": each.group or None,
        "run_id": each.run_id or None,
        "step": each.step,
        "path": each.path or None,
        "score": read.score,
        "cases": read.cases,
        "unscored": len(aligned.cases.clusters) - read.cases,
        "versus_baseline": None if start else difference_row(aligned.gain(read), analysis),
        "lead_of_highest": difference_row(ties.leads.get(policy), analysis) if ties else None,
        "tied": None if start or not ties or len(aligned.policies) == 1 else policy in ties.tied,
        "same_as": same.name if same and same.first is not each else None,
        "proposed": policy is analysis.choice.proposal and each is policy.first,
        "barred": analysis.choice.barred.get(policy),
        "flagged": bool(policy.flags),
        "held": bool(each.held_on),
        "held_on": list(each.held_on),
        "ablation_of": each.ablation_of or None,
        "prompt_tokens": traits.tokens,
        "cost_per_thousand": traits.cost,
        "p95_seconds": traits.p95_seconds,
        "author": traits.author or None,
        "rating": traits.rating,
    }


def _note(row: Row, level: str, several_sets: bool) -> str:
    notes = {
        "proposed": row["proposed"],
        "baseline": row["kind"] == "baseline" != row["name"],
        "entered": row["kind"] == "entered",
        level: row["tied"],
        "behind": row["tied"] is False,
        f"same as {row['same_as']}": row["same_as"],
        "flagged": row["flagged"],
        f"held on {set_names(row['held_on'])}" if several_sets else "on hold": row["held"],
        f"{row['unscored']:,} unscored": row["unscored"],
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _traits(analysis: Analysis) -> list[Block]:
    titles = {
        "tokens": "Prompt tokens",
        "cost": "Cost of 1,000",
        "latency": "p95 latency",
        "editability": "Editability",
    }
    rows = [
        {"name": traits.name} | {axis: describe(traits, axis, analysis) for axis in titles}
        for traits in analysis.traits.values()
    ]
    axes = [axis for axis in analysis.preferences.axes if {row[axis] for row in rows} - {"", "unrated"}]
    if not axes or len(rows) == 1:
        return []
    columns = [evidence.text("Candidate", "name"), *(_figure(titles[axis], axis) for axis in axes)]
    words = [f"Ties are broken by {listed(analysis.preferences.axes, word='then')} (--axes)."]
    if "tokens" in axes and not analysis.tokens_counted:
        words.append(f"Tokens are estimated, at {BYTES_PER_TOKEN} bytes each.")
    if "cost" not in axes:
        priced = analysis.preferences.output_price is not None
        words.append("Cost needs token counts." if priced else "Cost needs --input-price and --output-price.")
    return [Table(None, rows, columns), Paragraph(" ".join(words))]


def _figure(title: str, key: str) -> Column:
    return Column(title, lambda row: row[key], "text" if key == "editability" else "number")
