"""`holdlight ship` records which candidate or checkpoint ships, and who owns it."""

import argparse
import shlex
from contextlib import nullcontext
from pathlib import Path

from holdlight.run import MAX_NAME_CHARACTERS
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.cli.arguments import (
    add_preference_arguments,
    add_source_arguments,
    locate,
    open_source,
    preferences,
    source_flags,
    whole_file,
)
from holdlight_sidecar.cli.output import print_result
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.recording import record, typed
from holdlight_sidecar.sweeps.shipping import WORN, Decision, choose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "candidate",
        nargs="?",
        metavar="CANDIDATE",
        help="its name in the report, a run, or RUN@STEP, RUN@best or RUN@last-good (default: the proposal)",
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
        decision = choose(source, args.candidate, args.sweep, preferences(args), override=args.override)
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
    fields = ("sweep", "candidate", "run_id", "axis", "owner", "note", "override")
    facts = {name: getattr(shipment, name) for name in fields}
    facts |= {"flags": list(shipment.flags), "selection": decision.selection is not None}
    facts |= {"prompt": decision.prompt, "path": decision.path or None}
    lines = [f"{shipment.candidate} ships, owned by {owner} (axis: {shipment.axis}).", *decision.warnings]
    if shipment.override or shipment.flags:
        lines.append("The override is in the log.")
    if worn:
        lines.append(WORN)
    where = source_flags(args) + (["--sweep", shipment.sweep] if shipment.sweep else [])
    export = shlex.join(["holdlight", "export", shipment.candidate, "DIR", *where])
    print_result(args.json, facts, *lines, _whereabouts(decision, args.output, export))


def _whereabouts(decision: Decision, output: Path | None, export: str) -> str:
    if decision.prompt is not None and not decision.path:
        return f"Wrote {output}" if output else f"Its prompt:\n\n{decision.prompt}"
    if decision.checkpoint is None:
        only_scores = "Its trainer announced no checkpoint for it, and has the only copy."
        return "It is the starting model." if decision.is_the_start else only_scores
    if decision.path == decision.checkpoint.announced.path:
        return f"The sidecar has no copy of its weights. The trainer saved them in {decision.path}"
    return f"Its weights are kept in {decision.path}\nFor a folder that loads as it is: {export}"
