"""What was measured, and from which log."""

from collections.abc import Sequence
from dataclasses import asdict

from google.protobuf.json_format import MessageToDict

from holdlight_sidecar.log.queries import Queries, hash_at, head, records_of_kinds
from holdlight_sidecar.reports.document import Block, Column, Paragraph, Row, Section, Table
from holdlight_sidecar.reports.evidence import text
from holdlight_sidecar.text import counted
from holdlight_sidecar.views.timeline import Moment
from holdlight_sidecar.views.wear import Wear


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
