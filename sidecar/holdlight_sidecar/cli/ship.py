"""`holdlight ship`"""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from holdlight.run import MAX_NAME_CHARACTERS
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.cli.output import console, print_json
from holdlight_sidecar.cli.preferences import add_preference_arguments, preferences
from holdlight_sidecar.cli.source import add_source_arguments, locate, open_source
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.queries import sweep_names
from holdlight_sidecar.recording import record, typed
from holdlight_sidecar.reports.whole_file import whole_file
from holdlight_sidecar.runs.members import BASELINE
from holdlight_sidecar.runs.status import find_run
from holdlight_sidecar.source import Source
from holdlight_sidecar.sweeps.logged import open_sweep
from holdlight_sidecar.sweeps.shipping import Decision, decide, decide_checkpoint
from holdlight_sidecar.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "candidate",
        nargs="?",
        metavar="CANDIDATE",
        help="its name in the report, or RUN@STEP or RUN@best for a checkpoint (default: the proposal)",
    )
    parser.add_argument("--sweep", metavar="NAME", help="default: the latest")
    parser.add_argument("--owner", required=True, metavar="NAME", help="who answers for it")
    parser.add_argument("-m", "--note", default="", help="what it does and why it ships; kept in the log")
    parser.add_argument(
        "--override", action="store_true", help="choose among tied candidates by score; this is logged"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the prompt here")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_preference_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not (owner := typed("--owner", args.owner, MAX_NAME_CHARACTERS).strip()):
        raise InputError("--owner is empty; name the person who answers for it")
    note = typed("the note", args.note)
    with open_source(args) as source:
        decision = _decide(source, args)
    shipment = decision.shipment
    shipment.owner, shipment.note = owner, note
    if args.output and decision.prompt is None:
        raise InputError(f"{shipment.candidate} is not a prompt; leave out -o, and its weights are named")
    # The file appears only once the log has the choice.
    with whole_file(args.output.expanduser(), overwrite=args.force) if args.output else nullcontext() as file:
        if file:
            file.write((decision.prompt or "").encode())
        worn = decision.selection is not None and record(*locate(args), decision.selection)
        record(*locate(args), Event(candidate_shipped=shipment))
    if args.json:
        fields = ("sweep", "candidate", "run_id", "axis", "owner", "note", "override")
        print_json(
            {name: getattr(shipment, name) for name in fields}
            | {"flags": list(shipment.flags), "selection": decision.selection is not None}
            | {"prompt": decision.prompt, "path": decision.path or decision.saved_at or None}
        )
        return
    lines = [f"{shipment.candidate} ships, owned by {owner} (axis: {shipment.axis}).", *decision.warnings]
    lines += ["The override is in the log."] * (shipment.override or bool(shipment.flags))
    lines += ["It was chosen on score, so the frozen set's ledger has one more selection."] * worn
    console.print(printable("\n".join([*lines, _whereabouts(decision, args.output)])))


def _decide(source: Source, args: argparse.Namespace) -> Decision:
    wanted, chosen = args.candidate, preferences(args)
    name, _, step = (wanted or "").rpartition("@")
    if not (name and (step == "best" or step.isdecimal())):
        return decide(open_sweep(source, args.sweep), wanted, chosen, override=args.override)
    logged = open_sweep(source, args.sweep) if args.sweep or sweep_names(source) else None
    if logged and wanted in logged.members:
        return decide(logged, wanted, chosen, override=args.override)
    member = logged.members.get(name) if logged else None
    run = member.run if member and member.run else find_run(source.status().runs, name)
    at = None if step == "best" else int(step)
    logged = open_sweep(source, run.info.sweep) if run.info.sweep else None
    # A seed's winner is a candidate under any name, and is held to its sweep's ties.
    winner = (
        next((each for each in logged.sweep.candidates if each.run_id == run.id), None) if logged else None
    )
    if logged and winner and winner.step == at:
        return decide(logged, winner.name, chosen, override=args.override)
    picked = decide_checkpoint(source, run.id, at, chosen, override=args.override)
    if logged and winner and picked.shipment.candidate == f"{run.label}@{winner.step}":
        decision = decide(logged, winner.name, chosen, override=args.override)
        return replace(decision, selection=decision.selection or picked.selection)
    return picked


def _whereabouts(decision: Decision, output: Path | None) -> str:
    if decision.prompt is not None:
        return f"Wrote {output}" if output else f"Its prompt:\n\n{decision.prompt}"
    if decision.path:
        return f"Its weights are kept in {decision.path}"
    if decision.saved_at:
        return f"The sidecar has no copy of its weights. The trainer saved them in {decision.saved_at}"
    if decision.shipment.candidate == BASELINE:
        return "It is the starting model."
    return "Its trainer announced no checkpoint for it, and has the only copy."
