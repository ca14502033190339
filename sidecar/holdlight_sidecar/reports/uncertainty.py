"""What a sweep's cases cannot settle, and where its spread comes from."""

from collections.abc import Iterator
from dataclasses import asdict

from holdlight_sidecar.reports import evidence
from holdlight_sidecar.reports.candidates import difference_row
from holdlight_sidecar.reports.document import Block, Column, Paragraph, Row, Section, Table
from holdlight_sidecar.sweeps.analysis import Analysis
from holdlight_sidecar.sweeps.conclusion import unseen_collapse
from holdlight_sidecar.sweeps.groups import Variance, drifting, split_variance
from holdlight_sidecar.sweeps.policies import Separation, on_scale, separations
from holdlight_sidecar.text import counted, duration, with_interval


def uncertainty(analysis: Analysis) -> Section:
    costs = separations(analysis.ties, analysis.preferences.minutes_per_case) if analysis.ties else []
    variance = split_variance(analysis.aligned, analysis.reproduction) if analysis.reproduction else None
    blocks: list[Block] = [
        *_separating(analysis, costs),
        *([_spread(analysis, variance)] if variance else []),
    ]
    blocks += (
        Paragraph(
            f"The reads of {each.name} differ by more than their cases explain. Something changed between "
            "reads, such as the model behind an endpoint, so differences of that size are not to be trusted."
        )
        for each in drifting(analysis.aligned)
    )
    facts = {"separation": list(map(asdict, costs)), "variance": variance and asdict(variance)}
    return Section("Noise", blocks, facts)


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


def _spread(analysis: Analysis, variance: Variance) -> Paragraph:
    method = next(name for name, each in analysis.groups.items() if each is analysis.reproduction)
    words = []
    if variance.observed_sd is not None:
        words.append(
            f"The seeds' scores have a standard deviation of {variance.observed_sd:.3f}. Equal seeds would"
            f" show {variance.noise_sd:.3f} on these cases, which leaves {variance.seed_sd:.3f} to the seed"
            f" (95%: {variance.seed_sd_low:.3f} to {variance.seed_sd_high:.3f})."
        )
    if variance.read_sd is None:
        words.append(
            "With one sample of each case, sampling and the grader cannot be told from the choice of cases."
        )
    else:
        words.append(
            f"Sampling and the grader together move a score by {variance.read_sd:.3f} from read to read,"
            f" going by {variance.read_sd_from}."
        )
    words.append("`holdlight noise` grades samples again, to part the grader from sampling.")
    return Paragraph(
        " ".join(words), lead=f"Spread of {method}:" if method and len(analysis.groups) > 1 else "Spread:"
    )
