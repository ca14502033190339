"""The answers that a case accepts, however its file stores them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from holdlight_sidecar.sets.graders.final_answer import marked_answer

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
# As JSON, Python or NumPy prints it. NumPy leaves out the commas.
_PRINTED_LIST = re.compile(rf"\[(?:\s*(?:{_QUOTED.pattern})\s*,?)++\s*\]")
# The fields that hold answers in the objects of TriviaQA, SQuAD, DROP and the like.
_ANSWER_FIELDS = ("value", "text", "answer", "answers", "target", "spans", "aliases", "normalized_aliases")


def listed_answers(answer: str) -> list[str]:
    """The answers in a list of texts or in an object; none if the answer is neither."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _PRINTED_LIST.fullmatch(answer):
            return _texts([_unquoted(text) for text in _QUOTED.findall(answer)])
        if answer.startswith(('{"', '[{"', '["', '[["')):
            return _texts(json.loads(answer))
        if answer.startswith(("{'", "[{'")):
            return _texts(
                ast.literal_eval(re.sub(r"array\((\[.*?\]),\s*dtype=\w+\)", r"\1", answer, flags=re.DOTALL))
            )
    return []


def accepted_answers(answer: str) -> list[str]:
    """Each answer that is right. Of a worked solution, that is the answer that it marks."""
    return [marked_answer(text) or text for text in listed_answers(answer) or [answer.strip()] if text]


def _unquoted(text: str) -> str:
    # A backslash that was typed before a LaTeX command is not an escape.
    return re.sub(
        r"""\\(?:([\\'"])|u([0-9a-fA-F]{4})|[nrt](?![a-z]))""",
        lambda escape: escape[1] or (chr(int(escape[2], 16)) if escape[2] else " "),
        text[1:-1],
    )


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [value[field] for field in _ANSWER_FIELDS if field in value]
    if isinstance(value, list):
        return list(dict.fromkeys(text for inner in value for text in _texts(inner)))
    return [] if value is None or not str(value).strip() else [str(value).strip()]
