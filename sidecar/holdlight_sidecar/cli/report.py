"""`holdlight report`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from holdlight_sidecar.cli import arguments
from holdlight_sidecar.cli.output import console, progress_console
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.queries import records_of_kinds, sweep_names
from holdlight_sidecar.reports.document import Document
from holdlight_sidecar.reports.formats import html, json_format, markdown, terminal
from holdlight_sidecar.reports.next_step import Origin
from holdlight_sidecar.reports.run import run_report
from holdlight_sidecar.reports.sweep import logged_runs, sweep_report
from holdlight_sidecar.runs.names import find_run
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.source import Source
from holdlight_sidecar.sweeps.analysis import analyse
from holdlight_sidecar.sweeps.conclusion import inventory_of
from holdlight_sidecar.sweeps.logged import open_sweep
from holdlight_sidecar.sweeps.model import Preferences
from holdlight_sidecar.sweeps.table import load_table_sweep
from holdlight_sidecar.text import printable
from holdlight_sidecar.views.read_model import ReadModel

FORMATS = {"text": terminal, "markdown": markdown, "json": json_format, "html": html}
DEFAULT_CASES, MAX_CASES = 20, 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "run", nargs="?", metavar="RUN", help="a name, NAME#N or id (default: the latest run, or its sweep)"
    )
    subject.add_argument("--sweep", metavar="NAME", help="report on this sweep's runs")
    subject.add_argument("--scores", type=Path, metavar="TABLE", help="report on a score table's runs")
    arguments.add_source_arguments(parser)
    arguments.add_destination_arguments(parser, FORMATS)
    parser.add_argument("--json", action="store_const", dest="format", const="json", help="--format json")
    parser.add_argument(
        "--cases",
        nargs="?",
        type=int,
        const=DEFAULT_CASES,
        default=0,
        metavar="N",
        help=f"quote N changed cases of each set (N defaults to {DEFAULT_CASES}); by default none",
    )
    table = parser.add_argument_group("with --scores")
    table.add_argument(
        "--baseline",
        metavar="RUN[@STEP]",
        help="default: the run named baseline, else the first step if the runs share one",
    )
    table.add_argument("--prompts", type=Path, metavar="FILE", help="a table of each run's prompt")
    table.add_argument(
        "--runs", nargs="+", action="extend", metavar="PATTERN", help="only these: names, methods or globs"
    )
    table.add_argument("--lower-is-better", action="store_true", help="the scores are losses or errors")
    arguments.add_preference_arguments(parser)


def run(args: argparse.Namespace) -> None:
    kind = arguments.chosen_format(args, FORMATS, printed="text")
    if not 0 <= args.cases <= MAX_CASES:
        raise InputError(f"--cases takes up to {MAX_CASES:,}; `holdlight log export samples` gives them all")
    if args.scores is not None:
        document = _from_table(args)
    else:
        of_a_table = ["baseline", "prompts", "runs", "lower_is_better"]
        _refuse(args, of_a_table, "is for a table; add --scores TABLE")
        with arguments.open_source(args) as source, progress_console.status("Reading the log"):
            document = _from_log(source, args)
    if kind == "text" and not args.output and console.is_terminal:
        terminal.show(document, console)
        return
    with arguments.open_destination(args) as file:
        file.write(FORMATS[kind].render(document).encode())
    if args.output:
        progress_console.print(printable(f"Wrote {args.output}"))


def sweep_document(source: Source, name: str, where: Sequence[str], chosen: Preferences) -> Document:
    """Returns a logged sweep's report. `where` are the flags that reach `source`, for commands to paste."""
    logged = open_sweep(source, name, timelines=True)
    analysis = analyse(logged.sweep, chosen)
    winners = {each.run_id for each in analysis.sweep.candidates}
    in_order = sorted(logged.logged.runs, key=lambda run: (run.seed is None, run.seed))
    histories = [logged.model.timelines[run.id] for run in in_order]
    runs = logged_runs(source, histories, winners, analysis.aligned.missing)
    labels = {each.run.id: each.run.label for each in runs.members}
    origin = Origin(where, arguments.preference_flags(chosen), labels=labels)
    return sweep_report(analysis, inventory_of(analysis), origin, runs)


def _from_table(args: argparse.Namespace) -> Document:
    _refuse(args, ["data", "connect", "cases"], "is for a log, and --scores reads none; leave one out")
    chosen, prompts = arguments.preferences(args), args.prompts and args.prompts.expanduser()
    with progress_console.status("Reading the table"):
        sweep = load_table_sweep(
            args.scores.expanduser(),
            baseline=args.baseline,
            prompts=prompts,
            runs=args.runs or (),
            lower_is_better=args.lower_is_better,
        )
        analysis = analyse(sweep, chosen)
        inventory = inventory_of(analysis)
    where = _flags(args, ["scores", "prompts"]) + (["--lower-is-better"] if args.lower_is_better else [])
    where += ["--runs", *args.runs] if args.runs else []
    start = sweep.baseline.name if sweep.baseline and sweep.baseline.prompt is not None else "baseline"
    drafting = _flags(args, ["prompts"]) + ([] if start == "baseline" else ["--baseline", start])
    return sweep_report(analysis, inventory, Origin(where, table=True, inventory=drafting))


def _from_log(source: Source, args: argparse.Namespace) -> Document:
    chosen, name = arguments.preferences(args), args.sweep
    if name is None:
        named = ReadModel(source).state
        if not named.runs and args.run is None and (unconnected := sweep_names(source)):
            return sweep_document(source, unconnected[-1], arguments.source_flags(args), chosen)
        if not named.runs:
            raise InputError("the log has no runs yet; connect a trainer, or choose another --data folder")
        if args.run is not None:
            return run_report(source, _run_id(named, args.run), args.cases)
        once_hidden = [record.event.run_id for record in records_of_kinds(source, "run_hidden")]
        runs = list((ReadModel(source, once_hidden).state if once_hidden else named).runs.values())
        latest = next((run for run in reversed(runs) if not run.hidden), runs[-1])
        if not (name := latest.info.sweep):
            return run_report(source, latest.id, args.cases)
    if args.cases:
        raise InputError("--cases is for one run; name one, as `holdlight status` lists them")
    return sweep_document(source, name, arguments.source_flags(args), chosen)


def _flags(args: argparse.Namespace, names: Sequence[str]) -> list[str]:
    return [word for name in names if getattr(args, name) for word in (f"--{name}", str(getattr(args, name)))]


def _refuse(args: argparse.Namespace, names: Sequence[str], why: str) -> None:
    for name in names:
        if getattr(args, name):
            raise InputError(f"--{name.replace('_', '-')} {why}")


def _run_id(named: State, wanted: str) -> str:
    try:
        return find_run(named.runs.values(), wanted).id
    except InputError as error:
        if wanted in named.sweeps:
            raise InputError(f"{error}; for the sweep, pass --sweep {wanted}") from None
        raise
