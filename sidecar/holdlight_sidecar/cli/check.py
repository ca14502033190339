"""`holdlight check`: try the model, the frozen set and the grader before a long run."""

import argparse
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError
from rich.table import Table
from rich.text import Text

from holdlight_sidecar.cli.output import console, print_json, progress_console
from holdlight_sidecar.cli.settings import add_settings_arguments, read_settings
from holdlight_sidecar.endpoint.target import Options
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.preflight.checks import Preflight
from holdlight_sidecar.preflight.finding import Finding, Status
from holdlight_sidecar.preflight.training_data import TrainerFormat, TrainingData
from holdlight_sidecar.text import printable

PROGRESS_SECONDS = 10
QUOTED_CHARACTERS = 1200
_STYLES: dict[Status, str] = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", action="append", default=[], metavar="FILE", help="the trainer's data; repeatable")
    add("--train-column", metavar="NAME", help="its prompts, where the name is not a usual one")
    add("--train-split", default="train", metavar="NAME", help="of a Hugging Face dataset (default: train)")
    add("--trainer-template", metavar="PATH", help="the trainer's tokenizer (a folder or name) or Jinja file")
    add(
        "--trainer-template-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="what the trainer passes to its chat template; repeatable",
    )
    add(
        "--trainer-gpus", metavar="0,1,2", help="the trainer's GPUs (default: CUDA_VISIBLE_DEVICES, else all)"
    )
    add(
        "--answer-format",
        default="{answer}",
        metavar="TEXT",
        help="a right completion, for a grader that wants more than the answer: '<answer>{answer}</answer>'",
    )
    add("--sample", type=int, default=64, metavar="N", help="most cases to try the model on (default: 64)")
    add("--json", action="store_true", help="print one JSON object")
    add_settings_arguments(parser)


def run(args: argparse.Namespace) -> int:
    findings = []
    for finding in _preflight(args).findings(_progress()):
        findings.append(finding)
        if not args.json:
            console.print(_laid_out(finding), soft_wrap=False)
    counts = Counter(finding.status for finding in findings)
    if args.json:
        print_json({"ok": not counts["failed"], "checks": list(map(asdict, findings))})
    else:
        console.print("\n" + ", ".join(f"{counts[status]} {status}" for status in _STYLES if counts[status]))
    return int(bool(counts["failed"]))


def _preflight(args: argparse.Namespace) -> Preflight:
    settings = read_settings(args)
    if args.sample < 2:
        raise InputError(f"--sample {args.sample}: give at least 2")
    if "{answer}" not in args.answer_format:
        raise InputError("--answer-format: put {answer} where the answer goes")
    try:
        options = TypeAdapter(Options).validate_python(args.trainer_template_option)
    except ValidationError:
        raise InputError("--trainer-template-option takes KEY=VALUE") from None
    training = [TrainingData(source, args.train_column, args.train_split) for source in args.train]
    prompts = [each.first_prompt() for each in training]
    trainer = TrainerFormat(args.trainer_template, options, next(filter(None, prompts), None))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") if args.trainer_gpus is None else args.trainer_gpus
    return Preflight(settings, args.sample, args.answer_format, training, trainer, gpus)


def _progress() -> Callable[[str, str], None]:
    """Lines, since a live display would take the findings from stdout."""
    said = ("", 0.0)

    def doing(stage: str, count: str) -> None:
        nonlocal said
        if stage != said[0] or time.monotonic() - said[1] > PROGRESS_SECONDS:
            said = stage, time.monotonic()
            progress_console.print(f"{stage}... {count}".strip(), style="dim")

    return doing


def _laid_out(finding: Finding) -> Table:
    text = Text(printable(finding.summary))
    for title, quoted in finding.shown.items():
        if len(quoted) > QUOTED_CHARACTERS:
            quoted = f"{quoted[: QUOTED_CHARACTERS // 2]} [...] {quoted[-QUOTED_CHARACTERS // 2 :]}"
        text.append(f"\n{title}:", "dim")
        text.append("".join(f"\n│ {line}" for line in printable(quoted).split("\n")))
    if finding.cure:
        text.append("\nCure: ", "bold").append(printable(finding.cure))
    row = Table.grid(padding=(0, 1))
    row.add_column(width=7, style=_STYLES[finding.status])
    row.add_column(width=10, style="bold")
    row.add_column(overflow="fold")
    row.add_row(finding.status, finding.check, text)
    return row
