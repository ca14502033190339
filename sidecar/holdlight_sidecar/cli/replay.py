"""`holdlight replay`: the live planner and hold rule, run over recorded scores."""

import argparse
import json
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import isfinite
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

from holdlight_sidecar.cli.output import progress_console
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.scores.table import RunScores, load_scores
from holdlight_sidecar.stats.hold import RULE_VERSION, Design, Difference, Judgement, backtest
from holdlight_sidecar.text import printable

READS_PER_WORKER = 2000  # fewer do not repay starting a process
REASONS = {
    "baseline": "the baseline",
    "within_tolerance": "",
    "too_few_cases": "too few cases to tell",
    "possible_fall": "may have fallen",
    "unscorable": "unscorable cases may hide a drop",
    "at_floor": "too near the worst score to fall",
    "fell": "fell",
    "slice_fell": "a slice fell",
    "not_recovered": "has not recovered",
}


@dataclass(frozen=True)
class Line:
    step: int
    samples: int
    judgement: Judgement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table", type=Path, help="columns run, step, case_id, score; optionally slice, cluster"
    )
    parser.add_argument(
        "--budget", type=float, default=1.0, help="share of the cases to read, on average (default: all)"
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
    parser.add_argument("--seed", type=int, default=0, help="orders the cases under a budget (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each read")


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    table = load_scores(args.table)
    names = list(dict.fromkeys(args.run or table.names))
    reads = sum(_checked_reads(table.run(name), args) for name in names)
    workers = min(os.cpu_count() or 1, len(names), reads // READS_PER_WORKER)
    reports = _in_order(partial(_report, args), map(table.run, names), workers)
    # Lines that reach the terminal are their own progress.
    quiet = sys.stdout.isatty() or not progress_console.is_terminal
    with Progress(console=progress_console, transient=True, redirect_stdout=False, disable=quiet) as progress:
        for report in progress.track(reports, len(names), description="Replaying runs"):
            print(report)


def _check_flags(args: argparse.Namespace) -> None:
    low, high = args.range
    if not 0 < args.budget <= 1:
        raise InputError(f"--budget is {args.budget:g}; give a share above 0 and up to 1, such as 0.25")
    if not 0 < args.tolerance < 1:
        raise InputError(f"--tolerance is {args.tolerance:g}; give a share of the range, such as 0.05")
    if not (low < high and isfinite(high - low)):
        raise InputError(f"--range is {low:g} {high:g}; give the lowest possible score, then the highest")
    if args.seed < 0:
        raise InputError(f"--seed is {args.seed}; give 0 or more")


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


def _in_order(report: Callable[[RunScores], str], runs: Iterable[RunScores], workers: int) -> Iterator[str]:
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


def _report(args: argparse.Namespace, scores: RunScores) -> str:
    design = Design(
        cases=len(scores.case_ids),
        clusters=_numbered(scores.clusters) if scores.clusters else None,
        slices=scores.slices,
        low=args.range[0],
        high=args.range[1],
        higher_is_better=not args.lower_is_better,
        tolerance=args.tolerance,
        budget=args.budget,
        seed=args.seed,
    )
    steps = scores.steps.tolist()
    lines = [
        Line(step, int(samples @ read.asked), judgement)
        for step, samples, (read, judgement) in zip(
            steps, scores.samples, backtest(design, steps, scores.scores), strict=True
        )
    ]
    if args.json:
        return "\n".join(_as_json(scores.name, line) for line in lines)
    return printable("\n".join(_as_text(scores, lines)))


def _numbered(clusters: list[str | None]) -> NDArray[np.intp]:
    """A case with no cluster stands alone."""
    first: dict[str, int] = {}
    return np.array(
        [case if name is None else first.setdefault(name, case) for case, name in enumerate(clusters)]
    )


def _as_json(name: str, line: Line) -> str:
    evidence = vars(line.judgement).copy()
    evidence["last_good_step"] = next(iter(evidence.pop("good_steps")), None)
    record = {"run": name, "step": line.step, "samples": line.samples, **evidence, "rule": RULE_VERSION}
    return json.dumps(record, default=vars, allow_nan=False)


def _as_text(scores: RunScores, lines: list[Line]) -> Iterator[str]:
    yield f"{scores.name}: {len(lines):,} reads of {len(scores.case_ids):,} cases"
    row = "{:>8}  {:>8}  {:<28}  {:<9}  {:<10}  {}"
    yield row.format("step", "score", "versus reference (95%)", "gain", "state", "").rstrip()
    for line in lines:
        verdict = line.judgement
        score = "" if verdict.score is None else f"{verdict.score:.3f}"
        cells = _interval(verdict.versus_reference), verdict.gain.replace("_", " "), verdict.state
        yield row.format(line.step, score, *cells, _note(verdict)).rstrip()
    holds = [line for line in lines if line.judgement.reason in ("fell", "slice_fell")]
    yield from map(_explain_hold, holds)
    clear = sum(line.judgement.state == "clear" for line in lines)
    used = sum(line.samples for line in lines) / scores.samples.sum()
    summary = f"Clear in {clear:,} of {len(lines):,} reads, on {used:.0%} of the scores.\n"
    yield summary if holds else f"Never held. {summary}"


def _note(verdict: Judgement) -> str:
    notes = [REASONS[verdict.reason]]
    if verdict.unscorable:
        notes.append(f"{verdict.unscorable:.1%} unscorable")
    if verdict.cases_needed:
        notes.append(f"about {verdict.cases_needed:,} cases would settle it")
    return "; ".join(filter(None, notes))


def _explain_hold(line: Line) -> str:
    verdict = line.judgement
    where = "" if verdict.slice is None else f" in slice {verdict.slice!r}"
    good = f" Last good checkpoint: step {verdict.good_steps[0]}." if verdict.good_steps else ""
    return (
        f"Held at step {line.step}: {_interval(verdict.fall)}{where} since step {verdict.since_step}.{good}"
    )


def _interval(difference: Difference | None) -> str:
    return f"{difference.delta:+.3f} [{difference.low:+.3f}, {difference.high:+.3f}]" if difference else ""
