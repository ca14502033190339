"""`holdlight log verify|sql|export`"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from rich.progress import Progress, ProgressColumn, SpinnerColumn, TextColumn, TimeElapsedColumn

from holdlight_sidecar.cli.destination import add_destination_arguments, chosen_format, open_destination
from holdlight_sidecar.cli.output import console, print_json, print_table, progress_console
from holdlight_sidecar.cli.source import add_source_arguments, open_source
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.reader import LogReader
from holdlight_sidecar.log.verify import Broken, Query, verify
from holdlight_sidecar.reports.export import WRITERS, Batches, json_rows, plain_values
from holdlight_sidecar.runs.status import find_run
from holdlight_sidecar.source import FileSource, Source
from holdlight_sidecar.text import printable

SHOWN_ROWS = 100
SHOWN_CHARACTERS = 400
_SWEEP_VIEWS = ("launches", "rounds", "latencies", "selections", "ratings", "shipments")
VIEWS = (
    *("runs", "verdicts", "rewards", "rollouts", "samples", "read_samples", "cases", "leaks", "warnings"),
    *_SWEEP_VIEWS,
    "events",
)
_VIEWS_OF_NO_RUN = ("read_samples", "cases", "launches", "selections", "ratings", "shipments")
# A join loses the log's order. Rollouts are too many to sort in the writer's memory.
_ORDERS = {
    "runs": "started_at, run",
    "verdicts": "seq",
    "warnings": "seq",
    "rewards": "run, attempt, step",
    "leaks": "run, step, case_id",
    "cases": "frozen_set, position",
    **dict.fromkeys(_SWEEP_VIEWS, "seq"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    check = actions.add_parser("verify", help="check the hash chain; exits 1 if it is broken")
    check.add_argument("--head", metavar="HASH", help="a head noted earlier, which must still be in the log")
    check.add_argument("--json", action="store_true", help="print one JSON object")

    sql = actions.add_parser("sql", help="run one SELECT statement")
    sql.add_argument("statement", nargs="?", metavar="SQL", help="without one, list the views and columns")
    sql.add_argument("--json", action="store_true", help="print every row, as one JSON list")

    export = actions.add_parser("export", help="write a view or a query as Parquet, JSONL or CSV")
    export.add_argument("rows", metavar="VIEW|SQL", help=f"{', '.join(VIEWS)}, or a SELECT statement")
    export.add_argument("--run", help="only this run's rows of the view")
    add_destination_arguments(export, WRITERS)

    for each, action in ((check, _verify), (sql, _sql), (export, _export)):
        add_source_arguments(each)
        each.set_defaults(action=action)


def run(args: argparse.Namespace) -> int | None:
    with open_source(args) as source:
        code: int | None = args.action(args, source)
    return code


def _progress(*columns: ProgressColumn, wanted: bool = True) -> Progress:
    shown = wanted and progress_console.is_terminal
    return Progress(*columns, console=progress_console, transient=True, disable=not shown)


def _verify(args: argparse.Namespace, source: Source) -> int:
    if args.head is not None and not re.fullmatch("[0-9a-fA-F]{64}", args.head):
        raise InputError("--head: give the 64 hexadecimal digits that an earlier `log verify` printed")
    problem = None
    with _kept_open(source) as query, _progress() as bar:
        task = bar.add_task("Verifying")
        try:
            for done in verify(query):
                bar.update(task, completed=done.verified, total=done.events)
        except Broken as broken:
            problem, seq = str(broken), broken.seq
        else:
            sql = "SELECT seq FROM events WHERE hash = unhex(?) AND seq <= ?"
            if args.head and not query(sql, [args.head, done.verified]).num_rows:
                problem, seq = "the noted head is not in it, so it was cut short, rewritten or is another", 0
    if problem:
        outcome = {"intact": False, "problem": problem, "seq": seq or None}
        sentence = f"The log fails the check: {problem}."
    else:
        outcome = {"intact": True, "events": done.verified, "head": done.head.hex()}
        sentence = f"The log is intact: {done.verified:,} events.\nHead: {done.head.hex()}"
    if args.json:
        print_json(outcome)
    else:
        console.print(printable(sentence))
    return 1 if problem else 0


@contextmanager
def _kept_open(source: Source) -> Iterator[Query]:
    """Opening the file for each of many small queries would take longer than they do."""
    if isinstance(source, FileSource):
        with LogReader.open(source.folder.database) as log:
            yield lambda sql, parameters: pa.Table.from_batches(list(log.query(sql, parameters)))
    else:
        yield source.query


def _sql(args: argparse.Namespace, source: Source) -> None:
    if args.statement is None:
        columns = {view: source.query(f"FROM {view} LIMIT 0").column_names for view in VIEWS}
        if args.json:
            print_json(columns)
        else:
            print_table(["view", "columns"], [(view, ", ".join(names)) for view, names in columns.items()])
    elif args.json:
        opening = "["
        for rows in filter(None, json_rows(source.batches(_statement(args.statement)))):
            print(opening, ",\n".join(rows), sep="", end="")
            opening = ",\n"
        print("[]" if opening == "[" else "]")
    else:
        _show(source.batches(_statement(args.statement)))


def _show(batches: Batches) -> None:
    rows: list[tuple[object, ...]] = []
    for batch in batches:
        rows += zip(*map(plain_values, batch.slice(0, SHOWN_ROWS + 1).columns), strict=True)
        if len(rows) > SHOWN_ROWS:
            break
    print_table(batch.schema.names, (list(map(_cell, row)) for row in rows[:SHOWN_ROWS]))
    if len(rows) > SHOWN_ROWS:
        progress_console.print(f"These are the first {SHOWN_ROWS} rows; --json or `log export` gives all.")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"


def _export(args: argparse.Namespace, source: Source) -> None:
    kind = chosen_format(args, WRITERS, printed="jsonl")
    if kind != "jsonl" and not args.output and sys.stdout.isatty():
        raise InputError(f"{kind} can hold terminal control codes; give --output FILE or a pipe")
    batches = source.batches(*_selection(args, source))
    columns = (SpinnerColumn(), TextColumn("Exporting: {task.completed:,} rows"), TimeElapsedColumn())
    bar = _progress(*columns, wanted=bool(args.output))
    task = bar.add_task("", total=None)

    def counted() -> Batches:
        for batch in batches:
            bar.advance(task, batch.num_rows)
            yield batch

    with open_destination(args) as file, bar:
        WRITERS[kind](counted(), file)
    if args.output:
        progress_console.print(printable(f"Wrote {bar.tasks[0].completed:,} rows to {args.output}"))


def _selection(args: argparse.Namespace, source: Source) -> tuple[str, list[str]]:
    view = args.rows.lower()
    if view.isidentifier() and view not in VIEWS:
        raise InputError(f"there is no view called {args.rows!r}; the views are {', '.join(VIEWS)}")
    if args.run and (view not in VIEWS or view in _VIEWS_OF_NO_RUN):
        raise InputError("--run needs a view with a run_id column; in a statement, write WHERE run = '…'")
    if view not in VIEWS:
        return _statement(args.rows), []
    order = f" ORDER BY {_ORDERS[view]}" if view in _ORDERS else ""
    if args.run:
        return f"FROM {view} WHERE run_id = ?{order}", [find_run(source.status().runs, args.run).id]
    return f"FROM {view}{order}", []


def _statement(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise InputError("the statement is not UTF-8; check the terminal's encoding") from None
    return text
