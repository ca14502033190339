"""`holdlight grade`: mark saved completions, and show the answer that was found in each."""

import argparse
import os
from collections import Counter
from contextlib import closing
from itertools import chain
from pathlib import Path
from statistics import fmean

from holdlight_sidecar.child import ChildError
from holdlight_sidecar.cli.flags import add_flags, from_flags
from holdlight_sidecar.cli.output import print_json, progress_bar
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import batched
from holdlight_sidecar.reads.setup import start_graders
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.sets.case import Case, Grade
from holdlight_sidecar.sets.completions import read_completions, with_answer_letters
from holdlight_sidecar.sets.graders.accepted import accepted_answers
from holdlight_sidecar.sets.grading import suggest_grader
from holdlight_sidecar.sets.options import JudgeOptions
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.text import printable

_FLAGS = (
    *("grader", "grader_workers", "grader_timeout"),
    *("prompt_column", "answer_column", "choices_column", "choice_answers"),
    *JudgeOptions.model_fields,
    "plain_http_key",
)
_SHOWN = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a table with prompt, answer and completion")
    parser.add_argument("--completion-column", help="column with the text or chat messages to grade")
    add_flags(parser, Settings, _FLAGS)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")


def run(args: argparse.Namespace) -> None:
    settings = from_flags(args, Settings)
    configure_logging(as_json=False)
    batches = read_completions(args.file.expanduser(), settings, args.completion_column)
    first = next(batches)
    if not settings.grader:
        has_options = all(one.options for one in first)
        settings.grader = "choice" if has_options else suggest_grader([one.case for one in first])
    rows = chain.from_iterable(
        with_answer_letters(args.file, batch, settings.choice_answers)
        if settings.grader == "choice"
        else batch
        for batch in chain([first], batches)
    )
    grades: list[Grade] = []
    bar = progress_bar("Grading", prints=True)
    try:
        with closing(start_graders(settings, (), Path(os.devnull))) as graders, bar as show:
            if not args.json:
                print(_line("row", "score", "expected", "found"))
            for batch in batched(rows, 512):
                graded = graders.grade([(one.case, one.text) for one in batch])
                for one, grade in zip(batch, graded, strict=True):
                    _print_row(one.case, grade, as_json=args.json)
                    grades.append(grade)
                show(len(grades))
    except ChildError as error:
        raise InputError(f"the grader stopped after {len(grades):,} rows: {error}") from None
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
    mean = f"mean {fmean(scores):.4f} over {len(scores):,} rows" if scores else "no scores"
    lines = [f"{identity}: {mean}"]
    if unanswered := sum(grade.answer == "" for grade in grades):
        lines.append(f"no answer found in {unanswered:,} ({unanswered / len(scores):.1%})")
    faults = Counter(grade.fault for grade in grades if grade.score is None)
    return "\n".join([*lines, *(f"{count:,} unscorable: {fault}" for fault, count in faults.most_common())])
