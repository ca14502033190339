"""`holdlight frozen`: how a frozen set will be understood."""

import argparse
from collections import Counter
from collections.abc import Sequence

from rich.progress import track

from holdlight_sidecar.cli.flags import add_flags, from_flags
from holdlight_sidecar.cli.output import print_json, print_table, progress_console
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import batched
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.grading import (
    BUILT_IN,
    GraderPool,
    describe_ungradable,
    suggest_grader,
    ungradable,
)
from holdlight_sidecar.sets.load import load_frozen
from holdlight_sidecar.sets.options import FrozenOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="FILE", help="JSONL, JSON, CSV, TSV, Parquet or a dataset's name")
    add_flags(parser, FrozenOptions)
    parser.add_argument("--grader", help="try the answers with this built-in grader (default: inferred)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    frozen = load_frozen(args.source, from_flags(args, FrozenOptions))
    try:
        grader = args.grader or suggest_grader(frozen.cases)
    except InputError:
        grader = None
    unscorable = _ungradable(frozen.cases, grader) if grader in BUILT_IN else {}
    slices = Counter(case.slice for case in frozen.cases if case.slice is not None)
    clusters = len({case.cluster for case in frozen.cases} - {None})
    if args.json:
        print_json(
            {
                "cases": len(frozen.cases),
                "fingerprint": frozen.fingerprint,
                "rows": frozen.rows,
                "duplicates": frozen.duplicates,
                "layout": frozen.layout,
                "columns": frozen.columns,
                "slices": slices,
                "clusters": clusters,
                "grader": grader,
                "unscorable": unscorable,
                "notes": frozen.notes,
            }
        )
        return
    first = frozen.cases[0]
    prompt = first.prompt
    if not isinstance(prompt, str):
        prompt = " ".join(f"[{turn['role']}] {turn['content']}" for turn in prompt)
    lines = [
        (
            "cases",
            f"{len(frozen.cases):,} of {frozen.rows:,} rows; duplicates dropped: {frozen.duplicates:,}",
        ),
        ("fingerprint", frozen.fingerprint),
        ("read as", frozen.layout),
        *((role, f"from {name}") for role, name in frozen.columns.items()),
        ("ids", "id" not in frozen.columns and "derived from each case's content"),
        ("slices", ", ".join(f"{name} ({count})" for name, count in slices.most_common(20))),
        ("clusters", clusters),
        ("grader", grader or "not clear from the answers: name one with --grader when you serve"),
        ("unscorable", unscorable and describe_ungradable(unscorable)),
        ("first prompt", _excerpt(prompt)),
        ("first answer", _excerpt(first.answer)),
        *(("note", note) for note in frozen.notes),
    ]
    print_table(["frozen set", args.source], [line for line in lines if line[1]])


def _ungradable(cases: Sequence[Case], grader: str) -> dict[str, str]:
    batches = list(batched(cases, 500))
    shown = track(
        batches, "trying the answers", console=progress_console, transient=True, disable=len(batches) < 5
    )
    with GraderPool(grader) as graders:
        return {case_id: fault for batch in shown for case_id, fault in ungradable(batch, graders).items()}


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-75:]}"
