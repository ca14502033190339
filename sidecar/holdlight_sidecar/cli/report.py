"""`holdlight report`"""

import argparse

from holdlight.v1.operator_pb2 import RunStatus
from holdlight_sidecar.cli.destination import add_destination_arguments, chosen_format, open_destination
from holdlight_sidecar.cli.output import console, progress_console
from holdlight_sidecar.cli.source import add_source_arguments, open_source
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.reports.document import Document
from holdlight_sidecar.reports.formats import html, json_format, markdown, terminal
from holdlight_sidecar.reports.run import run_report
from holdlight_sidecar.reports.sweep import sweep_report
from holdlight_sidecar.runs.status import find_run
from holdlight_sidecar.source import Source
from holdlight_sidecar.text import printable
from holdlight_sidecar.views.overview import Overview, overview

FORMATS = {"text": terminal, "markdown": markdown, "json": json_format, "html": html}
DEFAULT_CASES, MAX_CASES = 20, 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "run", nargs="?", metavar="RUN", help="a name, NAME#N or id (default: the latest run, or its sweep)"
    )
    subject.add_argument("--sweep", metavar="NAME", help="report on this sweep's runs")
    add_source_arguments(parser)
    add_destination_arguments(parser, FORMATS)
    parser.add_argument("--json", action="store_const", dest="format", const="json", help="--format json")
    parser.add_argument(
        "--cases",
        nargs="?",
        type=int,
        const=DEFAULT_CASES,
        default=0,
        metavar="N",
        help=f"quote N changed frozen cases of a run (N defaults to {DEFAULT_CASES}); by default none",
    )


def run(args: argparse.Namespace) -> None:
    kind = chosen_format(args, FORMATS, printed="text")
    if not 0 <= args.cases <= MAX_CASES:
        raise InputError(f"--cases takes up to {MAX_CASES:,}; `holdlight log export samples` gives them all")
    with open_source(args) as source, progress_console.status("Reading the log"):
        document = _document(source, args)
    if kind == "text" and not args.output:
        console.print(terminal.renderable(document), soft_wrap=False)
        return
    with open_destination(args) as file:
        file.write(FORMATS[kind].render(document).encode())
    if args.output:
        progress_console.print(printable(f"Wrote {args.output}"))


def _document(source: Source, args: argparse.Namespace) -> Document:
    seen = overview(source)
    if not seen.runs:
        raise InputError("the log has no runs yet; connect a trainer, or choose another --data folder")
    latest, sweeps = list(seen.runs.values())[-1], seen.sweeps()
    if args.run is not None:
        return run_report(source, seen.runs[_run_id(seen, args.run)], args.cases)
    if args.sweep is None and not latest.info.sweep:
        return run_report(source, latest, args.cases)
    name = latest.info.sweep if args.sweep is None else args.sweep
    if name not in sweeps:
        known = ", ".join(list(sweeps)[-10:]) or "none"
        raise InputError(f"no sweep is called {name!r}; the latest sweeps are: {known}")
    if args.cases:
        raise InputError(f"--cases is for one run; name one, such as {sweeps[name][0].label}")
    return sweep_report(source, name, sweeps[name])


def _run_id(seen: Overview, wanted: str) -> str:
    runs = [RunStatus(id=each.id, label=each.label, info=each.info) for each in seen.runs.values()]
    try:
        return find_run(runs, wanted).id
    except InputError as error:
        if wanted in seen.sweeps():
            raise InputError(f"{error}; for the sweep, pass --sweep {wanted}") from None
        raise
