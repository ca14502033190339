"""`holdlight status`"""

import argparse
from collections import Counter
from dataclasses import asdict
from typing import Any

from holdlight.v1.operator_pb2 import RunStatus, SweepStatus
from holdlight.verdict import Verdict
from holdlight_sidecar.cli.output import console, print_json, print_table
from holdlight_sidecar.cli.source import add_source_arguments, open_source
from holdlight_sidecar.source import LiveSource
from holdlight_sidecar.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    with open_source(args) as source:
        status = source.status()
        address = source.address if isinstance(source, LiveSource) else None
    runs = list(map(_describe, status.runs))
    if args.json:
        about = {"engine": status.engine, "model": status.model or None, "address": address}
        print_json(about | {"runs": runs, "sweeps": list(map(_describe_sweep, status.sweeps))})
        return
    sidecar = f"running at {address}" if address else "not running"
    console.print(printable(f"Sidecar {sidecar}; engine: {status.engine} {status.model}".rstrip()))
    if not runs:
        console.print("No runs yet.")
    else:
        header = ["run", "state", "step", "read at", "score", "gain", "rollouts", "reads", ""]
        print_table(header, map(_row, runs))
    for each in runs:
        console.print(printable(f"\n{each['label']}: {each['verdict']['summary']}"))
        if each["state"] == "hold" and (path := each["verdict"]["last_good_path"]):
            console.print(printable(f"It is kept in {path}"))
    for sweep in status.sweeps:
        console.print(printable("\n".join(["", *_sweep_lines(sweep)])))


def _sweep_lines(sweep: SweepStatus) -> list[str]:
    counts = ", ".join(f"{count} {state}" for state, count in Counter(m.state for m in sweep.members).items())
    failed = [f"{each.name} failed: {each.reason}." for each in sweep.members if each.state == "failed"]
    return [f"Sweep {sweep.name}: {counts or 'no seeds'}.", *failed, *sweep.duplicates]


def _describe_sweep(sweep: SweepStatus) -> dict[str, Any]:
    members = [
        {
            "name": each.name,
            "seed": each.seed if each.HasField("seed") else None,
            "entered": each.entered,
            "run_id": each.run_id or None,
            "state": each.state,
            "reason": each.reason or None,
        }
        for each in sweep.members
    ]
    return {
        "sweep": sweep.name,
        "members": members,
        "duplicates": list(sweep.duplicates),
        "settled": sweep.settled,
    }


def _describe(status: RunStatus) -> dict[str, Any]:
    verdict = asdict(Verdict.from_wire(status.verdict))
    del verdict["stale"]
    if not status.verdict.attempt:
        verdict["step"] = None
    counts = (
        "step",
        "attempt",
        "ended",
        "rollouts",
        "dropped_rollouts",
        "reads",
        "skipped_reads",
        "failed_reads",
    )
    return {
        "run": status.info.name,
        "label": status.label,
        "id": status.id,
        "seed": status.info.seed if status.info.HasField("seed") else None,
        "sweep": status.info.sweep or None,
        "state": verdict["state"],
        **{name: getattr(status, name) for name in counts},
        "verdict": verdict,
    }


def _row(run: dict[str, Any]) -> list[object]:
    verdict = run["verdict"]
    losses = {"skipped": "skipped_reads", "failed": "failed_reads", "rollouts dropped": "dropped_rollouts"}
    notes = [f"{run[key]:,} {what}" for what, key in losses.items() if run[key]] + ["ended"] * run["ended"]
    return [
        run["label"],
        run["state"],
        run["step"],
        "" if verdict["step"] is None else verdict["step"],
        "" if verdict["score"] is None else f"{verdict['score']:.3f}",
        verdict["gain"].replace("_", " ") if verdict["versus_baseline"] else "",
        f"{run['rollouts']:,}",
        run["reads"],
        ", ".join(notes),
    ]
