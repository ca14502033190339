"""`holdlight runs` ends dead runs, hides runs, and frees the disk that kept checkpoints take."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from holdlight.v1 import events_pb2 as events
from holdlight.v1.operator_pb2 import KeptCheckpoint, RunStatus, StatusReply
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.cli.arguments import add_source_arguments, locate, open_source
from holdlight_sidecar.cli.output import aligned, print_json, say
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.recording import record, user
from holdlight_sidecar.runs.names import find_run
from holdlight_sidecar.source import LiveSource
from holdlight_sidecar.views.figures import life

# A trainer that was heard from this recently is probably still at work.
RECENT_SECONDS = 600
_ACTIONS = {
    "end": "mark runs whose trainers are gone as ended",
    "hide": "leave runs out of status, watch and the metrics; nothing is deleted",
    "show": "list hidden runs again",
    "disk": "list the kept checkpoints and the disk that they take",
    "free": "delete kept checkpoints, apart from those that are still needed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    parsers = {name: actions.add_parser(name, help=job, description=job) for name, job in _ACTIONS.items()}
    for name, each in parsers.items():
        count = "*" if name in ("disk", "free") else "+"
        each.add_argument(
            "runs", nargs=count, metavar="RUN", help="a name, NAME#N for its Nth launch, or an id"
        )
        add_source_arguments(each)
    end, free = parsers["end"], parsers["free"]
    end.add_argument("--finished", action="store_true", help="its training did finish, so it has a result")
    end.add_argument("--force", action="store_true", help="even if its trainer was heard from just now")
    parsers["disk"].add_argument("--json", action="store_true", help="print one JSON object")
    free.add_argument("--ended", action="store_true", help="of every run that has ended")
    free.add_argument("--step", type=int, action="append", help="only the checkpoint at this step")
    free.add_argument("--force", action="store_true", help="also those that are still needed; name the runs")


def run(args: argparse.Namespace) -> None:
    with open_source(args) as source:
        status, is_served = source.status(), isinstance(source, LiveSource)
    runs = list({each.id: each for each in (find_run(status.runs, name) for name in args.runs)}.values())
    if args.action == "end":
        _end(args, runs, is_served=is_served)
    elif args.action == "disk":
        _list_disk(status, runs or status.runs, as_json=args.json)
    elif args.action == "free":
        _free(args, status, runs, is_served=is_served)
    else:
        _set_hidden(args, runs, hidden=args.action == "hide")


def _end(args: argparse.Namespace, runs: Sequence[RunStatus], *, is_served: bool) -> None:
    for each in runs:
        silence = time.time() - each.heard_at_us / 1e6
        if each.ended and not (each.failure and args.finished):
            raise InputError(f"{each.label} has already ended")
        if is_served and not (each.ended or args.force) and silence < RECENT_SECONDS:
            raise InputError(
                f"{each.label} was heard from {silence:.0f} seconds ago and may still be training;"
                " if its trainer is gone, pass --force"
            )
    ended = events.RunEnded(by=user(), failure="" if args.finished else f"it was ended by {user()}")
    record(*locate(args), *(events.Event(run_id=each.id, step=each.step, run_ended=ended) for each in runs))
    how = "finished" if args.finished else "cut short"
    say(*(f"{each.label} is marked as {how} at step {each.step}." for each in runs))


def _set_hidden(args: argparse.Namespace, runs: Sequence[RunStatus], *, hidden: bool) -> None:
    change = events.RunHidden(hidden=hidden)
    record(*locate(args), *(events.Event(run_id=each.id, step=each.step, run_hidden=change) for each in runs))
    for each in runs:
        until = "" if each.ended else " until its trainer logs something more"
        say(f"{each.label} is hidden{until}." if hidden else f"{each.label} is shown again.")


def _list_disk(status: StatusReply, runs: Sequence[RunStatus], *, as_json: bool) -> None:
    kept = [(each, one) for each in sorted(runs, key=lambda each: -each.kept_bytes) for one in each.kept]
    files = {one.id: one for _, one in kept}.values()  # Launches of one run may share them.
    total, spare = sum(one.bytes for one in files), sum(one.bytes for one in files if not one.needed_as)
    if as_json:
        checkpoints = [
            {"run": each.label, "step": one.step, "bytes": one.bytes, "needed_as": one.needed_as or None}
            | {"path": f"{status.checkpoints}/{one.folder}"}
            for each, one in kept
        ]
        print_json({"bytes": total, "spare_bytes": spare, "checkpoints": checkpoints})
    elif kept:
        rows = [[run.label, life(run), str(one.step), decimal(one.bytes), one.needed_as] for run, one in kept]
        say(*aligned([["run", "trainer", "step", "size", "needed as"], *rows]))
        say(f"{decimal(total)} in {status.checkpoints}, of which {decimal(spare)} is spare.")
    else:
        say("No checkpoint is kept.")


def _free(
    args: argparse.Namespace, status: StatusReply, runs: Sequence[RunStatus], *, is_served: bool
) -> None:
    if bool(runs) == args.ended:
        raise InputError("either name the runs whose checkpoints to free, or pass --ended")
    if args.force and args.ended:
        raise InputError("--force deletes checkpoints that are still needed, so name each run")
    runs = runs or [each for each in status.runs if each.ended]
    chosen = [(each, one) for each in runs for one in each.kept if not args.step or one.step in args.step]
    if missing := set(args.step or ()) - {one.step for _, one in chosen}:
        raise InputError(f"no checkpoint is kept at step {min(missing)}; `holdlight runs disk` lists them")
    chosen = list({one.id: (each, one) for each, one in chosen}.values())
    freed = [(each, one) for each, one in chosen if args.force or not one.needed_as]
    if freed:
        record(*locate(args), *(release_event(each, one) for each, one in freed))
        if not is_served:  # A running sidecar deletes what its log releases.
            store = CheckpointStore(Path(status.checkpoints), ())
            for _, one in freed:
                store.remove(one.folder)
    for each, one in chosen:
        what = f"step {one.step} of {each.label} ({decimal(one.bytes)})"
        if not one.needed_as:
            say(f"Freed {what}.")
        elif args.force:
            say(f"Freed {what}, which was {one.needed_as}.")
        else:
            say(f"Kept {what}, which is {one.needed_as}; --force frees it too.")
    say(f"{decimal(sum(one.bytes for _, one in freed))} freed in all." if freed else "Nothing was freed.")


def release_event(owner: RunStatus, kept: KeptCheckpoint) -> events.Event:
    released = events.CheckpointReleased(
        checkpoint_id=kept.id, folder=kept.folder, by=user(), despite=kept.needed_as
    )
    return events.Event(run_id=owner.id, step=kept.step, checkpoint_released=released)
