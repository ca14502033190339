"""`holdlight rate` records who wrote a candidate and how easy it is to edit."""

import argparse

from holdlight.run import MAX_NAME_CHARACTERS
from holdlight.v1.events_pb2 import Event
from holdlight.v1.sweeps_pb2 import Rating
from holdlight_sidecar.cli.arguments import add_source_arguments, locate, open_source
from holdlight_sidecar.cli.output import print_result
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.recording import record, typed
from holdlight_sidecar.sweeps.logged import open_sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("candidate", metavar="CANDIDATE", help="its name in the report, or its seed")
    parser.add_argument("--sweep", metavar="NAME", help="default: the latest")
    parser.add_argument(
        "--editability", type=int, choices=range(1, 6), help="from 1 (hard to edit) to 5 (easy)"
    )
    parser.add_argument("--author", metavar="NAME", help="the person who wrote it; '' for a machine's work")
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.editability is None and args.author is None:
        raise InputError("give --editability, --author or both")
    with open_source(args) as source:
        logged = open_sweep(source, args.sweep)
        candidate = logged.candidate(args.candidate)
    rating = Rating(
        sweep=logged.sweep.name,
        candidate=candidate.name,
        run_id=candidate.run_id,
        editability=args.editability,
        author=args.author and typed("--author", args.author, MAX_NAME_CHARACTERS),
    )
    record(*locate(args), Event(candidate_rated=rating))
    editability = args.editability or candidate.rating
    author = (candidate.author if args.author is None else args.author) or None
    facts = {"sweep": rating.sweep, "candidate": candidate.name, "editability": editability, "author": author}
    rated = f"editability {editability} of 5" if editability else "editability not rated"
    summary = f"{candidate.name} in {rating.sweep}: {rated}, written by {author or 'a machine'}."
    print_result(args.json, facts, summary)
