"""What the run and sweep reports share: figures, lines and columns, and the section on the method."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, Literal

from google.protobuf.json_format import MessageToDict

from holdlight_sidecar.log.queries import Queries, hash_at, head, records_of_kinds
from holdlight_sidecar.reports.document import Block, Column, Line, Paragraph, Row, Section, Table
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.text import counted, with_interval
from holdlight_sidecar.views.figures import read_values
from holdlight_sidecar.views.timeline import Moment, Timeline
from holdlight_sidecar.views.wear import Wear


def score_line(name: str, reads: list[Moment], style: Literal["solid", "faint"] = "solid") -> Line:
    scored = sorted((read for read in reads if read.score is not None), key=lambda read: read.step)
    estimates = [(read.step, read.verdict.score) for read in scored]
    band = [(step, score.low, score.high) for step, score in estimates] if style == "solid" else []
    return Line(name, [(step, score.value) for step, score in estimates], band, style)


def reward_line(name: str, history: Timeline) -> Line:
    # A resume may log its own step again; the later attempt stands.
    by_step = {reward.step: reward.mean for reward in history.rewards if reward.abandoned_at is None}
    return Line(name, sorted(by_step.items()))


def score_title(reads: list[Moment], name: str = "Frozen score") -> str:
    return f"{name} (lower is better)" if reads and reads[-1].scale.lower_is_better else name


def identity(run: RunState) -> dict[str, Any]:
    return {
        "run": run.label,
        "id": run.id,
        "seed": run.seed,
        "sweep": run.info.sweep or None,
        "ended": run.ended,
        "failure": run.failure or None,
        "trained_to": run.step,
        "state": run.state,
        "stop": run.standing.stop,
        "reason": run.standing.reason,
        "headline": run.standing.headline,
        "trend": run.standing.trend or None,
        "summary": run.standing.summary,
    }


def measurements(moment: Moment | None) -> dict[str, Any]:
    return read_values(moment.verdict if moment else None)


def number(title: str, key: str, spec: str = ".3f") -> Column:
    return Column(title, lambda row: "" if row[key] is None else format(row[key], spec), "number")


def words(title: str, key: str) -> Column:
    """For a code such as `not_shown`."""
    return Column(title, lambda row: (row[key] or "").replace("_", " "))


def text(title: str, key: str) -> Column:
    return Column(title, lambda row: row[key] or "")


def score_with_interval(row: Row) -> str:
    return "" if row["score"] is None else "{score:.3f} ({score_low:.3f} to {score_high:.3f})".format_map(row)


def difference_column(title: str, key: str) -> Column:
    return Column(title, lambda row: with_interval(row[key]), "number")


def utc(microseconds: int) -> str:
    return f"{datetime.fromtimestamp(microseconds / 1e6, UTC):%Y-%m-%d %H:%M} UTC"


STATE = Column("State", lambda row: row["state"], "state")
STOP = Column("Advice", lambda row: "stop" if row["stop"] else "")


def method(source: Queries, reads: Sequence[Moment], sets: Sequence[Wear]) -> Section:
    """`reads` are the latest of each run on each set, and `sets` the frozen sets that those runs used."""
    declared = (record.event.protocol_declared for record in records_of_kinds(source, "protocol_declared"))
    names = {read.protocol: read.set for read in reads}
    protocols = [
        MessageToDict(each, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        | {"set": names[each.id]}
        for each in declared
        if each.id in names
    ]
    blocks: list[Block] = [Table("protocols", protocols, _PROTOCOL_COLUMNS, stacked=True)]
    if submitted := sorted({read.set for read in reads if read.submitted}):
        which = f" on {', '.join(submitted)}" if len({read.set for read in reads}) > 1 else ""
        blocks.append(Paragraph(f"The scores{which} were evaluated elsewhere and submitted to Holdlight."))
    for rule, tolerance in sorted({(read.verdict.rule_version, read.issued.tolerance) for read in reads}):
        judged = f"Verdicts are shown as logged, by hold rule {rule}"
        blocks.append(Paragraph(f"{judged} at a tolerance of {tolerance:g} of the score's range."))
    for each in sets:
        blocks.append(
            Paragraph(
                f"Frozen set {each.frozen_set[:16]} ({', '.join(each.names)}) has"
                f" {counted(each.cases, 'case')}. In this log it has had {counted(each.reads, 'read')} by"
                f" {counted(len(each.run_ids), 'run')}."
                f" {' '.join(each.ledger.sentences)}"
            )
        )
    last = {"events": (seq := head(source)), "head": hash_at(source, seq)}
    blocks.append(Paragraph(f"The log had {counted(seq, 'event')}, and its head was {last['head']}."))
    # Where the set came from is left out: a report travels further than its log.
    frozen_sets = [
        {key: value for key, value in asdict(each).items() if key != "source"} | {"rollbacks": each.rollbacks}
        for each in sets
    ]
    return Section("Method", blocks, {"frozen_sets": frozen_sets, **last})


def _sampling(protocol: Row) -> str:
    if (given := protocol.get("sampling")) is None:
        return ""
    random = f"temperature {given['temperature']:g}, top-p {given['top_p']:g}"
    return (
        f"{random if given['temperature'] else 'greedy'}, {counted(given['samples'], 'sample')} a case,"
        f" at most {counted(given['max_tokens'], 'token')}"
    )


_PROTOCOL_COLUMNS = [
    text("Protocol", "id"),
    text("Set", "set"),
    text("Model digest", "model_digest"),
    Column("Engine", lambda row: f"{row['engine']}, {row['dtype']}"),
    Column("Sampling", _sampling),
    text("Grader", "grader"),
    text("Harness", "harness"),
]
