"""`holdlight compare` gives A minus B, case by case for two reads and over seeds too for two groups."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from holdlight_sidecar.cli.arguments import add_source_arguments, open_source
from holdlight_sidecar.cli.output import print_json, print_table, say
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.names import BEST, LAST_GOOD, split_checkpoint
from holdlight_sidecar.runs.track import UNNAMED_FROZEN, UNNAMED_SCORES
from holdlight_sidecar.scores.case_scores import CaseScores, SeedScores, pair
from holdlight_sidecar.scores.files import ScoreFile, locate
from holdlight_sidecar.scores.harness_logs import HarnessOptions
from holdlight_sidecar.scores.run_names import methods, picked_runs, split_seed
from holdlight_sidecar.source import Source
from holdlight_sidecar.stats.compare import RESAMPLES, Comparison, compare
from holdlight_sidecar.stats.interval import ADJUSTED
from holdlight_sidecar.text import counted, listed
from holdlight_sidecar.views.read_model import read_scores

if TYPE_CHECKING:
    from holdlight_sidecar.sweeps.groups import GroupComparison

_FILE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".eval")
_UNNAMED = {"", UNNAMED_FROZEN, UNNAMED_SCORES}


T = TypeVar("T")
Reads = dict[str, CaseScores]
Facts = dict[str, Any]


@dataclass(frozen=True)
class _Side:
    """A side is what A or B names: one read, or the seeds of a group."""

    name: str
    seeds: Sequence[SeedScores]
    is_group: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        help="RUN[@STEP] in a log, a score table as FILE[:RUN][@STEP], lm-evaluation-harness samples or "
        "an Inspect log; the step defaults to the last, and a group in place of RUN takes all its seeds",
    )
    parser.add_argument("b", metavar="B", help="what A is compared with, in the same forms")
    add_source_arguments(parser)
    parser.add_argument("--sweep", metavar="NAME", help="A and B are groups of this sweep")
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


def default_arguments(a: str, b: str, *, as_json: bool) -> argparse.Namespace:
    """The arguments of `holdlight compare A B`, for another command that compares in the same way."""
    add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args([*(["--json"] if as_json else []), "--", a, b])


def run(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        sides = Sides(args, cache(lambda: stack.enter_context(open_source(args))))
        a, b = sides.read(args.a), sides.read(args.b)
    if a.is_group or b.is_group:
        _show_groups(a, b, args)
        return
    objects = show_reads(a.seeds[0].reads, b.seeds[0].reads, args)
    if args.json:
        print_json(objects)


def show_reads(a: Reads, b: Reads, args: argparse.Namespace) -> Facts:
    """Compares two reads on each set that they share. Returns the JSON, and prints unless that is wanted."""
    sets = _common_sets(a, b, args)
    compared = {name: _compare(a, b, name if len(sets) > 1 else "", args) for name, (a, b) in sets.items()}
    for result, facts in _under_headings({} if args.json else compared):
        say(facts["conclusion"], style="bold")
        say(
            f"A  {result.mean_a:.4f}  {facts['a']['name']}", f"B  {result.mean_b:.4f}  {facts['b']['name']}\n"
        )
        print_table(["A − B", f"{result.delta:+.4f}"], _details(result, facts["a"], facts["b"]))
    return _first_and_all({name: facts for name, (_, facts) in compared.items()})


def _under_headings(by_set: dict[str, T]) -> Iterator[T]:
    for number, (name, each) in enumerate(by_set.items()):
        if len(by_set) > 1:
            say(f"\nSet {name}" if number else f"Set {name}", style="bold")
        yield each
    if len(by_set) > 1:
        say(f"\nEach interval is for its own set, with no allowance for looking at {len(by_set)}.")


def _first_and_all(by_set: dict[str, Facts]) -> Facts:
    objects = {name: each | {"set": name or None} for name, each in by_set.items()}
    return next(iter(objects.values())) | ({"sets": objects} if len(objects) > 1 else {})


class Sides:
    """This finds what A and B name. Each file is parsed once, and the log is opened only if it is needed."""

    def __init__(self, args: argparse.Namespace, log: Callable[[], Source]) -> None:
        options = HarnessOptions(args.metric, args.filter, args.cluster_field)
        self._file = cache(lambda path: ScoreFile(path, options))
        self._log, self._sweep = log, args.sweep

    def read(self, text: str) -> _Side:
        if found := locate(text):
            return self._from_file(self._file(found[0]), *found[1:])
        name, which = split_checkpoint(text)
        if Path(name.partition(":")[0]).suffix.lower() in _FILE_ENDINGS:
            raise InputError(f"{text}: no such file; check the path")
        refusal = InputError(f"{name!r} is no group of the sweep {self._sweep!r}; its report lists them")
        if self._sweep is None:
            try:
                return _Side(text, [SeedScores(text, None, read_scores(self._log(), name, which))])
            except InputError as error:
                refusal = error
        # Two single reads need none of the sweeps' code, which is slow to import.
        from holdlight_sidecar.sweeps.logged import group_scores

        if which in (BEST, LAST_GOOD):
            raise refusal
        if not (seeds := group_scores(self._log(), name, None if which is None else int(which), self._sweep)):
            raise refusal
        return _Side(text, seeds, is_group=True)

    def _from_file(self, file: ScoreFile, run: str | None, step: int | None) -> _Side:
        names = picked_runs(file.runs, run) if run and run not in file.runs else []
        if len(groups := set(methods(names).values())) > 1:
            raise InputError(
                f"the runs of {run!r} differ in more than their seed, and are never pooled;"
                f" choose {listed(sorted(groups), 10, 'or')}"
            )
        if not (run and names):
            reads = file.read(run, step)
            name = next(iter(reads.values())).name
            return _Side(name, [SeedScores(name, None, reads)])
        seeds = [SeedScores(name, split_seed(name, file.runs)[1], file.read(name, step)) for name in names]
        return _Side(run if step is None else f"{run}@{step}", seeds, is_group=True)


def _show_groups(a: _Side, b: _Side, args: argparse.Namespace) -> None:
    from holdlight_sidecar.sweeps.conclusion import group_verdict, unseen_collapse

    if not 0 < args.confidence < 1:
        raise InputError(f"--confidence is {args.confidence:g}; give a share between 0 and 1, such as 0.95")
    a, b = (replace(a, name=args.a), replace(b, name=args.b)) if a.name == b.name else (a, b)
    every = [{name: read for seed in side.seeds for name, read in seed.reads.items()} for side in (a, b)]
    for side, reads in zip((a, b), every, strict=True):
        if not reads:
            raise InputError(
                f"{side.name}: none of its runs has a result; wait, or name a step as GROUP@STEP"
            )
    sets = _common_sets(every[0], every[1], args)
    compared = {name: _compare_groups(a, b, name, args) for name in sets}
    for each, notes in _under_headings({} if args.json else compared):
        say(group_verdict(each), style="bold")
        for letter, group in (("A", each.a), ("B", each.b)):
            scores = " ".join(f"{read.score:.3f}" for read in group.winners)
            seeds = counted(len(group.searches), "seed")
            say(f"{letter}  {group.score:.4f}  {group.group}, {seeds}: {scores}")
        if found := each.difference:
            say()
            bounds = f"{found.low:+.4f} to {found.high:+.4f} (over seeds and cases)"
            rows = [(f"{100 * args.confidence:g}% interval", bounds), ("cases", f"{found.cases:,}")]
            print_table(["A − B", f"{found.delta:+.4f}"], rows)
            notes = [*notes, unseen_collapse(min(len(each.a.searches), len(each.b.searches)))]
        say(*notes)
    if args.json:
        print_json(_first_and_all({name: _group_json(*found) for name, found in compared.items()}))


def _compare_groups(
    a: _Side, b: _Side, set_name: str, args: argparse.Namespace
) -> tuple["GroupComparison", list[str]]:
    """Also returns a sentence for each thing that was left out."""
    from holdlight_sidecar.sweeps.groups import SetResults
    from holdlight_sidecar.sweeps.model import Candidate
    from holdlight_sidecar.sweeps.table import sweep_of

    reads, candidates, unread = [], [], []
    for side in (a, b):
        for seed in side.seeds:
            unnamed = (read for name, read in seed.reads.items() if name in _UNNAMED and len(seed.reads) == 1)
            if (read := seed.reads.get(set_name) or next(unnamed, None)) is None:
                unread.append(seed.name)
                continue
            reads.append(read)
            pair(reads[0], read, different_prompts=args.different_prompts)  # refuses other protocols
            candidates.append(Candidate(read.name, "seed", read.by_case, seed.seed, group=side.name))
    if twice := [name for name, count in Counter(each.name for each in candidates).items() if count > 1]:
        raise InputError(f"{twice[0]} is in both A and B; choose two groups that share no run")
    clusters = {case: cluster for read in reads for case, cluster in read.clusters.items()}
    results = SetResults.of(sweep_of(Path(f"{a.name} and {b.name}"), None, candidates, clusters))
    unread += [each.name for each in results.aligned.missing]
    if (compared := results.compare(a.name, b.name, 1 - args.confidence)) is None:
        raise InputError(f"too few cases are scored in {listed(unread)}; both sides need the same cases")
    left_out = [f"Left out, with no result to compare: {listed(unread)}."] if unread else []
    return compared, [*results.sweep.notes, *left_out]


def _group_json(compared: "GroupComparison", notes: list[str]) -> Facts:
    """The keys are those of two single reads, as far as they apply."""
    from holdlight_sidecar.sweeps.conclusion import group_verdict

    row = compared.as_row()
    for old, new in (("cases", "n"), ("low", "ci_low"), ("high", "ci_high")):
        row[new] = row.pop(old)
    for key, group in (("a", compared.a), ("b", compared.b)):
        row[key] = {"name": group.group, "runs": {read.candidate.name: read.score for read in group.winners}}
    row |= {"cases_needed": None, "fragility": None}
    return row | {"resolved": not compared.tied, "conclusion": group_verdict(compared), "notes": notes}


def _common_sets(a: Reads, b: Reads, args: argparse.Namespace) -> dict[str, tuple[CaseScores, CaseScores]]:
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


def _compare(
    a: CaseScores, b: CaseScores, set_name: str, args: argparse.Namespace
) -> tuple[Comparison, Facts]:
    prefix = f"set {set_name}: " if set_name else ""
    settings = {"confidence": args.confidence, "resamples": args.resamples, "seed": args.seed}
    try:
        pairs = pair(a, b, different_prompts=args.different_prompts)
        prefix += f"{a.name} against {b.name}: "
        result = compare(pairs.a, pairs.b, clusters=pairs.clusters, **settings)
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None
    sides = {"a": _side(a, pairs.a, pairs.only_a), "b": _side(b, pairs.b, pairs.only_b)}
    return result, asdict(result) | sides | {"conclusion": _conclusion(result)}


def _side(read: CaseScores, paired: list[float], unmatched: list[str]) -> Facts:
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


def _details(result: Comparison, a: Facts, b: Facts) -> Iterator[tuple[str, str]]:
    why = ", as too few cases differ for a bootstrap" if result.method == ADJUSTED else ""
    bounds = f"{result.ci_low:+.4f} to {result.ci_high:+.4f} ({result.method}{why})"
    yield f"{100 * result.confidence:g}% interval", bounds
    clusters = f" in {result.clusters:,} clusters" if result.clusters else ""
    yield "cases", f"{result.n:,}{clusters}: A higher on {result.better:,}, lower on {result.worse:,}"
    yield "sd", f"{result.sd:.4f}"
    if result.fragility is None:
        yield "fragility", "no relabelling of so few cases could show a difference"
    else:
        yield "fragility", f"relabelling {result.fragility:,} of them could change this conclusion"
    if result.cases_needed and not result.resolved:
        yield "cases needed", f"{result.cases_needed:,} to resolve a true difference of this size"
    for side, ids in (("A", a["unmatched"]), ("B", b["unmatched"])):
        if ids:
            more = ", ..." if len(ids) > 5 else ""
            yield f"only in {side}", f"{len(ids):,}, left out: {', '.join(ids[:5])}{more}"
    if a["unscorable"] or b["unscorable"]:
        yield "unscorable", f"{a['unscorable']:,} in A and {b['unscorable']:,} in B, left out"
    for key, title, form in (
        ("truncated", "truncated", ".1%"),
        ("no_answer", "no answer found", ".1%"),
        ("tokens", "mean tokens", ".1f"),
    ):
        if key in a and key in b:
            yield title, f"{a[key]:{form}} in A, {b[key]:{form}} in B"
