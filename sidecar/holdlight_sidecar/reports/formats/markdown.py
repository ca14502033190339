"""GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable, Iterator
from textwrap import indent

from holdlight_sidecar.reports.document import SYMBOLS, Block, Command, Document, Paragraph, Table
from holdlight_sidecar.reports.formats.characters import draw
from holdlight_sidecar.text import printable

# Inline markup anywhere, and what would open a list at the start of a line.
_MARKUP = r"[\\`*_\[\]<>|~&#$@]|^[-+](?=[\s-])|:(?=//)"
# A command that the report's own prose names is code. Any other backtick may be a user's, and stays text.
_COMMAND_OR_MARKUP = re.compile(rf"(?P<command>`holdlight[\w .=#@/-]*`)|{_MARKUP}")
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?:\s|$))")


def render(document: Document) -> str:
    parts = [f"# {_escape(document.title)}", _escape(document.subtitle)]
    for section in document.shown:
        parts.append(f"## {_escape(section.title)}")
        parts += (part for block in section.blocks for part in _block(block))
    return "\n\n".join(parts) + "\n"


def _escape(text: str) -> str:
    escaped = _COMMAND_OR_MARKUP.sub(
        lambda found: found["command"] or f"\\{found[0]}", printable(text).strip()
    )
    return _LIST_NUMBER.sub(r"\1\\\2", escaped).replace("\n", "<br>")


def _block(block: Block) -> Iterator[str]:
    if isinstance(block, Paragraph):
        badge = f"**{SYMBOLS[block.state]} {block.state.upper()}** " if block.state else ""
        lead = f"**{_escape(block.lead)}** " if block.lead else ""
        yield badge + lead + _escape(block.text)
    elif isinstance(block, Command):
        yield indent(printable(block.text), "    ")
    elif isinstance(block, Table):
        yield from _tables(block)
    else:
        # Indented, since no name can close that as it could a fence.
        yield _escape(block.title)
        yield "\n".join(f"    {line}" for line in draw(block))


def _tables(block: Table) -> Iterator[str]:
    columns, rows = block.cells()
    titles = [column.title for column in columns]
    if block.stacked:
        for row in rows:
            first, *rest = (pair for pair in zip(titles, row, strict=True) if pair[1])
            yield "\n".join([_row(first), "| --- | --- |", *map(_row, rest)])
    elif rows:
        rule = _join("--:" if column.kind == "number" else "---" for column in columns)
        yield "\n".join([_row(titles), rule, *map(_row, rows)])


def _row(cells: Iterable[str]) -> str:
    return _join(map(_escape, cells))


def _join(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
