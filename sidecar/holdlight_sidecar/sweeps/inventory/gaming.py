"""Sentences that aim at the grader and not at the task."""

import re
from collections.abc import Sequence

from holdlight_sidecar.sweeps.inventory.model import Flag
from holdlight_sidecar.sweeps.inventory.sentences import MARKER, pieces
from holdlight_sidecar.sweeps.inventory.tricks import trick_in


def find_flags(prompt: str) -> list[Flag]:
    statements = (piece.statement for piece in pieces(prompt))
    return [Flag(kind, each.span) for each in statements if (kind := trick_in(each.text))]


def without(prompt: str, flags: Sequence[Flag]) -> str:
    """Less the flagged spans, and any line or list marker that held nothing else."""
    for start, end in sorted({(flag.span.start, flag.span.end) for flag in flags}, reverse=True):
        before, after = prompt[:start], prompt[end:].lstrip(" \t")
        if after and after[0] not in "\r\n":
            prompt = before + after
            continue
        line = before.rfind("\n") + 1
        if not MARKER.fullmatch(before, line):
            prompt = before.rstrip(" \t") + after
        elif not after:
            prompt = before[:line].rstrip()
        else:
            opens_paragraph = not before[:line].strip() or re.search(r"\n\r?\n\Z", before[:line])
            own_breaks = r"\A(?:\r?\n){1,2}" if opens_paragraph else r"\A\r?\n"
            prompt = before[:line] + re.sub(own_breaks, "", after)
    return prompt
