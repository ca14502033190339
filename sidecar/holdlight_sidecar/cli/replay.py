"""`holdlight replay`: the live planner and hold rule, run over recorded scores."""

import argparse
import json
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import isfinite
from pathlib import Path

import numpy as np

from holdlight_sidecar.cli.output import progress_bar
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.scores.table import RunScores, ScoreTable, load_score_sets
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold import (
    RULE_VERSION,
    Design,
    Difference,
    Judgement,
    Recorded,
    State,
    backtest_sets,
    run_state,
)
from holdlight_sidecar.stats.interval import number_clusters
from holdlight_sidecar.text import printable

READS_PER_WORKER = 2000  # fewer do not repay starting a process
REASONS = {
    "baseline": "the baseline",
    "within_tolerance": "",
    "too_few_cases": "too few cases to tell",
    "possible_fall": "lower, but one read of many may be by luck",
    "unscorable": "unscorable cases may hide a drop",
    "at_floor": "too near the worst score to fall",
    "fell": "fell",
    "slice_fell": "a slice fell",
    "not_recovered": "has not recovered",
}


RunSets = dict[str, RunScores]
"""One run's scores on each of its sets. Without a `set` column, the one set's name is empty."""


@dataclass(frozen=True)
class Line:
    """The run at one step."""

    step: int
    samples: dict[str, int]  # the rows read of each set at this step
    tokens: float | None  # what they took, if the table says
    latest: dict[str, tuple[int, Judgement]]  # each set's latest verdict with its step, and any pooled hold
    state: State

    @property
    def deciding(self) -> str:
        """The set that gives the run its state: a stop before a hold, and otherwise the first."""
        ranks = {name: (not each.stop, each.state != self.state) for name, (_, each) in self.latest.items()}
        return min(ranks, key=ranks.__getitem__)

    @property
    def verdict(self) -> Judgement:
        return self.latest[self.deciding][1]

    @property
    def last_good_step(self) -> int | None:
        """The best of the deciding set's good steps that is good on the other sets too."""
        common = set.intersection(*(set(each.good_steps) for _, each in self.latest.values()))
        return next((step for step in self.verdict.good_steps if step in common), None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table", type=Path, help="columns run, step, case_id, score; optionally set, slice, cluster, tokens"
    )
    parser.add_argument(
        "--budget",
        type=float,
        default=1.0,
        help="share of the tokens, or else of the rows, to read on average (default: all)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=Design.tolerance,
        help="the drop that `clear` rules out, as a share of the range (default: %(default)s)",
    )
    parser.add_argument(
        "--range", type=float, nargs=2, default=(0.0, 1.0), metavar=("LOW", "HIGH"), help="default: 0 1"
    )
    parser.add_argument("--lower-is-better", action="store_true", help="for scores such as an error rate")
    parser.add_argument("--run", action="append", metavar="NAME", help="only this run; may be repeated")
    parser.add_argument("--set", action="append", metavar="NAME", help="only this set; may be repeated")
    parser.add_argument(
        "--patience",
        type=int,
        metavar="N",
        help="stop once a hold has lasted N reads (default: on a collapse, or a fall that lasts)",
    )
    parser.add_argument(
        "--unknown-length", action="store_true", help="judge as if the trainer had not planned its reads"
    )
    parser.add_argument("--seed", type=int, default=0, help="orders the cases under a budget (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each run and step")


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    tables = _chosen_sets(args)
    runs_in = {set_name: dict.fromkeys(table.names) for set_name, table in tables.items()}
    known = list(dict.fromkeys(name for runs in runs_in.values() for name in runs))
    names = list(dict.fromkeys(args.run or known))
    if missing := [name for name in args.run or () if name not in known]:
        raise InputError(f"{args.table}: has no run {missing[0]!r}; choose from {', '.join(known[:30])}")

    def unpack(name: str) -> RunSets:
        return {set_name: table.run(name) for set_name, table in tables.items() if name in runs_in[set_name]}

    reads = sum(_checked_reads(scores, args) for name in names for scores in unpack(name).values())
    workers = min(os.cpu_count() or 1, len(names), reads // READS_PER_WORKER)
    reports = _in_order(partial(_report, args), map(unpack, names), workers)
    with progress_bar("Replaying runs", len(names), prints=True) as show:
        for report in reports:
            print(report)
            show(advance=1)


def _check_flags(args: argparse.Namespace) -> None:
    low, high = args.range
    if not 0 < args.budget <= 1:
        raise InputError(f"--budget is {args.budget:g}; give a share above 0 and up to 1, such as 0.25")
    if not 0 < args.tolerance < 1:
        raise InputError(f"--tolerance is {args.tolerance:g}; give a share of the range, such as 0.05")
    if not (low < high and isfinite(high - low)):
        raise InputError(f"--range is {low:g} {high:g}; give the lowest possible score, then the highest")
    if args.patience is not None and args.patience < 1:
        raise InputError(f"--patience is {args.patience}; give 1 to stop at the first hold, or more")
    if args.seed < 0:
        raise InputError(f"--seed is {args.seed}; give 0 or more")


def _chosen_sets(args: argparse.Namespace) -> dict[str, ScoreTable]:
    tables = load_score_sets(args.table)
    if POOLED in tables:
        raise InputError(
            f"{args.table}: the set name {POOLED!r} stands for all sets together; choose another"
        )
    if missing := [name for name in args.set or () if name not in tables]:
        cure = "add a set column" if "" in tables else f"choose from {', '.join(tables)}"
        raise InputError(f"{args.table}: has no set {missing[0]!r}; {cure}")
    return {name: tables[name] for name in args.set or tables}


def _checked_reads(scores: RunScores, args: argparse.Namespace) -> int:
    low, high = args.range
    rounding = 1e-6 * (high - low)
    outside = (scores.scores < low - rounding) | (scores.scores > high + rounding)
    if outside.any():
        read, case = np.argwhere(outside)[0]
        raise InputError(
            f"{args.table}: case {scores.case_ids[case]!r} scores {scores.scores[read, case]:g} at step "
            f"{scores.steps[read]} of run {scores.name!r}, outside {low:g} to {high:g}; "
            "declare the lowest and highest possible scores with --range LOW HIGH"
        )
    return len(scores.steps)


def _in_order(report: Callable[[RunSets], str], runs: Iterable[RunSets], workers: int) -> Iterator[str]:
    if workers < 2:
        yield from map(report, runs)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        # Only a few runs are unpacked at a time, which `pool.map` would not respect.
        pending: deque[Future[str]] = deque()
        for scores in runs:
            pending.append(pool.submit(report, scores))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _report(args: argparse.Namespace, sets: RunSets) -> str:
    name, lines = next(iter(sets.values())).name, list(_lines(args, sets))
    if args.json:
        return "\n".join(_as_json(name, line, list(sets)) for line in lines)
    return printable("\n".join(_as_text(name, sets, lines)))


def _lines(args: argparse.Namespace, sets: RunSets) -> Iterator[Line]:
    places = {name: count() for name in sets}
    latest: dict[str, tuple[int, Judgement]] = {}
    for step, found in backtest_sets({name: _recorded(args, scores) for name, scores in sets.items()}):
        latest |= {name: (step, verdict) for name, (_, verdict) in found.items()}
        if POOLED in latest and latest[POOLED][1].state != "hold":
            del latest[POOLED]
        reads = {name: found[name][0] for name in sets if name in found}
        samples = {
            name: int(sets[name].samples[next(places[name])] @ each.sampled) for name, each in reads.items()
        }
        spent = [float(each.tokens @ each.sampled) for each in reads.values() if each.tokens is not None]
        ordered = {name: latest[name] for name in [*sets, POOLED] if name in latest}
        state = run_state(verdict.state for _, verdict in latest.values())
        yield Line(step, samples, sum(spent) if spent else None, ordered, state)


def _recorded(args: argparse.Namespace, scores: RunScores) -> Recorded:
    design = Design(
        cases=len(scores.case_ids),
        clusters=number_clusters(scores.clusters) if scores.clusters else None,
        slices=scores.slices,
        low=args.range[0],
        high=args.range[1],
        higher_is_better=not args.lower_is_better,
        tolerance=args.tolerance,
        budget=args.budget,
        seed=args.seed,
        planned_reads=None if args.unknown_length else len(scores.steps),
        patience=args.patience,
    )
    return Recorded(design, scores.steps.tolist(), scores.scores, scores.samples > 0, scores.tokens)


def _as_json(name: str, line: Line, sets: list[str]) -> str:
    record = {"run": name, "step": line.step, "samples": sum(line.samples.values()), **_fields(line.verdict)}
    record |= {"last_good_step": line.last_good_step, "rule": RULE_VERSION}
    if line.tokens is not None:
        record["tokens"] = round(line.tokens)
    if sets != [""]:
        first = next(iter(line.latest.values()))[1]
        record |= {"set": line.deciding, "score": first.score, "score_interval": first.score_interval}
        record["sets"] = {
            each: {"step": step, "samples": line.samples.get(each, 0), **_fields(verdict)}
            for each, (step, verdict) in line.latest.items()
            if each != POOLED
        }
    return json.dumps(record, default=vars, allow_nan=False)


def _fields(verdict: Judgement) -> dict[str, object]:
    return {key: value for key, value in vars(verdict).items() if key != "good_steps"}


def _as_text(name: str, sets: RunSets, lines: list[Line]) -> Iterator[str]:
    sizes = ", ".join(f"{len(each.case_ids):,} cases{_in(set_name)}" for set_name, each in sets.items())
    yield f"{name}: {len(lines):,} reads of {sizes}"
    width = 0 if "" in sets else max(3, *map(len, sets)) + 2
    row = f"{{:>8}}  {{:<{width or ''}}}{{:>8}}  {{:<28}}  {{:<9}}  {{:<10}}  {{}}"
    heads = "score", "versus reference (95%)", "gain", "state", ""
    yield row.format("step", "set" if width else "", *heads).rstrip()
    events, stopped = [], False
    for line in lines:
        for set_name, (step, verdict) in line.latest.items():
            if step != line.step:
                continue
            score = "" if verdict.score is None else f"{verdict.score:.3f}"
            cells = _interval(verdict.versus_reference), verdict.gain.replace("_", " "), verdict.state
            yield row.format(step, set_name, score, *cells, _note(verdict)).rstrip()
            if verdict.reason in ("fell", "slice_fell"):
                events.append(_explain_hold(line, set_name))
        if line.verdict.stop and not stopped:
            events.append(f"Told to stop at step {line.step}.")
        stopped |= line.verdict.stop
    yield from events
    clear = sum(line.state == "clear" for line in lines)
    used = sum(sum(line.samples.values()) for line in lines) / sum(s.samples.sum() for s in sets.values())
    summary = f"Clear in {clear:,} of {len(lines):,} reads, on {used:.0%} of the scores"
    if every_token := sum(each.tokens.sum() for each in sets.values() if each.tokens is not None):
        summary += f" and {sum(line.tokens or 0 for line in lines) / every_token:.0%} of the tokens"
    summary += ".\n"
    yield summary if events else f"Never held. {summary}"


def _note(verdict: Judgement) -> str:
    notes = [REASONS[verdict.reason]]
    if verdict.stop:
        notes.append("stop")
    if verdict.reads_until_stop:
        notes.append(f"a stop if it stays down for {verdict.reads_until_stop} more")
    if verdict.climbing_back and not verdict.stop:
        notes.append("climbing back")
    elif verdict.trend and verdict.state != "hold":
        notes.append(f"{verdict.trend} since step {verdict.trend_since_step}")
    if verdict.unscorable:
        notes.append(f"{verdict.unscorable:.1%} unscorable")
    if verdict.cases_needed:
        notes.append(f"about {verdict.cases_needed:,} cases would settle it")
    if verdict.gain_pending:
        notes.append("above the baseline, but one read of many may be by luck")
    return "; ".join(filter(None, notes))


def _explain_hold(line: Line, set_name: str) -> str:
    verdict = line.latest[set_name][1]
    where = _in(set_name) + ("" if verdict.slice is None else f" in slice {verdict.slice!r}")
    good = "" if line.last_good_step is None else f" Last good checkpoint: step {line.last_good_step}."
    return (
        f"Held at step {line.step}: {_interval(verdict.fall)}{where} since step {verdict.since_step}.{good}"
    )


def _in(set_name: str) -> str:
    return " in all sets together" if set_name == POOLED else f" in {set_name}" if set_name else ""


def _interval(difference: Difference | None) -> str:
    return f"{difference.delta:+z.3f} [{difference.low:+.3f}, {difference.high:+.3f}]" if difference else ""
