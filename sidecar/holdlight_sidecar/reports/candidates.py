"""A sweep's groups and candidates side by side, never ranked, and what its cases cannot settle."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple
from itertools import zip_longest

from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.document import Block, Column, IntervalPlot, Paragraph, Row, Section, Table
from holdlight_sidecar.stats.seeds import Difference
from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.conclusion import describe, set_names, unseen_collapse
from holdlight_sidecar.sweeps.groups import Reproduction, drifting, read_noise
from holdlight_sidecar.sweeps.policies import Policy, Read, Separation, on_scale, separations
from holdlight_sidecar.sweeps.proposal import BYTES_PER_TOKEN
from holdlight_sidecar.text import counted, duration, listed, with_interval

# The JSON's names for the fields of a `SeedSpread`.
_SPREAD_KEYS = ("observed_sd", "noise_sd", "seed_sd", "seed_sd_low", "seed_sd_high")


def difference_row(difference: Difference | None, analysis: Analysis) -> Row | None:
    return None if difference is None else asdict(on_scale(difference, analysis.sweep))


def candidates(analysis: Analysis) -> Section:
    rows = [_row(analysis, policy, read) for policy in analysis.traits for read in policy.reads]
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


def uncertainty(analysis: Analysis) -> Section:
    costs = separations(analysis.ties, analysis.preferences.minutes_per_case) if analysis.ties else []
    blocks, seeds, variance = list(_separating(analysis, costs)), analysis.reproduction, None
    noise = read_noise(analysis.aligned, seeds) if seeds else None
    if seeds and (seeds.spread or noise):
        blocks.append(_spread(analysis, seeds, noise))
        variance = dict(zip_longest(_SPREAD_KEYS, astuple(seeds.spread) if seeds.spread else ()))
        variance |= zip_longest(("read_sd", "read_sd_from"), noise or ())
    blocks += (
        Paragraph(
            f"The reads of {each.name} differ by more than their cases explain. Something changed between "
            "reads, such as the model behind an endpoint, so differences of that size are not to be trusted."
        )
        for each in drifting(analysis.aligned)
    )
    return Section("Noise", blocks, {"separation": list(map(asdict, costs)), "variance": variance})


def groups(analysis: Analysis) -> Section:
    rows: list[Row] = [
        {
            "method": name or None,
            "seeds": len(each.winners),
            "distinct_seeds": len(each.searches),
            "runs": [read.candidate.name for read in each.winners],
            "mean": each.score,
            "range": [min(scores := [read.score for read in each.winners]), max(scores)],
            "reproduces": each.reproduces,
            "evidence": each.evidence,
            "mean_gain": difference_row(each.mean_gain, analysis),
            "seed_sd": each.spread.seeds if each.spread else None,
        }
        for name, each in analysis.groups.items()
    ]
    if len(rows) < 2:
        return Section("Groups", [], {"methods": rows, "group_differences": []})
    answers = {True: "yes", False: "no", None: "not enough to say" if analysis.aligned.baseline else ""}
    columns = [
        evidence.text("Group", "method"),
        evidence.number("Seeds", "distinct_seeds", ","),
        evidence.number("Mean", "mean"),
        Column("Range", lambda row: "{:.2f} to {:.2f}".format(*row["range"]), "number"),
        evidence.difference_column("Mean change", "mean_gain"),
        Column("Reproduces", lambda row: answers[row["reproduces"]]),
    ]
    pairs = len(rows) * (len(rows) - 1) // 2
    allowing = f", allowing for {pairs:,} pairs of groups" if pairs > 1 else ""
    words = [
        f"Each interval is over seeds and cases{allowing}.",
        "The seeds needed are for each group, if the difference is as large as it looks.",
        unseen_collapse(min(row["distinct_seeds"] for row in rows)),
        "Runs are told into groups by their group, their config and their names.",
    ]
    differences = [each.as_row() for each in analysis.group_comparisons]
    shown = [
        *([evidence.text("Set", "set")] if len(analysis.sets) > 1 else []),
        evidence.text("Against", "b"),
        Column("Best group minus it", _group_difference, "number"),
        Column("Finding", lambda row: "tied" if row["tied"] else "differ"),
        evidence.number("Seeds needed", "seeds_needed", ","),
    ]
    tables = [Table("methods", rows, columns), Table("group_differences", differences, shown)]
    return Section("Groups", [*tables, Paragraph(" ".join(words))])


def _group_difference(row: Row) -> str:
    return f"{row['delta']:+.3f} (one seed each)" if row["low"] is None else with_interval(row)


def ablations(analysis: Analysis) -> Section:
    rows, blocks = [], []
    for each in analysis.ablations:
        rows.append(
            {
                "candidate": each.original.name,
                "without": each.edited.name,
                "removed": list(each.edited.removed),
                "effect": difference_row(each.effect, analysis),
            }
        )
        if each.effect is None:
            continue
        lead, meaning = {
            1: ("The grader rewards the flagged text.", "Mend the grader: any search will find this again."),
            0: (
                "The grader is not seen to mind the flagged text.",
                "Nothing stops a search from keeping it.",
            ),
            -1: ("The grader penalises the flagged text.", "The search kept it all the same."),
        }[each.effect.direction]
        effect = with_interval(on_scale(each.effect, analysis.sweep))
        pair = f"{each.original.name} minus {each.edited.name}, which lacks it, is {effect}."
        blocks.append(Paragraph(f"{pair} {meaning}", lead=lead))
    return Section("Findings about the grader", blocks, {"ablations": rows})


def _separating(analysis: Analysis, costs: list[Separation]) -> Iterator[Paragraph]:
    if len(analysis.tied) < 2:
        return
    if not costs:
        yield Paragraph("They score the same, so no number of cases can be named.", lead="To break the tie:")
        return
    least, most = costs[0], costs[-1]
    reading = f" and {duration(least.reading_hours)} of reading" if least.reading_hours else ""
    words = [
        f"Telling {analysis.highest} from {least.candidate} would take about {counted(least.cases, 'case')},"
        f" where there are {len(analysis.aligned.cases.clusters):,}: {duration(least.labelling_hours)} of"
        f" labelling at {analysis.preferences.minutes_per_case:g} minutes a case{reading}."
    ]
    if most is not least:
        words.append(f"Telling it from {most.candidate} would take {most.cases:,}.")
    words.append("That is if the lead is real and as large as it looks, which the highest's seldom is.")
    yield Paragraph(" ".join(words), lead="To break the tie:")


def _spread(analysis: Analysis, seeds: Reproduction, noise: tuple[float, str] | None) -> Paragraph:
    words = []
    if spread := seeds.spread:
        words.append(
            f"The seeds' scores have a standard deviation of {spread.observed:.3f}. Equal seeds would"
            f" show {spread.noise:.3f} on these cases, which leaves {spread.seeds:.3f} to the seed"
            f" (95%: {spread.seeds_low:.3f} to {spread.seeds_high:.3f})."
        )
    known = "Sampling and the grader together move a score by {:.3f} from read to read, going by {}."
    unknown = "With one sample of each case, sampling and the grader cannot be told from the choice of cases."
    words.append(known.format(*noise) if noise else unknown)
    words.append("`holdlight noise` grades samples again, to part the grader from sampling.")
    lead = f"Spread of {seeds.group}:" if seeds.group and len(analysis.groups) > 1 else "Spread:"
    return Paragraph(" ".join(words), lead=lead)
