"""`holdlight enter` reads a person's prompt and adds it to a sweep's comparison."""

import argparse
import shlex
import time
from dataclasses import asdict
from pathlib import Path

from rich.text import Text

from holdlight.run import MAX_NAME_CHARACTERS
from holdlight.v1.sweeps_pb2 import Entry
from holdlight_sidecar.cli.arguments import locate
from holdlight_sidecar.cli.output import print_result, progress_console
from holdlight_sidecar.cli.settings import add_settings_arguments, read_settings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.text_file import read_text
from holdlight_sidecar.launch.sidecar import Reached, reach_sidecar
from holdlight_sidecar.recording import typed, user
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.source import open_source
from holdlight_sidecar.sweeps import entries
from holdlight_sidecar.sweeps.analysis import Analysis, analyse
from holdlight_sidecar.sweeps.logged import LoggedSweep, open_sweep
from holdlight_sidecar.sweeps.policies import on_scale
from holdlight_sidecar.text import listed, printable, with_interval
from holdlight_sidecar.views.overview import overview

POLL_SECONDS = 0.3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("file", nargs="?", type=Path, metavar="FILE", help="the prompt, as UTF-8 text")
    what.add_argument(
        "--without-flagged",
        metavar="CANDIDATE",
        help="read this candidate less its text that games the grader",
    )
    parser.add_argument("--sweep", metavar="NAME", help="default: the latest")
    parser.add_argument("--name", help="default: the file's; a name used before replaces that entry")
    parser.add_argument("--author", metavar="NAME", help="who wrote it (default: your user name)")
    parser.add_argument("--connect", metavar="ADDR", help="a running sidecar's address")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "They are for a sidecar that it starts; by default, as `sweep` last started one."
    add_settings_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    given = settings.data if "data" in settings.model_fields_set else None
    data, address = locate(argparse.Namespace(data=given, connect=args.connect))
    # Mistakes are found before an engine starts.
    with open_source(data, address) as source:
        logged = open_sweep(source, args.sweep)
        entries.check_entrant(logged, entrant := _entrant(args, logged))
    sweep = logged.sweep.name
    with (
        progress_console.status("Reaching the sidecar") as shown,
        reach_sidecar(settings, address, as_before=True) as sidecar,
    ):
        if sidecar.source.status().engine == NO_ENGINE:
            cure = "add them to this command" if sidecar.own else "restart `holdlight serve` with them"
            model = logged.state.model or "MODEL"
            raise InputError(
                f"the sidecar has no model to read the prompt with. It needs the flags that read {sweep}"
                f" (--model {shlex.quote(model)} --frozen FILE, and the same grader and sampling): {cure}"
            )
        if not entries.is_entered(logged, entrant):
            if not args.without_flagged:
                sidecar.source.append([entries.revision(logged, entrant)])
            sidecar.source.append(entries.entry_events(logged, entrant))
        while doing := _awaited(sidecar, sweep):
            shown.update(Text(printable(doing)))
            time.sleep(POLL_SECONDS)
        analysis = analyse(open_sweep(sidecar.source, sweep).sweep)
    where = ["--connect", address] if address else ["--data", str(data)]
    report = shlex.join(["holdlight", "report", "--sweep", sweep, *where])
    return _show(analysis, entrant.name, args.json, report)


def _entrant(args: argparse.Namespace, logged: LoggedSweep) -> entries.Entrant:
    author = None if args.author is None else typed("--author", args.author, MAX_NAME_CHARACTERS)
    name = typed("--name", args.name or (args.file.stem if args.file else ""), MAX_NAME_CHARACTERS)
    if args.file is None:
        return entries.without_flagged(logged, args.without_flagged, name, author)
    return entries.Entrant(
        name, read_text(args.file, "prompt"), Entry(author=user() if author is None else author)
    )


def _awaited(sidecar: Reached, name: str) -> str:
    """What the sweep is still waiting for, seeds that are training aside."""
    sweep = next(each for each in sidecar.source.status().sweeps if each.name == name)
    if reading := [each.name for each in sweep.members if each.state == "reading"]:
        read = overview(sidecar.source).progress
        return f"Reading {listed(reading)}" + (f": {read.samples:,} of {read.planned:,}" if read else "")
    training = any(each.state in ("waiting", "running") for each in sweep.members)
    return "" if sweep.settled or training else "Timing requests"


def _show(analysis: Analysis, name: str, as_json: bool, report: str) -> int:
    sweep, entered = analysis.sweep, analysis.policy(name)
    if entered is None:
        why = next(each.reason for each in analysis.aligned.missing if each.name == name)
        progress_console.print(printable(f"holdlight: {name} has no read: {why}"), soft_wrap=True)
        return 1
    score = next(read.score for read in entered.reads if read.candidate.name == name)
    gain = (merit := analysis.aligned.gain(entered)) and on_scale(merit, sweep)
    ablation = next((each for each in analysis.ablations if each.edited.name == name), None)
    effect = on_scale(ablation.effect, sweep) if ablation and ablation.effect else None
    facts = {
        "sweep": sweep.name,
        "candidate": name,
        "score": score,
        "gain": gain and asdict(gain),
        "flagged_text_effect": effect and asdict(effect),
        "flags": [flag.span.text for flag in entered.flags],
        "tied": analysis.tied,
        "proposal": analysis.proposal,
        "axis": analysis.axis,
        "wear": sweep.wear and asdict(sweep.wear),
    }
    against = f", {with_interval(gain)} against the baseline" if gain else ""
    lines = [f"{name} scores {score:.3f}{against}."]
    if ablation and effect:
        lines.append(
            f"The flagged text changes the score of {ablation.original.name} by {with_interval(effect)}."
        )
    lines += [f"It has text that games the grader: {flag.span.text!r}" for flag in entered.flags]
    if others := [rival for rival in analysis.tied if rival != entered.name]:
        behind = f"It is measurably behind {analysis.highest}."
        lines.append(f"It is tied with {listed(others)}." if entered.name in analysis.tied else behind)
    if analysis.proposal:
        lines.append(f"The proposal is {analysis.proposal} (axis: {analysis.axis}).")
    lines += [" ".join(sweep.wear.sentences)] if sweep.wear else []
    print_result(as_json, facts, *lines, f"The whole comparison: {report}")
    return 0
