"""For programs: each section's facts and tables as top-level keys, and its sentences under `text`."""

import json

from holdlight_sidecar.reports.document import Command, Document, Paragraph, Table
from holdlight_sidecar.reports.export import plain


def render(document: Document) -> str:
    report: dict[str, object] = {"title": document.title}
    text = {}
    for section in document.sections:
        report |= section.facts
        report |= {
            block.key: block.rows for block in section.blocks if isinstance(block, Table) and block.key
        }
        text[section.title] = [
            f"{block.lead} {block.text}".strip() if isinstance(block, Paragraph) else block.text
            for block in section.blocks
            if isinstance(block, Paragraph | Command)
        ]
    return json.dumps(plain(report | {"text": text})) + "\n"
