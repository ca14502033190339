"""`holdlight eval` reads one checkpoint on the sets, as a run of one step, and pairs it with another read."""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich.text import Text

import holdlight
from holdlight.run import MAX_NAME_CHARACTERS
from holdlight.staging import NO_WEIGHTS, is_url, weight_files
from holdlight.v1 import events_pb2 as events
from holdlight.v1.operator_pb2 import RunStatus
from holdlight_sidecar.cli.compare import Reads, Sides, default_arguments, show_reads
from holdlight_sidecar.cli.output import print_result, progress_console
from holdlight_sidecar.cli.runs import release_event
from holdlight_sidecar.cli.settings import add_settings_arguments, read_settings, refuse_unused_settings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import reach_sidecar
from holdlight_sidecar.recording import typed
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.source import LiveSource
from holdlight_sidecar.text import listed, printable
from holdlight_sidecar.views.overview import overview
from holdlight_sidecar.views.read_model import read_scores

POLL_SECONDS = 0.5
STEP = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="the folder or URL of full weights or a LoRA adapter")
    parser.add_argument(
        "--against",
        metavar="READ",
        help="RUN[@STEP], or a file as `holdlight compare` takes it (default: the starting model)",
    )
    parser.add_argument("--name", help="of the run that the log records it as (default: eval-FOLDER)")
    parser.add_argument("--connect", metavar="ADDR", help="a running sidecar's address")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "They are for a sidecar that it starts, where none is running."
    add_settings_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings, path = read_settings(args), _checked(args.path)
    name = typed("--name", args.name or f"eval-{Path(path).name}"[:MAX_NAME_CHARACTERS], MAX_NAME_CHARACTERS)
    with (
        progress_console.status("Reaching the sidecar") as shown,
        reach_sidecar(settings, args.connect, as_before=True) as sidecar,
    ):
        source = sidecar.source
        if not sidecar.own:
            refuse_unused_settings(args, source.address)
        if source.status().engine == NO_ENGINE:
            cure = "add them to this command" if sidecar.own else "restart `holdlight serve` with them"
            raise InputError(f"the sidecar has no --model and --frozen set to read {path} with: {cure}")
        comparing = default_arguments(path, args.against or "the baseline", as_json=args.json)
        against = _against(source, args.against, comparing) if args.against else None
        with holdlight.connect(source.address, run=name) as client:
            client.checkpoint(STEP, path)
        try:
            status = _wait_until_read(source, client.id, lambda text: shown.update(Text(printable(text))))
        finally:
            _put_away(source, client.id)
        failed = {each.name: each.verdict.summary for each in status.sets if each.read.step != STEP}
        if len(failed) == len(status.sets):
            raise InputError(f"{path}: {next(iter(failed.values()))}")
        reads = read_scores(source, client.id, str(STEP))
        if against is None:
            starts = read_scores(source, client.id, "0")
            against = {key: replace(read, name="the starting model") for key, read in starts.items()}
    facts = show_reads(reads, against, comparing) | {"run": status.label, "failed": failed}
    lines = [f"{set_name} was not read. {why}" for set_name, why in failed.items()]
    print_result(args.json, facts, "", *lines, f"The log has this read as {status.label}@{STEP}.")
    return int(bool(failed))


def _checked(path: str) -> str:
    """Mistakes are found before an engine starts."""
    if is_url(path):
        return path
    if not (folder := Path(path).expanduser().resolve()).is_dir():
        raise InputError(f"{path}: no such folder; give the one that save_pretrained wrote")
    if not weight_files(folder):
        raise InputError(f"{path}: {NO_WEIGHTS}")
    return str(folder)


def _against(source: LiveSource, wanted: str, comparing: argparse.Namespace) -> Reads:
    side = Sides(comparing, lambda: source).read(wanted)
    if side.is_group:
        raise InputError(f"--against {wanted}: that is a group; name one of its runs")
    return side.seeds[0].reads


def _wait_until_read(source: LiveSource, run_id: str, show: Callable[[str], object]) -> RunStatus:
    """Until every set has a verdict on the checkpoint, which a failed read gets too."""
    while True:
        status = next((each for each in source.status().runs if each.id == run_id), None)
        if status is None:
            raise InputError(f"the sidecar at {source.address} refused the checkpoint; check HOLDLIGHT_TOKEN")
        if not (unread := [each.name for each in status.sets if each.verdict.step < STEP]):
            return status
        read = overview(source).progress
        samples = f": {read.samples:,} of {read.planned:,} samples" if read else ""
        show(f"Reading {listed(unread)}{samples}")
        time.sleep(POLL_SECONDS)


def _put_away(source: LiveSource, run_id: str) -> None:
    """Hides the run and frees its copy of the weights, which also ends a read that was interrupted."""
    with suppress(InputError):
        source.append([events.Event(run_id=run_id, run_hidden=events.RunHidden(hidden=True))])
        for status in (each for each in source.status().runs if each.id == run_id):
            if status.kept:
                source.append([release_event(status, each) for each in status.kept])
