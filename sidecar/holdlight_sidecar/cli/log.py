"""`holdlight log verify|sql|export|archive|recover`"""

import argparse
import json
import math
import re
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from holdlight.v1.events_pb2 import Event, Record
from holdlight.v1.operator_pb2 import DropArchivedTextRequest
from holdlight_sidecar.cli import arguments
from holdlight_sidecar.cli.output import print_json, print_result, print_table, progress_bar, progress_console
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.archive import archive_rows, drop_archived_text, plan_archive
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.reader import LogReader, LogScanner, Select
from holdlight_sidecar.log.recover import recover
from holdlight_sidecar.log.schema import Archive
from holdlight_sidecar.log.verify import has_hash, verify
from holdlight_sidecar.log.writer import LogWriter, WriteFailed
from holdlight_sidecar.recording import as_the_writer, typed
from holdlight_sidecar.reports.export import WRITERS, Batches, json_rows, plain_values
from holdlight_sidecar.runs import fold
from holdlight_sidecar.runs.names import find_run
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.source import FileSource, LiveSource, Source
from holdlight_sidecar.text import printable

SHOWN_ROWS = 100
SHOWN_PROBLEMS = 20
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
    check.add_argument(
        "--archive", type=Path, metavar="DIR", help="where archived text is now, if it was moved"
    )

    sql = actions.add_parser("sql", help="run one SELECT statement")
    sql.add_argument("statement", nargs="?", metavar="SQL", help="without one, list the views and columns")
    sql.add_argument("--json", action="store_true", help="print every row, as one JSON list")

    export = actions.add_parser("export", help="write a view or a query as Parquet, JSONL or CSV")
    export.add_argument("rows", metavar="VIEW|SQL", help=f"{', '.join(VIEWS)}, or a SELECT statement")
    export.add_argument("--run", help="only this run's rows of the view")
    arguments.add_destination_arguments(export, WRITERS)

    archive = actions.add_parser("archive", help="move the text of old rollouts to Parquet, to free the disk")
    archive.add_argument("--to", type=Path, required=True, metavar="DIR", help="the folder for the file")
    archive.add_argument(
        "--keep-hours",
        type=float,
        default=24,
        metavar="H",
        help="leave text this recent in the log (default: 24)",
    )

    salvage = actions.add_parser("recover", help="copy all that is readable in a damaged log into a new one")
    salvage.add_argument(
        "--data", type=Path, metavar="DIR", help="the damaged log's folder, which is only read"
    )
    salvage.add_argument("--to", type=Path, required=True, metavar="DIR", help="the new data folder")
    salvage.set_defaults(action=_recover, connect=None)

    for each in (check, archive, salvage):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    for each, action in ((check, _verify), (sql, _sql), (export, _export), (archive, _archive)):
        arguments.add_source_arguments(each)
        each.set_defaults(action=action)


def run(args: argparse.Namespace) -> int | None:
    with arguments.open_source(args) as source:
        code: int | None = args.action(args, source)
    return code


@contextmanager
def _kept_open(source: Source) -> Iterator[Select]:
    """Opening the file for each of many small queries would take longer than they do."""
    if isinstance(source, FileSource):
        with closing(LogScanner(source.folder.database)) as log:
            yield log.select
    else:
        yield source.batches


def _batches(
    source: Source, sql: str, parameters: Sequence[object] = (), *, scanning: bool = False
) -> Batches:
    """A user's statement runs on another thread, because Ctrl-C cannot reach one that is inside DuckDB."""
    typed("the statement", sql, limit=len(sql))
    if not isinstance(source, FileSource):
        yield from source.batches(sql, parameters)
        return
    with ThreadPoolExecutor(1) as thread, LogReader.open(source.folder.database, scanning=scanning) as log:
        query = log.query(sql, parameters)
        while (batch := thread.submit(next, query, None).result()) is not None:
            yield batch


def _verify(args: argparse.Namespace, source: Source) -> int:
    if args.head is not None and not re.fullmatch("[0-9a-fA-F]{64}", args.head):
        raise InputError("--head: give the 64 hexadecimal digits that an earlier `log verify` printed")
    with _kept_open(source) as select, progress_bar("Verifying") as show:
        archives = args.archive and args.archive.expanduser()
        found = verify(select, archives, show)
        if args.head and not found.problems and not has_hash(select, args.head, found.events):
            cut = "the noted head is not in it, so it was cut short, rewritten or is another"
            outcome = {"intact": False, "problem": cut, "seq": None, "runs": [], "problems": [cut]}
            print_result(args.json, outcome, f"The log fails the check: {cut}.")
            return 1
    if not found.problems:
        outcome = {"intact": True, "events": found.events, "head": found.head.hex()}
        print_result(
            args.json, outcome, f"The log is intact: {found.events:,} events.", f"Head: {found.head.hex()}"
        )
        return 0
    problems = list(map(str, found.problems))
    outcome = {
        "intact": False,
        "problem": problems[0],
        "seq": found.problems[0].first_seq,
        "problems": problems,
    }
    outcome["runs"] = list(dict.fromkeys(each.run for each in found.problems if each.run))
    lines = [f"  {problem}." for problem in problems[:SHOWN_PROBLEMS]]
    if len(problems) > SHOWN_PROBLEMS:
        lines.append(f"  --json lists {len(problems) - SHOWN_PROBLEMS:,} more.")
    if not all(each.of_archive for each in found.problems):
        lines.append("`holdlight log recover --to NEW_FOLDER` copies all that is intact into a new log.")
    print_result(args.json, outcome, "The log fails the check:", *lines)
    return 1


def _archive(args: argparse.Namespace, source: Source) -> None:
    if not 0 <= args.keep_hours < math.inf:
        raise InputError("--keep-hours: give a number of hours, or 0 to move all the text")
    folder = args.to.expanduser()
    with _kept_open(source) as select, progress_bar("Writing Parquet") as show:
        before_us = max(0, round((time.time() - args.keep_hours * 3600) * 1e6))
        if not (archive := plan_archive(select, folder, before_us)):
            nothing = f"The log has no rollout text from over {args.keep_hours:g} hours ago."
            print_result(args.json, {"file": None}, nothing)
            return
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}; give --to a folder you can write") from None
        show(0, archive.last_seq - archive.first_seq + 1)
        with arguments.whole_file(Path(archive.path), overwrite=True) as file:
            WRITERS["parquet"](archive_rows(select, archive, lambda: show(advance=1)), file)
    with progress_bar("Copying the log without that text"):
        size = _drop_text(source, archive)
    span = {"first_seq": archive.first_seq, "last_seq": archive.last_seq}
    lines = f"Moved the text to {archive.path}", f"The log now takes {size / 1e6:,.1f} MB."
    print_result(args.json, {"file": archive.path, **span, "log_bytes": size}, *lines)


def _drop_text(source: Source, archive: Archive) -> int:
    if isinstance(source, LiveSource):
        return source.drop_archived_text(DropArchivedTextRequest(**asdict(archive)))
    assert isinstance(source, FileSource)
    with _writing_to(source.folder), LogWriter(source.folder.database) as log:
        return drop_archived_text(log, archive)


@contextmanager
def _writing_to(folder: DataFolder) -> Iterator[None]:
    try:
        with folder.claim():
            yield
    except (WriteFailed, OSError) as error:
        raise InputError(f"{folder.path}: cannot write there ({error}); free some disk and retry") from None


def _recover(args: argparse.Namespace, source: Source) -> None:
    if not isinstance(source, FileSource):
        raise InputError("give --data the damaged log's folder, and stop its sidecar first")
    old, new = source.folder, DataFolder(args.to.expanduser())
    if not old.database.is_file():
        raise InputError(f"{old.path}: no log here; give --data the folder that `holdlight serve` used")
    if new.database.exists():
        raise InputError(f"{new.path}: it already has a log; give --to a new folder")
    state = State()

    def follows(record: Record) -> bool:
        try:
            fold.apply(state, record)
        except (LookupError, AttributeError, ValueError):  # It refers to an event that was lost.
            return False
        return True

    with _writing_to(new), progress_bar("Recovering") as show:
        kept = recover(old, new, follows, show)
    with as_the_writer(new.path) as journal:
        # The log may have lost the event that released a checkpoint, whose files are gone all the same.
        for checkpoint_id, files in state.files.items():
            if (folder := files.announced.folder) and not (new.checkpoints / folder).is_dir():
                lost = {"checkpoint_id": checkpoint_id, "lost": True}
                journal.append(Event(run_id=files.run_ids[0], checkpoint_secured=lost))
    runs = [each.label for each in state.runs.values() if each.id in kept.runs_with_gaps]
    counts = {
        "events": kept.lost_events,
        "rollouts": kept.lost_rollouts,
        "samples": kept.lost_samples,
        "frozen cases, which a sidecar stores again when it is given their file": kept.lost_cases,
    }
    losses = [f"{count:,} {name}" for name, count in counts.items() if count]
    if kept.lost_end:
        losses.append("whatever was logged after the last event copied")
    lines = [f"Copied {kept.events:,} events to {new.path}."]
    lines.append(f"Lost: {'; '.join(losses)}." if losses else "Nothing that the log lists was lost.")
    if runs:
        lines.append(f"These runs are marked as having lost history: {', '.join(runs)}.")
    lines.append(f"Start the sidecar with --data {new.path}")
    print_result(args.json, asdict(kept) | {"runs_with_gaps": runs, "data": str(new.path)}, *lines)


def _sql(args: argparse.Namespace, source: Source) -> None:
    if args.statement is None:
        columns = {view: source.query(f"FROM {view} LIMIT 0").column_names for view in VIEWS}
        if args.json:
            print_json(columns)
        else:
            print_table(["view", "columns"], [(view, ", ".join(names)) for view, names in columns.items()])
    elif args.json:
        opening = "["
        for rows in filter(None, json_rows(_batches(source, args.statement))):
            print(opening, ",\n".join(rows), sep="", end="")
            opening = ",\n"
        print("[]" if opening == "[" else "]")
    else:
        _show(_batches(source, args.statement))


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
    kind = arguments.chosen_format(args, WRITERS, printed="jsonl")
    if kind != "jsonl" and not args.output and sys.stdout.isatty():
        raise InputError(f"{kind} can hold terminal control codes; give --output FILE or a pipe")
    batches = _batches(source, *_selection(args, source), scanning=args.rows.lower() == "rollouts")
    columns = (SpinnerColumn(), TextColumn("Exporting: {task.completed:,} rows"), TimeElapsedColumn())
    is_shown = args.output and progress_console.is_terminal
    bar = Progress(*columns, console=progress_console, transient=True, disable=not is_shown)
    task = bar.add_task("", total=None)

    def counted() -> Batches:
        for batch in batches:
            bar.advance(task, batch.num_rows)
            yield batch

    with arguments.open_destination(args) as file, bar:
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
        return args.rows, []
    order = f" ORDER BY {_ORDERS[view]}" if view in _ORDERS else ""
    if args.run:
        return f"FROM {view} WHERE run_id = ?{order}", [find_run(source.status().runs, args.run).id]
    return f"FROM {view}{order}", []
