"""`holdlight grade`: mark saved completions, and show the answer that was found in each."""

import argparse
import sys
from collections import Counter
from contextlib import closing
from itertools import chain
from pathlib import Path
from statistics import fmean

from rich.progress import Progress

from holdlight_sidecar.cli.frozen import frozen_options
from holdlight_sidecar.cli.output import print_json, progress_console
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.chunk import batched
from holdlight_sidecar.sets.case import Case, Grade
from holdlight_sidecar.sets.completions import read_completions, with_answer_letters
from holdlight_sidecar.sets.graders.accepted import accepted_answers
from holdlight_sidecar.sets.grading import GraderPool, suggest_grader
from holdlight_sidecar.text import printable

_SHOWN = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a table with prompt, answer and completion")
    parser.add_argument(
        "--grader", help="exact, numeric, math, choice, regex:PATTERN or module:function; else inferred"
    )
    parser.add_argument("--grader-workers", type=int, default=2, help="grader processes (default: 2)")
    parser.add_argument(
        "--grader-timeout", type=float, default=10, help="seconds for one completion (default: 10)"
    )
    parser.add_argument("--completion-column", help="column with the text or chat messages to grade")
    for name in ("prompt", "answer", "choices"):
        parser.add_argument(f"--{name}-column", default=argparse.SUPPRESS, help="as for `holdlight frozen`")
    parser.add_argument("--choice-answers", default=argparse.SUPPRESS, help="as for `holdlight frozen`")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")


def run(args: argparse.Namespace) -> None:
    options = frozen_options(args)
    if not (1 <= args.grader_workers <= 256 and args.grader_timeout > 0):
        raise InputError("give --grader-workers from 1 to 256, and a --grader-timeout above 0")
    batches = read_completions(args.file.expanduser(), options, args.completion_column)
    first = next(batches)
    has_options = all(one.options for one in first)
    grader = args.grader or ("choice" if has_options else suggest_grader([one.case for one in first]))
    grades: list[Grade] = []
    # On a terminal the rows themselves show the progress.
    progress = Progress(
        console=progress_console, transient=True, redirect_stdout=False, disable=sys.stdout.isatty()
    )
    with (
        closing(GraderPool(grader, workers=args.grader_workers, timeout=args.grader_timeout)) as graders,
        progress,
    ):
        task = progress.add_task("grading", total=None)
        if not args.json:
            print(_line("row", "score", "expected", "found"))
        for batch in chain([first], batches):
            saved = (
                with_answer_letters(args.file, batch, options.choice_answers) if grader == "choice" else batch
            )
            for part in batched(saved, 512):
                for one, grade in zip(
                    part, graders.grade([(one.case, one.text) for one in part]), strict=True
                ):
                    _print_row(one.case, grade, as_json=args.json)
                    grades.append(grade)
                progress.update(task, description=f"graded {len(grades):,}")
    if not args.json:
        print(f"\n{printable(_summary(grades, graders.identity))}")


def _print_row(case: Case, grade: Grade, *, as_json: bool) -> None:
    if as_json:
        print_json({"row": case.id, "score": grade.score, "found": grade.answer, "fault": grade.fault})
        return
    found = grade.fault or ("(no answer)" if grade.answer == "" else grade.answer or "")
    score = "-" if grade.score is None else f"{grade.score:.4g}"
    print(_line(case.id, score, " | ".join(accepted_answers(case.answer)), found))


def _line(row: str, score: str, expected: str, found: str) -> str:
    expected, found = (printable(" ".join(text.split())) for text in (expected, found))
    expected = expected if len(expected) <= _SHOWN else f"{expected[: _SHOWN - 3]}..."
    return f"{row:<12} {score:<7} {expected:<{_SHOWN}}  {found}".rstrip()


def _summary(grades: list[Grade], identity: str) -> str:
    scores = [grade.score for grade in grades if grade.score is not None]
    lines = [
        f"{identity}: mean {fmean(scores):.4f} over {len(scores):,} rows"
        if scores
        else f"{identity}: no scores"
    ]
    if unanswered := sum(grade.answer == "" for grade in grades):
        lines.append(f"no answer found in {unanswered:,} ({unanswered / len(scores):.1%})")
    faults = Counter(grade.fault for grade in grades if grade.score is None)
    return "\n".join([*lines, *(f"{count:,} unscorable: {fault}" for fault, count in faults.most_common())])
