"""`holdlight ack`"""

import argparse

from holdlight.verdict import Verdict
from holdlight_sidecar.cli.arguments import add_source_arguments, locate
from holdlight_sidecar.cli.output import print_result
from holdlight_sidecar.recording import acknowledge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's name, NAME#N for its Nth launch, or its id")
    parser.add_argument("-m", "--note", default="", help="why the fall is accepted; kept in the log")
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    status = acknowledge(*locate(args), args.run, args.note)
    verdict = Verdict.from_wire(status.verdict)
    facts = {"run": status.label, "id": status.id, "step": verdict.step, "state": verdict.state}
    print_result(args.json, facts, f"{status.label}: {verdict.summary}")
