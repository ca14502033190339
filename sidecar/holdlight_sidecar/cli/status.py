"""`holdlight status` prints where each run stands, the live and held ones first."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.operator_pb2 import RunStatus, SetStatus, StatusReply, SweepStatus
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.cli.arguments import add_source_arguments, open_source
from holdlight_sidecar.cli.output import aligned, console, print_json
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.names import find_run
from holdlight_sidecar.source import LiveSource
from holdlight_sidecar.text import printable
from holdlight_sidecar.views import figures

LISTED_ENDED_RUNS = 20
_COUNTS = ("step", "attempt", "rollouts", "dropped_rollouts", "reads", "skipped_reads", "failed_reads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="only these, in full: a name, NAME#N, an id or a pattern"
    )
    parser.add_argument("--live", action="store_true", help="only runs that have not ended")
    parser.add_argument(
        "--state", action="append", choices=[*STATE_NAMES.values(), "stop"], help="only runs in this state"
    )
    parser.add_argument("--sweep", metavar="NAME", help="only the runs of this sweep")
    parser.add_argument("--all", action="store_true", help="list hidden runs, and all that have ended")
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    with open_source(args) as source:
        status = source.status()
        address = source.address if isinstance(source, LiveSource) else None
    matching = _matching(status, args)
    runs = [each for each in matching if args.all or args.runs or not each.hidden]
    if args.json:
        about = {"engine": status.engine, "model": status.model or None, "address": address}
        sweeps = [each for each in status.sweeps if args.sweep in (None, each.name)]
        print_json(about | {"runs": list(map(_describe, runs)), "sweeps": list(map(_describe_sweep, sweeps))})
        return
    active = [each for each in runs if not each.ended or each.verdict.state == wire.STATE_HOLD]
    active.sort(key=lambda each: (each.ended, each.verdict.state != wire.STATE_HOLD, not each.verdict.stop))
    over = [each for each in reversed(runs) if each.ended and each.verdict.state != wire.STATE_HOLD]
    listed = active + (over if args.all or args.runs else over[:LISTED_ENDED_RUNS])

    sidecar = f"running at {address}" if address else "not running"
    lines = [f"Sidecar {sidecar}; engine: {status.engine} {status.model}".rstrip()]
    lines += _table(listed) if listed else ["No run matches." if status.runs else "No runs yet."]
    left_out = {"earlier": len(runs) - len(listed), "hidden": len(matching) - len(runs)}
    if counts := " and ".join(f"{count:,} {what}" for what, count in left_out.items() if count):
        lines.append(f"Not shown: {counts}. --all lists them.")
    for each in listed:
        if not each.ended or args.runs or len(listed) == 1:
            lines += ["", *_details(each)]
    for sweep in status.sweeps:
        if any(each.info.sweep == sweep.name for each in listed) or _is_unconnected(sweep, args):
            lines += ["", *_sweep_lines(sweep)]
    console.print(printable("\n".join(lines)))


def _matching(status: StatusReply, args: argparse.Namespace) -> list[RunStatus]:
    names = [each.name for each in status.sweeps]
    if args.sweep is not None and args.sweep not in names:
        raise InputError(
            f"no sweep is called {args.sweep!r}; the latest are: {', '.join(names[-10:]) or 'none'}"
        )
    named = {each.id for pattern in args.runs for each in _named(status.runs, pattern)}

    def matches(each: RunStatus) -> bool:
        states = {STATE_NAMES[each.verdict.state], "stop" if each.verdict.stop else ""}
        return (
            (not args.runs or each.id in named)
            and not (args.live and each.ended)
            and (not args.state or not states.isdisjoint(args.state))
            and args.sweep in (None, each.info.sweep)
        )

    return list(filter(matches, status.runs))


def _named(runs: Sequence[RunStatus], pattern: str) -> list[RunStatus]:
    found = [each for each in runs if pattern == each.info.name or fnmatchcase(each.label, pattern)]
    return found or [find_run(runs, pattern)]


def _is_unconnected(sweep: SweepStatus, args: argparse.Namespace) -> bool:
    """Whether a sweep is wanted though no run stands for it, as when its seeds failed before connecting."""
    wanted = args.sweep == sweep.name or not (args.sweep or args.runs or args.state or args.live)
    return wanted and not any(each.run_id for each in sweep.members)


def _table(runs: Sequence[RunStatus]) -> list[str]:
    header = [
        "run",
        "trainer",
        "state",
        "step",
        "read at",
        "score",
        "change",
        "gain",
        "rollouts",
        "reads",
        "",
    ]
    return aligned([header, *map(_row, runs)])


def _row(run: RunStatus) -> list[str]:
    target = run.sets[0] if run.sets else SetStatus()
    read = target.read
    losses = {
        "skipped": run.skipped_reads,
        "failed": run.failed_reads,
        "rollouts dropped": run.dropped_rollouts,
    }
    notes = [
        run.failure,
        "hidden" if run.hidden else "",
        *(f"warning: {each.kind.replace('_', ' ')}" for each in run.warnings if not run.ended),
        *(f"{count:,} {what}" for what, count in losses.items() if count),
        *(_briefly(each) for each in run.sets[1:] if run.ended and each.read.HasField("score")),
    ]
    return [
        run.label,
        figures.life(run),
        figures.state_with_advice(run.verdict),
        str(run.step),
        str(read.step) if target.HasField("read") else "",
        f"{read.score.value:.3f}" if read.HasField("score") else "",
        f"{read.versus_baseline.delta:+.3f}" if read.HasField("versus_baseline") else "",
        read.gain.replace("_", " ") if read.HasField("versus_baseline") else "",
        f"{run.rollouts:,}",
        str(run.reads),
        ", ".join(filter(None, notes)),
    ]


def _briefly(own: SetStatus) -> str:
    change = f" ({own.read.versus_baseline.delta:+.3f})" if own.read.HasField("versus_baseline") else ""
    held = " on hold" if own.verdict.state == wire.STATE_HOLD else ""
    return f"{own.name} {own.read.score.value:.3f}{change}{held}"


def _details(run: RunStatus) -> Iterator[str]:
    yield f"{run.label}: {run.verdict.headline}"
    yield run.verdict.summary
    good = run.verdict.last_good
    if run.verdict.state == wire.STATE_HOLD and good.path:
        kept = any(each.id == good.checkpoint_id for each in run.kept)
        yield f"It is kept in {good.path}" if kept else "Its files have since been freed."
    if run.failure:
        yield f"The run was cut short at step {run.step} ({run.failure}), so this is not its result."
    for warning in run.warnings:
        yield f"Warning: {warning.text}"
    header = ["set", "state", "read at", "score", "against the baseline", "no answer", "leaked"]
    rows = [row for each in run.sets for row in _set_rows(each)]
    if any(each.HasField("read") for each in run.sets):
        used = [place for place in range(len(header)) if any(row[place] for row in rows)]
        yield from (f"  {line}" for line in aligned([[row[at] for at in used] for row in [header, *rows]]))


def _set_rows(own: SetStatus) -> Iterator[list[str]]:
    output = own.read.texture
    yield [
        f"{own.name} (watched)" if own.role == "watch" else own.name,
        figures.state_with_advice(own.verdict),
        str(own.read.step) if own.HasField("read") else "",
        *_level_and_change(own.read),
        f"{output.no_answer_share:.0%}" if output.HasField("no_answer_share") else "",
        f"{own.leaked_cases:,}" if own.leaked_cases else "",
    ]
    for each in own.read.pass_at:
        yield [f"  pass@{each.k}", "", "", *_level_and_change(each), "", ""]


def _level_and_change(read: wire.Verdict | wire.PassAt) -> tuple[str, str]:
    score, change = read.score, read.versus_baseline
    level = f"{score.value:.3f} [{score.low:.3f}, {score.high:.3f}]"
    difference = f"{change.delta:+.3f} [{change.low:+.3f}, {change.high:+.3f}]"
    return level if read.HasField("score") else "", difference if read.HasField("versus_baseline") else ""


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
    verdict = figures.verdict_values(status.verdict)
    verdict["warnings"] = list(map(figures.warning_values, status.warnings))
    if not status.verdict.attempt:
        verdict["step"] = None
    return {
        "run": status.info.name,
        "label": status.label,
        "id": status.id,
        "seed": status.info.seed if status.info.HasField("seed") else None,
        "sweep": status.info.sweep or None,
        "state": verdict["state"],
        "stop": verdict["stop"],
        "ended": status.ended,
        "failure": status.failure or None,
        "hidden": status.hidden,
        "kept_bytes": status.kept_bytes,
        **{name: getattr(status, name) for name in _COUNTS},
        "sets": list(map(figures.set_values, status.sets)),
        "verdict": verdict,
    }
