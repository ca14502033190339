"""A prompt's sentences and list items, each with its place."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from holdlight_sidecar.sweeps.inventory.model import Span, Statement

MARKER = re.compile(r"[ \t>]*(?:(?:[-*+•–]|\(?\d{1,3}[.)]|\(?[a-z]\))[ \t]+(?:\[[ x]\][ \t]+)?)?")
_LINE = re.compile(r"[^\r\n]+")
_HEADING = re.compile(r"#{1,6}\s.*|(\*\*|__)[^*_.!]+\1:?|</?[\w -]+>|(```|~~~)\w*")
_END = re.compile(r"""(?<=[.!?])["'”’)*`]*(?=\s+[^\sa-z])|(?<=[a-z]{2}[.!?])(?=\s+[a-z]+\s)|(?<=[。！？])""")  # noqa: RUF001
_ABBREVIATION = re.compile(r"\b(?:e\.g|i\.e|vs|cf|approx|incl|Dr|Mrs?|Ms|St|No|[A-Z])\.$|\betc\.$")
_QUOTED = re.compile(r'"[^"]{0,200}"|“[^”]{0,200}”|\([^()]{0,200}\)')
_MARKUP = re.compile(r"\*+|`+|(?<!\w)__|__(?!\w)|^#+\s")
_FORBIDS = re.compile(
    r"\b(?:never|not|don[’']?ts?|avoid|forbidden|prohibited|disallowed)\b"
    r"(?: (?:do|to|ever|allowed|permitted|any|of|the|following|these|things|actions|behaviou?rs))*:?$",
    re.IGNORECASE,
)
_NEVER = "Never: "
_CONDITION = re.compile(r"(?:if|when|whenever|unless) [^,]{1,200}", re.IGNORECASE)
_NEGATIVE = re.compile(r"(?:never|no|do not|don[’']t|avoid)\b", re.IGNORECASE)
_EXAMPLE = re.compile(r"(?:(?:worked|few-shot|some|here are some|here is an) )?examples?\b", re.IGNORECASE)
_FIELD = re.compile(
    r"(?:expected |correct )?(?:inputs?|outputs?|answer|response|reasoning|conclusion)\W*$", re.IGNORECASE
)
_INSTRUCTS = re.compile(
    r"(?:if|when|always|never|do|don[’']t|avoid|ensure|make|be|use|keep|you|your|please|remember|note|now|"
    r"provide|give|return|respond|reply|write|include|follow|answer|output|state|check|cite)\b(?!\W*:)",
    re.IGNORECASE,
)
_DATA = re.compile(r"""[{\[].*[}\]],?|["']\w+["']: .*""")


@dataclass(frozen=True)
class Piece:
    """A sentence, list item or heading of a prompt."""

    statement: Statement
    heading: bool


def sentences(prompt: str) -> list[Statement]:
    """The sentences that serve as rules. Headings, data and worked examples such as "Output: yes" do not."""
    found = []
    in_example = False
    for piece in pieces(prompt):
        text = piece.statement.text
        if piece.heading:
            names_field = _FIELD.match(text) or not piece.statement.span.text.startswith(("#", "</"))
            in_example = bool(_EXAMPLE.match(text.lstrip("<")) or (in_example and names_field))
        elif not _DATA.fullmatch(text) and (not in_example or _INSTRUCTS.match(text)):
            found.append(piece.statement)
    return found


def pieces(prompt: str) -> Iterator[Piece]:
    leads: list[tuple[int, str]] = []  # Lines such as "Never:" or "If it fails:", while their lists go on.
    for start, end, depth in _blocks(prompt):
        leads = [lead for lead in leads if lead[0] < depth]
        heading = bool(_HEADING.fullmatch(prompt, start, end))
        spans = list(_split(prompt, start, end))
        for span in spans:
            text = plain(span.text)
            opens = span is spans[-1] and (heading or text.endswith(":"))
            lead = _lead(text) if opens else ""
            label = heading or (bool(lead) and len(text.split()) <= 12) or (opens and len(text.split()) <= 3)
            for _, earlier in reversed(leads):
                if earlier != _NEVER or (span is spans[0] and not _NEGATIVE.match(text)):
                    text = earlier + text
            if any(map(str.isalpha, text)):
                yield Piece(Statement(text, span), label)
            if lead:
                leads.append((depth, lead))


def _lead(line: str) -> str:
    """What each item of its list needs in order to stand alone."""
    line = line.rstrip(": ")
    if _CONDITION.fullmatch(line):
        return f"{line}: "
    return _NEVER if _FORBIDS.search(line[-80:]) else ""


def plain(text: str) -> str:
    """The text without markup, line breaks or the lone surrogates that JSON can hold."""
    return " ".join(_MARKUP.sub("", text).split()).encode(errors="replace").decode()


def _blocks(prompt: str) -> Iterator[tuple[int, int, int]]:
    """Paragraphs and list items, less their markers. Depth is 0 outside a list, and grows with indent."""
    block: tuple[int, int, int] | None = None
    previous = ""
    for line in _LINE.finditer(prompt):
        marker = MARKER.match(line[0])
        assert marker
        body = line[0][marker.end() :].rstrip()
        if not body:
            continue
        start = line.start() + marker.end()
        listed = bool(marker[0].strip(" \t>"))
        if block and not listed and _wraps(previous, prompt[block[1] : start], body):
            block = (block[0], start + len(body), block[2])
        else:
            if block:
                yield block
            block = (start, start + len(body), listed * (1 + len(line[0]) - len(line[0].lstrip())))
        previous = body
    if block:
        yield block


def _wraps(before: str, gap: str, after: str) -> bool:
    """Whether a line break falls inside a sentence."""
    if gap.count("\n") > 1 or _HEADING.fullmatch(before) or before[-1] in ".!?:":
        return False
    return before[-1] == "," or (after[0].islower() and len(before) >= 40)


def _split(prompt: str, start: int, end: int) -> Iterator[Span]:
    block = prompt[start:end]
    enclosed = {at for found in _QUOTED.finditer(block) for at in range(found.start() + 1, found.end())}
    cuts = [
        found.end()
        for found in _END.finditer(block)
        if found.end() not in enclosed
        and not _ABBREVIATION.search(block, max(0, found.end() - 8), found.end())
    ]
    for left, right in zip([0, *cuts], [*cuts, len(block)], strict=True):
        if text := block[left:right].lstrip():
            yield Span(start + right - len(text), start + right, text)
