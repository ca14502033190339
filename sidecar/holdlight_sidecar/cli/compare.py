"""`holdlight compare`: A minus B, case by case."""

import argparse
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any

from holdlight_sidecar.cli.output import console, print_json, print_table
from holdlight_sidecar.cli.source import add_source_arguments, open_source
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.scores.files import ReadsFile, locate, split_step
from holdlight_sidecar.scores.harness import HarnessOptions
from holdlight_sidecar.scores.scored import Pairs, Scored, pair
from holdlight_sidecar.stats.compare import RESAMPLES, Comparison, compare
from holdlight_sidecar.stats.interval import ADJUSTED
from holdlight_sidecar.text import printable

if TYPE_CHECKING:
    from holdlight_sidecar.source import ReadScores

_FILE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".eval")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        help="RUN[@STEP] in a log, a score table as FILE[:RUN][@STEP], lm-evaluation-harness samples or "
        "an Inspect log; the step defaults to the last",
    )
    parser.add_argument("b", metavar="B", help="what A is compared with, in the same forms")
    add_source_arguments(parser)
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
    a, b = _reads(args)
    pairs = pair(a, b, different_prompts=args.different_prompts)
    settings = {"confidence": args.confidence, "resamples": args.resamples, "seed": args.seed}
    try:
        result = compare(pairs.a, pairs.b, clusters=pairs.clusters, **settings)
    except InputError as error:
        raise InputError(f"{a.name} against {b.name}: {error}") from None
    sides = {"a": _side(a, pairs.a, pairs.only_a), "b": _side(b, pairs.b, pairs.only_b)}
    if args.json:
        print_json(asdict(result) | sides | {"conclusion": _conclusion(result)})
        return
    console.print(_conclusion(result), style="bold")
    console.print(printable(f"A  {result.mean_a:.4f}  {a.name}\nB  {result.mean_b:.4f}  {b.name}\n"))
    print_table(["A − B", f"{result.delta:+.4f}"], _details(result, pairs, sides["a"], sides["b"]))


def _reads(args: argparse.Namespace) -> list[Scored]:
    options = HarnessOptions(args.metric, args.filter, args.cluster_field)
    with ExitStack() as stack:
        file = cache(lambda path: ReadsFile(path, options))
        log = cache(lambda: stack.enter_context(open_source(args)))

        def read(text: str) -> Scored:
            if found := locate(text):
                return file(found[0]).read(*found[1:])
            run, step = split_step(text)
            if Path(run.partition(":")[0]).suffix.lower() in _FILE_ENDINGS:
                raise InputError(f"{text}: no such file; check the path")
            return _from_log(log().read_scores(run, step))

        return [read(args.a), read(args.b)]


def _from_log(read: "ReadScores") -> Scored:
    texture = {"truncated": read.truncated_share, "tokens": read.mean_tokens}
    return Scored(
        name=f"{read.run}@{read.step}",
        scores=dict(zip(read.case_ids, read.scores.tolist(), strict=True)),
        clusters=dict(zip(read.case_ids, read.clusters, strict=True)),
        protocol={"frozen set, prompts, sampling, grader, engine or score range": read.protocol},
        summary={name: value for name, value in texture.items() if value is not None},
    )


def _side(read: Scored, paired: list[float], unmatched: list[str]) -> dict[str, Any]:
    unscorable = sum(map(isnan, paired))
    return {"name": read.name, "unmatched": unmatched, "unscorable": unscorable, **read.summary}


def _conclusion(result: Comparison) -> str:
    if not result.resolved:
        return "No measured difference: these cases cannot tell A from B."
    return f"A measured difference: A scores {'higher' if result.ci_low > 0 else 'lower'} than B."


def _details(result: Comparison, pairs: Pairs, a: dict[str, Any], b: dict[str, Any]) -> list[tuple[str, str]]:
    method = result.method + ", as too few cases differ for a bootstrap" * (result.method == ADJUSTED)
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
            lines.append(
                (f"only in {side}", f"{len(ids):,}, left out: {', '.join(ids[:5])}{', ...' * (len(ids) > 5)}")
            )
    if a["unscorable"] or b["unscorable"]:
        lines.append(("unscorable", f"{a['unscorable']:,} in A and {b['unscorable']:,} in B, left out"))
    for key, title, form in (("truncated", "truncated", ".1%"), ("tokens", "mean tokens", ".1f")):
        if key in a and key in b:
            lines.append((title, f"{a[key]:{form}} in A, {b[key]:{form}} in B"))
    return lines
