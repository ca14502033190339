"""`holdlight compare`: A minus B, case by case."""

import argparse
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache
from math import isnan
from pathlib import Path
from typing import Any

from holdlight_sidecar.cli.output import console, print_json, print_table
from holdlight_sidecar.cli.source import add_source_arguments, open_source
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.track import UNNAMED_FROZEN, UNNAMED_SCORES
from holdlight_sidecar.scores.case_scores import CaseScores, Pairs, pair
from holdlight_sidecar.scores.files import ScoreFile, locate, split_step
from holdlight_sidecar.scores.harness_logs import HarnessOptions
from holdlight_sidecar.stats.compare import RESAMPLES, Comparison, compare
from holdlight_sidecar.stats.interval import ADJUSTED
from holdlight_sidecar.text import printable

_FILE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".eval")
_UNNAMED = {"", UNNAMED_FROZEN, UNNAMED_SCORES}


@dataclass(frozen=True)
class _Compared:
    """This is the comparison on one set, with what is shown of each side."""

    result: Comparison
    pairs: Pairs
    a: dict[str, Any]
    b: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        return asdict(self.result) | {"a": self.a, "b": self.b, "conclusion": _conclusion(self.result)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        help="RUN[@STEP] in a log, a score table as FILE[:RUN][@STEP], lm-evaluation-harness samples or "
        "an Inspect log; the step defaults to the last",
    )
    parser.add_argument("b", metavar="B", help="what A is compared with, in the same forms")
    add_source_arguments(parser)
    parser.add_argument("--set", help="the set to compare (default: each that both have)")
    parser.add_argument("--metric", help="the metric or scorer, where a harness's file has several")
    parser.add_argument("--filter", help="the lm-evaluation-harness filter, where the file has several")
    parser.add_argument("--cluster-field", help="field of a harness's doc or metadata that groups cases")
    parser.add_argument(
        "--different-prompts", action="store_true", help="the harness's prompt is what you are comparing"
    )
    parser.add_argument(
        "--confidence", type=float, default=0.95, help="of the interval (default: %(default)s)"
    )
    parser.add_argument("--resamples", type=int, default=RESAMPLES, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the bootstrap (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    reads_a, reads_b = _reads(args)
    sets = _common_sets(reads_a, reads_b, args)
    compared = {name: _compare(a, b, name if len(sets) > 1 else "", args) for name, (a, b) in sets.items()}
    if args.json:
        objects = {name: each.as_json() | {"set": name or None} for name, each in compared.items()}
        print_json(next(iter(objects.values())) | ({"sets": objects} if len(sets) > 1 else {}))
        return
    for number, (name, each) in enumerate(compared.items()):
        if len(sets) > 1:
            console.print(printable(f"\nSet {name}" if number else f"Set {name}"), style="bold")
        result = each.result
        console.print(_conclusion(result), style="bold")
        console.print(
            printable(f"A  {result.mean_a:.4f}  {each.a['name']}\nB  {result.mean_b:.4f}  {each.b['name']}\n")
        )
        print_table(["A − B", f"{result.delta:+.4f}"], _details(result, each.pairs, each.a, each.b))
    if len(sets) > 1:
        console.print(f"\nEach interval is for its own set, with no allowance for looking at {len(sets)}.")


def _reads(args: argparse.Namespace) -> list[dict[str, CaseScores]]:
    """For A and for B, the read of each set."""
    options = HarnessOptions(args.metric, args.filter, args.cluster_field)
    with ExitStack() as stack:
        file = cache(lambda path: ScoreFile(path, options))
        log = cache(lambda: stack.enter_context(open_source(args)))

        def read(text: str) -> dict[str, CaseScores]:
            if found := locate(text):
                return file(found[0]).read(*found[1:])
            run, step = split_step(text)
            if Path(run.partition(":")[0]).suffix.lower() in _FILE_ENDINGS:
                raise InputError(f"{text}: no such file; check the path")
            return log().read_scores(run, step)

        return [read(args.a), read(args.b)]


def _common_sets(
    a: dict[str, CaseScores], b: dict[str, CaseScores], args: argparse.Namespace
) -> dict[str, tuple[CaseScores, CaseScores]]:
    """A file that names no set stands for the one that is asked for, or for the other side's only set."""
    if args.set is not None:
        for text, sets in ((args.a, a), (args.b, b)):
            if not sets.keys() & {args.set, ""}:
                raise InputError(f"{text}: has no read of set {args.set!r}; choose from {', '.join(sets)}")
        return {args.set: (a.get(args.set) or a[""], b.get(args.set) or b[""])}
    if common := {name: (a[name], b[name]) for name in a if name in b}:
        return common
    if len(a) == len(b) == 1 and any(_UNNAMED & sets.keys() for sets in (a, b)):
        [(name_a, read_a)], [(name_b, read_b)] = a.items(), b.items()
        return {name_b if name_a in _UNNAMED else name_a: (read_a, read_b)}
    if "" in a or "" in b:
        raise InputError(
            f"{args.a} and {args.b}: one names no set; choose {' or '.join(b if '' in a else a)} with --set"
        )
    raise InputError(
        f"{args.a} and {args.b} have no set in common ({', '.join(a)} against {', '.join(b)}); "
        "give a set the same name in both"
    )


def _compare(a: CaseScores, b: CaseScores, set_name: str, args: argparse.Namespace) -> _Compared:
    prefix = f"set {set_name}: " if set_name else ""
    settings = {"confidence": args.confidence, "resamples": args.resamples, "seed": args.seed}
    try:
        pairs = pair(a, b, different_prompts=args.different_prompts)
        prefix += f"{a.name} against {b.name}: "
        result = compare(pairs.a, pairs.b, clusters=pairs.clusters, **settings)
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None
    return _Compared(result, pairs, _side(a, pairs.a, pairs.only_a), _side(b, pairs.b, pairs.only_b))


def _side(read: CaseScores, paired: list[float], unmatched: list[str]) -> dict[str, Any]:
    outputs = {
        "truncated": read.share_with("finish_reason", "length"),
        "no_answer": read.share_with("found_answer", ""),
        "tokens": read.mean_of("tokens"),
    }
    side = {"name": read.name, "unmatched": unmatched, "unscorable": sum(map(isnan, paired))}
    return side | {key: value for key, value in outputs.items() if value is not None}


def _conclusion(result: Comparison) -> str:
    if not result.resolved:
        return "No measured difference: these cases cannot tell A from B."
    return f"A measured difference: A scores {'higher' if result.ci_low > 0 else 'lower'} than B."


def _details(result: Comparison, pairs: Pairs, a: dict[str, Any], b: dict[str, Any]) -> list[tuple[str, str]]:
    method = result.method + (
        ", as too few cases differ for a bootstrap" if result.method == ADJUSTED else ""
    )
    clusters = f" in {result.clusters:,} clusters" if result.clusters else ""
    lines = [
        (
            f"{100 * result.confidence:g}% interval",
            f"{result.ci_low:+.4f} to {result.ci_high:+.4f} ({method})",
        ),
        ("cases", f"{result.n:,}{clusters}: A higher on {result.better:,}, lower on {result.worse:,}"),
        ("sd", f"{result.sd:.4f}"),
    ]
    if result.fragility is None:
        lines.append(("fragility", "no relabelling of so few cases could show a difference"))
    else:
        lines.append(("fragility", f"relabelling {result.fragility:,} of them could change this conclusion"))
    if result.cases_needed and not result.resolved:
        lines.append(("cases needed", f"{result.cases_needed:,} to resolve a true difference of this size"))
    for side, ids in (("A", pairs.only_a), ("B", pairs.only_b)):
        if ids:
            more = ", ..." if len(ids) > 5 else ""
            lines.append((f"only in {side}", f"{len(ids):,}, left out: {', '.join(ids[:5])}{more}"))
    if a["unscorable"] or b["unscorable"]:
        lines.append(("unscorable", f"{a['unscorable']:,} in A and {b['unscorable']:,} in B, left out"))
    for key, title, form in (
        ("truncated", "truncated", ".1%"),
        ("no_answer", "no answer found", ".1%"),
        ("tokens", "mean tokens", ".1f"),
    ):
        if key in a and key in b:
            lines.append((title, f"{a[key]:{form}} in A, {b[key]:{form}} in B"))
    return lines
