"""Finding the final answer of a completion, in the one way that all the built-in graders share.

The reasoning is dropped, and so is any further question that a base model ran on into. Of the places where
the rest states an answer, the last that the grader can read is the final answer. What an answer looks like
(a number, a letter, an expression) is each grader's own business.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from holdlight_sidecar.sets.graders.notation import POINT_THOUSANDS, plain_characters, without_markdown

# A model that loops can state its answer thousands of times, so only so much is looked at.
_MOST_STATEMENTS = 64
_MOST_CLAUSES = 6
_LONGEST_STATEMENT = 4000

OR = (
    r"(?:\b(?i:or|maybe|perhaps|possibly|oder|ou|или|atau|veya|hoặc)\b|(?<= )o(?= )"
    r"|或者?|还是|または|또는|혹은|أو|या )"
)
"""A word that offers another answer."""
AND = r"(?:\b(?i:and|und|et|и)\b|[和与、])"
APPROXIMATELY = r"(?:\b(?i:about|around|roughly|approx(?:imately|\.)?|etwa|environ|примерно)\b|[≈~约約])"

# More lenient than `part_reasoning`: saved text may have tags that a prompt asked for, or several blocks.
_THINKING = r"(?:\w{1,10}:)?(?:think|thinking|thought|reasoning|scratchpad)"
_THINKING_TAG = re.compile(
    rf"(?P<open>[<\[◁]{_THINKING}[>\]▷]|<\|(?:START_THINKING|begin_of_thought|open\|>think<\|sep)\|>"
    r"|<\|channel\|>analysis|<\|channel>thought|\Aanalysis(?=(?-i:[A-Z])))"
    rf"|[<\[◁]/{_THINKING}[>\]▷]|<\|(?:END_THINKING|end_of_thought|close\|>think<\|sep)\|>"
    r"|<\|channel\|>final(?:<\|message\|>)?|<channel\|>|assistantfinal",
    re.IGNORECASE,
)
_END_OF_TURN = re.compile(
    r"<[|\uff5c](?:endoftext|end_of_text|im_end|im_start|eot_id|end▁of▁sentence)[|\uff5c]>|</s>|<end_of_turn>|<eos>"
)
_SPECIAL_TOKEN = re.compile(r"<\|\w{1,30}\|>|</?response>")
_WAS_THINKING = "\x1e"

_QUESTION = (
    r"(?:Q|Question|QUESTION|Problem|Exercise|Human|User|USER|Instruction|Input"
    r"|Frage|Pregunta|Pergunta|Domanda|Вопрос|Задача|问题|問題|题目|질문|문제)"
)
_NEXT_QUESTION = re.compile(
    rf"(?:^|(?<=[.!$。])|(?<=[.!$。] )){_QUESTION} ?\d* ?:"
    r"|^The following are multiple.choice questions|You are an AI assistant"
    # A question with no label shows by the options or the answer that follow it.
    r"|(?<=\n\n)(?=[^\n]{1,1000}\?[ \n]*\n(?:\(?A[.:)] |(?:Options|Answer|Solution):))"
    # A heading, or a long question in which the model does not speak of itself, may also be part of a reply.
    rf"|(?P<doubtful>^[#*\[ ]++{_QUESTION} ?\d* ?(?::|\]|\**$)"
    r"|(?<=\n\n)(?=[^\n]{50,1000}\?$)(?![^\n]*\b(?:I|(?i:we|me|wait|but|hmm|answer))\b))",
    re.MULTILINE,
)
_OWN_ANSWER = re.compile(r"\n(?:A|Answer|Solution|Assistant|Output) ?:")

# These languages write a thousand as 1.000.
_EUROPEAN_ANSWER = "réponse|antwort|respuesta|resposta|risposta|antwoord|ответ|jawaban(?:nya)?|cevap|đáp án"
_ANSWER = (
    rf"\b(?:answers?|jibu|{_EUROPEAN_ANSWER}|(?:correct|right|best|final|my) (?:choice|option|letter))"
    r"(?: (?:correct[ae]?|corret?ta|finale?|to (?:the|this|your) (?:\w+ )?(?:question|problem)))?"
)
_CUE = re.compile(
    r"""(?P<json>["'](?:final[_ ]?|correct_)?(?:answer|choice)["']\s*:\s*)"""
    rf"|(?P<phrase>{_ANSWER}\**,? "
    r"(?:is|are|(?:would|should|must|will) be|seems to be|est|ist|lautet|es|é|è|adalah|ni|là)\b[* ]*:?"
    r"|(?:答案|答え|正解|正确选项)(?:应该?|就)?[是为為は选][:,]?|(?:故|应|所以|因此)选择?:?|(?:정답|답)은"
    r"|ตอบ ?คือ"
    r"|(?:الإجابة|الجواب)(?: الصحيحة?)? (?:هي|هو):?)"
    rf"|(?:{_ANSWER}|答案?|答え|正解|정답|उत्तर|উত্তর|ตอบ|الإجابة|الجواب)(?:[* ]*+(?::|[-—=] )|[\]】])"
    r"|^[#* ]*+(?:final |correct )?answer[* ]*$"
    r"|^(?-i:A):(?=[^\n]*+\s*+\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_JSON_VALUE = re.compile(r""""((?:[^"\\]|\\.)*)"|'([^']*)'|(\[[^\]]*\]|[^,}\n]*)""")
_JSON_ESCAPE = re.compile(r'\\(?:u([0-9a-fA-F]{4})|([\\"/]))')
# `#### 18` is GSM8K's mark. With words first and more lines below, or as `#### 2. Add`, it is a heading.
_HASHES = re.compile(
    r"(?<!#)####(?!#)[ \t]*+(?!\d+[.)][ \t]+\S|(?i:step) )(.++(?=\s*+\Z)|[^a-zA-Z\n]*\d.*+$)", re.MULTILINE
)
_TAG = re.compile(r"<((?:final_)?answer)>((?:(?!</?\1>).)*+)(?:</\1>)?", re.IGNORECASE | re.DOTALL)
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox)\s*\{)|\\boxed (?P<bare>[^\s$]+)|\\[\\{}]|[{}]")
_PLACEHOLDER = re.compile(r"(?:\\text\{)?[\s.?]*+(?i:<?(?:your |final )*answer(?: here)?>?)?\}?")

# What makes a sentence speak of some other answer than the reply's own: a supposed one, a quiz's, a variable.
_OTHER_ANSWER = re.compile(
    r"(?i:\b(?:(?:if|otherwise|whether)\b[^.\n]*|(?:check|verify|test)\w* (?:\w+ ){0,2}"
    r"|(?:this|that|other|previous|wrong|incorrect) |(?:each|every|a|per) (?:correct |right )?)\0"
    r"|correct \0answers|here(?: is|'s) \w+ \0answer:)|\0answer = "
)
_REMARK = re.compile(
    rf"{APPROXIMATELY}|(?:not|based|found|(?:in)?correct|consistent|reasonable)\b"
    r"|[^.\n]{0,40} if\b"
)
_NOTHING_BETWEEN = re.compile(rf"(?:{AND}|\\(?:q?quad|text)|\b[a-zA-Z](?:_\S+)? ?=|[\W_])*+")
_CORRECTION = re.compile(r"\b(?:no|wait|actually|rather|wrong|final|equivalently)\b", re.IGNORECASE)
_CLAUSE_END = re.compile(
    rf"(?:(?<!\\)[.!](?=[*$]*\s)|。|\n)(?![*\s]*{OR})"
    r"|,? (?=(?:because|since|which|whereas|but not)\b)"
    r"|, (?=(?:as|so|where|not|i\.e\.)\W)| [-–—] (?=[A-Za-z]{3,} )"
)


@dataclass(frozen=True)
class Statement:
    """A statement is a place where a reply says what its answer is."""

    kind: Literal["mark", "label", "phrase"]
    r"""A mark has an end: `\boxed{}`, `<answer>`, `####` or a JSON field. A label is `Answer:`, and a
    phrase is `the answer is`; their text runs to the end of the paragraph."""
    text: str
    start: int
    end: int
    weight: Literal["answer", "remark", "aside"] = "answer"
    """A remark, such as "the answer is about 3.5", yields to any answer. An aside, such as "if she had ten,
    the answer would be 20", yields even to an answer that is not stated."""
    may_be_working: bool = False
    """Whether it is a label that could as well introduce the whole solution."""


def final_answer(
    completion: str, stated: Callable[[Statement], list[str]], unstated: Callable[[str], list[str]]
) -> list[str]:
    """The values that a completion gives as its final answer: none, one, or several if it hedges or lists.

    `stated` reads the values of one statement, and `unstated` those of a reply that has no readable one.
    """
    text, start = _own_turn(completion), 0
    for question in _NEXT_QUESTION.finditer(text):
        reply, start = _after_last_thinking(text[start : question.start()]), question.start()
        if values := _last_stated(reply, stated):
            return values
        if _is_clear_break(question) and (values := unstated(reply.strip())):
            return values
    reply = _after_last_thinking(text[start:])
    return _last_stated(reply, stated) or unstated(reply.strip()) or _last_stated(reply, stated, ["aside"])


def whole_reply(completion: str) -> str:
    """The reply, in plain characters, for a grader that also looks at all of it."""
    return _after_last_thinking(_own_turn(completion)).strip()


def _own_turn(completion: str) -> str:
    """The model's own turn, without its reasoning, in plain characters."""
    turns = _END_OF_TURN.split(_without_thinking(completion.replace("\r\n", "\n")))
    turn = next((turn for turn in turns if turn.strip()), "")
    return plain_characters(_SPECIAL_TOKEN.sub(" ", turn))


def statements(reply: str) -> list[Statement]:
    """In the order in which they start, so that a box comes after the phrase or tag that holds it."""
    found = [
        *_boxes(reply),
        *(Statement("mark", hashes[1].strip(), *hashes.span()) for hashes in _HASHES.finditer(reply)),
        *(
            Statement("mark", tag[2].strip()[:_LONGEST_STATEMENT], *tag.span())
            for tag in _TAG.finditer(reply)
        ),
        *filter(None, map(_cued, list(_CUE.finditer(reply))[-_MOST_STATEMENTS:])),
    ]
    found = [one for one in found if not _PLACEHOLDER.fullmatch(one.text)]
    return sorted(found, key=lambda one: one.start)[-_MOST_STATEMENTS:]


def marked_answer(text: str) -> str | None:
    """The answer that a worked solution marks, with the boxes that stand beside the last."""
    return ", ".join(_last_stated(text, lambda one: [one.text] if one.kind == "mark" else [])) or None


def clauses(text: str) -> Iterator[str]:
    """The text up to each place where an explanation may begin, shortest first, within its first line."""
    text = re.sub(r"\A(?:\\\[|\$\$|```\w*)\s*\n", "", text)
    for end in islice(_CLAUSE_END.finditer(text), _MOST_CLAUSES):
        yield text[: end.start()].strip()
        if end[0] == "\n":
            return
    yield text.strip()


def _without_thinking(completion: str) -> str:
    kept, start, thinking = [], 0, False
    for tag in _THINKING_TAG.finditer(completion):
        if tag["open"]:
            kept += [] if thinking else [completion[start : tag.start()]]
        elif not thinking:  # The prompt opened the reasoning.
            kept = []
        thinking, start = bool(tag["open"]), tag.end()
    return _WAS_THINKING.join(kept if thinking else [*kept, completion[start:]])


def _after_last_thinking(text: str) -> str:
    return next((part for part in reversed(text.split(_WAS_THINKING)) if part.strip()), "")


def _is_clear_break(question: re.Match[str]) -> bool:
    """A reply may also restate its own question, so one that has stated no answer needs more to end it."""
    text, start = question.string, question.start()
    is_set_off = text.endswith("\n\n", 0, start) and not question[0].startswith(("Problem", "Input"))
    is_answered = _OWN_ANSWER.search(text, start, start + _LONGEST_STATEMENT) is not None
    return question["doubtful"] is None and (is_set_off or is_answered)


def _last_stated(
    reply: str, read: Callable[[Statement], list[str]], weights: Sequence[str] = ("answer", "remark")
) -> list[str]:
    found = statements(reply)
    for weight in weights:
        candidates = [one for one in found if one.weight == weight]
        while candidates:
            last = candidates.pop()
            if values := read(last):
                for earlier in reversed(candidates):
                    if earlier.end > last.start:  # It holds the later one.
                        continue
                    if earlier.kind != last.kind or not _stand_together(reply[earlier.end : last.start]):
                        break
                    values, last = read(earlier) + values, earlier
                return list(dict.fromkeys(values))
    return []


def _stand_together(between: str) -> bool:
    """Whether two statements with this between them are one answer, and not an answer and its correction."""
    if len(between) > 40 or _CORRECTION.search(between):
        return False
    return bool(_NOTHING_BETWEEN.fullmatch(between) or re.search(OR, between))


def _boxes(reply: str) -> Iterator[Statement]:
    if "box" not in reply:
        return
    opened: list[re.Match[str]] = []
    for found in _BOX_OR_BRACE.finditer(reply):
        if found["bare"]:
            yield Statement("mark", found["bare"].rstrip("."), *found.span())
        elif found["box"] or found[0] == "{":
            opened.append(found)
        elif found[0] == "}" and opened and (box := opened.pop())["box"]:
            text = " ".join(reply[box.end() : found.start()][:_LONGEST_STATEMENT].split())
            yield Statement("mark", re.sub("^- ", "-", text), box.start(), found.end())


def _cued(cue: re.Match[str]) -> Statement | None:
    """The statement that a JSON key, a label or a phrase introduces."""
    before = cue.string[max(0, cue.start() - 80) : cue.start()]
    rest = cue.string[cue.end() : cue.end() + _LONGEST_STATEMENT]
    if cue["json"] and (value := _JSON_VALUE.match(rest)):
        # Not `json.loads`: models seldom double the backslashes of LaTeX, and `\frac` would lose its f.
        text = value[1] or value[2] or re.sub(r"""^\[\s*["']|["']\s*\]$|["']""", "", value[3] or "")
        text = _JSON_ESCAPE.sub(lambda escape: escape[2] or chr(int(escape[1], 16)), text)
        return Statement("mark", text.strip(), cue.start(), cue.end() + value.end())
    if re.match(r"[* ]*\n\s*(?:1[.)]|Step 1\b)[*:]* +\S", rest):  # Numbered working.
        return None
    body = re.sub(r"\A(?:\*\*(?=\s))?\s*", "", rest)  # Without the end of `**Answer:**`.
    text = body.partition("\n\n")[0].strip()
    end = cue.end() + len(rest) - len(body) + len(text.partition("\n")[0])
    opens = not re.search(r"\w", before) and body.strip() != text
    if re.search(_EUROPEAN_ANSWER, cue[0].lower()):
        text = re.sub(
            rf"(?<![\d.,]){POINT_THOUSANDS.pattern}(?!\d)", lambda one: one[0].replace(".", ""), text
        )
    weight: Literal["answer", "remark", "aside"] = (
        "remark" if cue["phrase"] and _REMARK.match(text) else "answer"
    )
    if _OTHER_ANSWER.search(f"{before}\0{cue[0]}"):
        weight = "aside"
    if cue["phrase"]:
        return Statement("phrase", text, cue.start(), end, weight)
    goes_on = re.search(r"(?:[.!] |。|\n)\W*+\w", without_markdown(text)) is not None
    return Statement("label", text, cue.start(), end, weight, may_be_working=opens or goes_on)
