"""`holdlight why`: what changed in a run's rollouts, what the reward pays for, and what it costs."""

import argparse
from dataclasses import asdict
from pathlib import Path

from rich.padding import Padding
from rich.text import Text

from holdlight_sidecar.causes.analysis import analyse, figure
from holdlight_sidecar.causes.findings import Finding, Why
from holdlight_sidecar.cli.arguments import add_source_arguments, open_source
from holdlight_sidecar.cli.output import console, print_json, progress_bar
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.follow.rollout_tables import sample_files
from holdlight_sidecar.text import BARS, bars, printable
from holdlight_sidecar.views.read_model import run_named
from holdlight_sidecar.views.why import why

SHOWN_FINDINGS = 5
_TABLE_ENDINGS = (".jsonl", ".json", ".ndjson", ".parquet", ".csv", ".tsv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        nargs="+",
        metavar="RUN|FILE",
        help="a run in a log, or tables of rollouts or a folder of them",
    )
    parser.add_argument("--run", help="which run, where a table has several")
    parser.add_argument(
        "--all", action="store_true", help=f"show every finding, not the first {SHOWN_FINDINGS}"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every finding")
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with progress_bar("Reading rollouts") as show:
        if _names_files(args):
            paths = [Path(each).expanduser() for each in args.what]
            found = analyse(sample_files(paths, args.run, lambda share: show(share, 1)))
        else:
            with open_source(args) as source:
                found = why(source, run_named(source, args.what[0]).id, source.checkpoints())
    if args.json:
        print_json(asdict(found))
    else:
        print_why(found, len(found.findings) if args.all else SHOWN_FINDINGS)


def _names_files(args: argparse.Namespace) -> bool:
    """A run can share its name with a folder, so naming a log settles it."""
    first = args.what[0]
    if args.data or args.connect:
        if len(args.what) > 1 or args.run:
            raise InputError("with --data or --connect, name one run and nothing else")
        return False
    return len(args.what) > 1 or first.lower().endswith(_TABLE_ENDINGS) or Path(first).expanduser().exists()


def print_why(found: Why, most: int) -> None:
    _say(found.summary)
    for number, finding in enumerate(found.findings[:most], 1):
        console.print()
        _print_finding(number, finding)
    if (more := len(found.findings) - most) > 0:
        _say(f"\n`holdlight why --all` shows {more} more.")
    if found.notes:
        _say("\n" + "\n".join(found.notes))
    if found.go_back:
        _say(f"\nWhere to go back to. {found.go_back.text}", "bold")


def _print_finding(number: int, finding: Finding) -> None:
    _say(f"{number}. {'Cause: ' if finding.cause else ''}{finding.text}", "bold")
    steps, levels = zip(*finding.curve, strict=True)
    low, high = min(levels), max(levels)
    scale = f"{BARS[0]} {figure(low, finding.unit)}, {BARS[-1]} {figure(high, finding.unit)}"
    _say(f"step {steps[0]} {bars(levels, low, high)} {steps[-1]}   ({scale})", indent=3)
    for each in filter(None, [finding.payment, *finding.costs]):
        _say(each.text, indent=3)
    for example in finding.examples if finding.kind not in ("reward", "reward_part", "no_signal") else ():
        reward = "" if example.reward is None else f", reward {example.reward:.3g}"
        completion = example.completion.replace("\n", "↵") or "(empty)"
        _say(f"{example.when.title()}, step {example.step}{reward}: {completion}", "dim", indent=3)


def _say(text: str, style: str = "", indent: int = 0) -> None:
    line = Text(printable(text), style)
    if console.is_terminal:
        console.print(Padding(line, (0, 0, 0, indent), expand=False), soft_wrap=False)
    else:
        console.print(" " * indent + line.plain)
